"""What the client takes and returns. Amounts are millicores for CPU and whole units, such as bytes, for the rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from os import PathLike
from typing import TypedDict


class JobState(StrEnum):
    UNKNOWN = auto()  # A state that a newer server has.
    QUEUED = auto()
    COMMITTING = auto()
    PLACED = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()

    @property
    def is_final(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


class EndReason(StrEnum):
    UNKNOWN = auto()
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    TIME_LIMIT = auto()
    OUT_OF_MEMORY = auto()
    START_FAILED = auto()
    REFUSED = auto()
    RESERVATION_LOST = auto()
    NODE_LOST = auto()
    EVICTED = auto()
    DELETED = auto()
    NOT_BOUND = auto()


class WaitReason(StrEnum):
    UNKNOWN = auto()
    IN_LINE = auto()
    NO_ROOM = auto()
    NO_CLUSTER = auto()
    OUT_OF_CONTACT = auto()
    DELAYED = auto()


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """A job to submit. `requests` holds Kubernetes quantities, such as {"cpu": "500m", "nvidia.com/gpu": 1}."""

    command: Sequence[str] = field(default=(), kw_only=False)
    name: str = ""
    image: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    working_dir: str | PathLike[str] = ""
    requests: Mapping[str, str | float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    node_selector: str = ""
    cluster_selector: str = ""
    pool: str = ""
    priority: int | None = None
    retries: int = 0
    time_limit_seconds: int = 0


@dataclass(frozen=True)
class Manifest:
    """A job file's content, and what errors should call it."""

    content: bytes | str
    filename: str = "manifest"


class JobFilter(TypedDict, total=False):
    """A job must match every key that is given. An empty list of ids or states matches no job."""

    ids: Iterable[str] | None
    states: Iterable[JobState | str] | None
    user: str
    pool: str
    cluster: str
    node: str
    label_selector: str


@dataclass(frozen=True, kw_only=True)
class Submission:
    ids: tuple[str, ...]
    warnings: tuple[str, ...]
    request_id: str


@dataclass(frozen=True, kw_only=True)
class Run:
    """One stay of a job on a node."""

    number: int
    cluster: str
    node: str
    uid: str
    record_time: datetime | None
    place_time: datetime | None
    start_time: datetime | None
    end_time: datetime | None
    end_reason: EndReason | None
    exit_code: int | None
    message: str


@dataclass(frozen=True, kw_only=True)
class Cancellation:
    user: str
    reason: str
    time: datetime | None


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    name: str
    user: str
    pool: str
    state: JobState
    cluster: str | None
    node: str | None
    exit_code: int | None
    priority: int
    requests: Mapping[str, int]
    labels: Mapping[str, str]
    runs: tuple[Run, ...]
    submit_time: datetime | None
    finish_time: datetime | None
    cancellation: Cancellation | None
    message: str
    trace_id: str | None


@dataclass(frozen=True, kw_only=True)
class JobEvent:
    job_id: str
    state: JobState
    cursor: str  # A watch that starts here misses no later event, but may repeat a few.


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    data: bytes  # May end in the middle of a line or a character.
    run: int
    cursor: str  # Reading from here gives exactly the bytes after these.


@dataclass(frozen=True, kw_only=True)
class NodeRejection:
    """Nodes that cannot take a job, for one reason. The amounts describe `resource`, if they are short of one."""

    count: int
    reason: str
    remedy: str
    resource: str | None
    most_free: int
    most_free_node: str | None
    total_free: int
    largest: int


@dataclass(frozen=True, kw_only=True)
class Explanation:
    state: JobState
    reason: WaitReason | None
    summary: str
    remedy: str
    rejections: tuple[NodeRejection, ...]
    fitting_nodes: int


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    connector: str | None
    labels: Mapping[str, str]
    ready: bool
    message: str
    node_count: int
    run_count: int
    reservation_count: int
    conflict_count: int
    capacity: Mapping[str, int]
    used: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class Node:
    cluster: str
    name: str
    pool: str
    labels: Mapping[str, str]
    taints: tuple[str, ...]
    cordoned: bool
    capacity: Mapping[str, int]
    used: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class NodeList:
    nodes: tuple[Node, ...]
    unreachable_clusters: tuple[str, ...]  # Their nodes are missing.
