"""What the client takes and returns. Amounts are millicores for CPU and whole units, such as bytes, for the rest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from enum import StrEnum, auto
from os import PathLike
from pathlib import Path
from typing import Literal, TypedDict

LimitKind = Literal["share", "quota"]
# The client turns numbers and paths into text.
Id = str | int
Text = str | float | PathLike[str]
Progress = Callable[[int, int], object]  # It gets the bytes that are done, and those of the whole transfer.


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
    GROUP_FAILED = auto()
    GIVEN_UP = auto()
    PREEMPTED = auto()
    MOVED = auto()
    RESULTS_NOT_STORED = auto()


class WaitReason(StrEnum):
    UNKNOWN = auto()
    IN_LINE = auto()
    NO_ROOM = auto()
    NO_CLUSTER = auto()
    OUT_OF_CONTACT = auto()
    DELAYED = auto()
    PARALLELISM = auto()
    QUOTA = auto()
    POOL_CLOSED = auto()
    ROOM_KEPT = auto()
    DEPENDENCY = auto()
    HELD = auto()


class DependencyKind(StrEnum):
    UNKNOWN = auto()
    SUCCESS = auto()
    FAILURE = auto()
    ANY = auto()
    EACH = auto()


class PoolState(StrEnum):
    UNKNOWN = auto()
    ACTIVE = auto()
    PAUSED = auto()  # It accepts jobs, and places none.
    STOPPED = auto()  # It refuses new jobs, and places none.


@dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """Makes a job a sweep or a gang, whose members differ in JOB_COMPLETION_INDEX. Passing a limit stops the rest."""

    completions: int = field(default=0, kw_only=False)  # Leave it out with `grid` or `each`.
    parallelism: int = 0  # 0 is all at once.
    backoff_limit: int | None = None  # On failed runs.
    max_failed_indexes: int | None = None  # On members that failed for good.
    deadline_seconds: int = 0
    gang: bool = False  # The members start together or not at all, and are retried together.
    topology_key: str = ""  # A gang's nodes all have one value of this label.
    # A member for each combination, of which the last key changes fastest. {KEY} in `command` and `env` is its value.
    grid: Mapping[str, Iterable[Text]] = field(default_factory=dict, hash=False)
    # The same for each row of a CSV file, or of a list. With `grid`, for each row and combination.
    each: str | PathLike[str] | Iterable[Mapping[str, Text]] | None = field(default=None, hash=False)


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """A job to submit. `requests` and `limits` hold Kubernetes quantities, such as {"cpu": "500m", "memory": "2Gi"}."""

    command: Sequence[Text] = field(default=(), kw_only=False)
    name: str = ""
    image: str = ""
    env: Mapping[str, Text] = field(default_factory=dict, repr=False)  # Values may be secrets.
    working_dir: str | PathLike[str] = ""
    requests: Mapping[str, str | float] = field(default_factory=dict)
    limits: Mapping[str, str | float] = field(default_factory=dict)
    gpu: float | str | None = None  # Whole GPUs, or a part of one such as 0.25. Short for requests["nvidia.com/gpu"].
    labels: Mapping[str, Text] = field(default_factory=dict)
    annotations: Mapping[str, Text] = field(default_factory=dict)
    node_selector: str = ""
    cluster_selector: str = ""
    tolerations: Sequence[str] = ()  # Each is KEY[=VALUE][:EFFECT].
    plan: str = ""
    pool: str = ""
    priority: int | None = None
    retries: int = 0
    movable: bool = False
    at_most_once: bool = False
    time_limit_seconds: int = 0
    group: GroupSpec | None = None
    upload: str | PathLike[str] | None = None  # A folder here. The job starts in a private copy of it.
    keep: Sequence[str] = ()  # Patterns of the files to store when a run ends, for `download`.
    checkpoint: bool = False  # $BERTH_CHECKPOINT_DIR goes from each run to the next.
    # Jobs or groups to wait for, each by its id or by its name within the same submission.
    after: Id | Sequence[Id] | None = None  # All have succeeded.
    after_failure: Id | Sequence[Id] | None = None  # All have ended, and one has failed.
    after_any: Id | Sequence[Id] | None = None  # All have ended.
    after_each: Id | Sequence[Id] | None = None  # Each member of this sweep waits for its like in that one.
    inputs: Mapping[str, Id] = field(default_factory=dict)  # Waits for each, and finds its results in inputs/NAME/.
    hold: bool = False  # It stays out of the queue until it is released.


@dataclass(frozen=True)
class Manifest:
    """A job file's content, and what errors should call it."""

    content: bytes | str
    filename: str = "manifest"


@dataclass(frozen=True)
class ExecResult:
    """How a command inside a job ended. A stream that went to a file of the caller's is empty here."""

    exit_code: int
    stdout: bytes
    stderr: bytes


class JobFilter(TypedDict, total=False):
    """A job must match every key that is given. An empty list of ids or states matches no job."""

    ids: Iterable[Id] | None
    states: Iterable[JobState | str] | None
    user: str
    pool: str
    cluster: str
    node: str
    label_selector: str
    group: Id  # The members of this group.
    groups: bool  # Groups, in place of jobs.


class JobUpdate(TypedDict, total=False):
    """New settings for a job. What is left out, or None, stays as it is."""

    priority: int | None
    pool: str | None
    requests: Mapping[str, str | float] | None
    limits: Mapping[str, str | float] | None
    time_limit_seconds: int | None  # 0 removes the limit.


@dataclass(frozen=True, kw_only=True)
class ChangeResult:
    ids: tuple[str, ...]  # What was not as asked already. A filter gives only the first 10,000.
    count: int  # All of it, with a group counted as its members that were changed.
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Change:
    """One setting that a hold, a release or an update changed."""

    user: str
    time: datetime | None
    changed_with: str | None  # A token, as in `Job.submitted_with`.
    field: str
    before: str | None
    after: str | None
    person: str | None = None  # As in `Job.submitted_by`.


@dataclass(frozen=True, kw_only=True)
class Submission:
    ids: tuple[str, ...]
    warnings: tuple[str, ...]
    request_id: str


@dataclass(frozen=True, kw_only=True)
class Download:
    paths: tuple[Path, ...]  # The files and links, also those that were there already.
    size: int
    missing: Mapping[int, str]  # By index, why members of a group have no results.
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class JobFiles:
    id: str  # A job's or a group's.
    name: str
    ended: bool
    size: int  # What several jobs share counts for each.


@dataclass(frozen=True, kw_only=True)
class StoreUsage:
    used: int
    quota: int
    jobs: tuple[JobFiles, ...]  # Up to 1,000, the largest first.


@dataclass(frozen=True, kw_only=True)
class CancelResult:
    ids: tuple[str, ...]  # What had not ended. A filter gives only the first 10,000.
    count: int  # All of it, with a group counted as its members that had not ended.


@dataclass(frozen=True, kw_only=True)
class RecordedUse:
    """What a run used from its start to its end. None is unknown."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    sampled: bool = False  # CPU time and peak memory are only what samples saw, so they may have been higher.


@dataclass(frozen=True, kw_only=True)
class LiveUse:
    """What a run uses now. None is unknown."""

    cpu_millicores: int | None = None
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    problem: str | None = None  # Why a figure is unknown.
    gpu_share_bytes: int | None = None  # For a share of a GPU, that share of the device's memory.
    over_gpu_share: bool = False  # It is known to have more GPU memory than that.


@dataclass(frozen=True, kw_only=True)
class ContainerDetails:
    """One container of a job, or its plain process."""

    name: str
    init: bool
    image: str | None
    command: tuple[str, ...]  # Empty stands for the image's.
    args: tuple[str, ...]
    working_dir: str | None
    limits: Mapping[str, int]
    ports: tuple[str, ...]  # Each is [HOST_PORT:]PORT/PROTOCOL.
    env_names: tuple[str, ...]
    env_sources: tuple[str, ...]  # Each is secret/NAME or configmap/NAME.


@dataclass(frozen=True, kw_only=True)
class Dependency:
    kind: DependencyKind
    jobs: tuple[str, ...]  # Ids.


@dataclass(frozen=True, kw_only=True)
class JobDetails:
    """What a job runs, as it was submitted. It never holds the value of a variable."""

    containers: tuple[ContainerDetails, ...]
    time_limit_seconds: int | None
    upload: str | None  # The archive's digest.
    keep: tuple[str, ...]
    checkpoint: bool
    inputs: Mapping[str, str] = field(hash=False)  # By name, the job or group that each comes from.
    caller_host: str | None  # On this machine, a plain process starts in `caller_dir`.
    caller_dir: str | None
    dependencies: tuple[Dependency, ...] = ()  # A member has its group's.
    dependencies_truncated: bool = False  # It names more than the 1,000 jobs that those have.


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
    may_be_alive: bool = False  # It was given up, and its cluster has not confirmed that it has stopped.
    use: RecordedUse | None = None  # None until it has ended, and if nothing was measured.


@dataclass(frozen=True, kw_only=True)
class Cancellation:
    user: str
    reason: str
    time: datetime | None
    withdrawn: bool  # A retry has since queued the job again.
    cancelled_with: str | None = None  # A token, as in `Job.submitted_with`.
    person: str | None = None  # As in `Job.submitted_by`.


@dataclass(frozen=True, kw_only=True)
class Group:
    """The members of a group."""

    size: int
    parallelism: int
    indexed: bool
    gang: bool
    counts: Mapping[JobState, int]  # Has every state, also those that no member is in.
    first_failure: "Job | None"
    grid_keys: tuple[str, ...] = ()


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
    group_id: str | None  # With `index`, set for a member of a group.
    index: int | None
    group: Group | None  # Set if this is itself a group.
    submitted_with: str | None = None  # A token's name, or ADMINISTRATOR/NAME if one acted for the user.
    submitted_by: str | None = None  # The person, if they had signed in.
    retried_by: str | None = None  # The same, for the latest call of `retry`.
    redacted: bool = False  # It is another user's, so its name, labels, messages and the like are left out.
    values: Mapping[str, str] = field(default_factory=dict)  # By key, for a member of a grid.
    trace_url: str | None = None  # Its trace in Jaeger. Only `get` sets it.
    waiting: bool = False  # It is queued, and waits for other jobs.
    held: bool = False  # It is queued, and waits to be released.
    # Only `get` sets it, and only for the job's owner and administrators. A job from `list` is equal all the same.
    details: JobDetails | None = field(default=None, compare=False)
    changes: tuple[Change, ...] = field(default=(), compare=False)  # The same. Oldest first.


@dataclass(frozen=True, kw_only=True)
class GraphJob:
    """A job or a group in a pipeline."""

    id: str
    name: str
    state: JobState
    waiting: bool
    held: bool
    group: Group | None  # Without its first failure.
    dependencies: tuple[Dependency, ...]  # On jobs of the same graph.


@dataclass(frozen=True, kw_only=True)
class JobGraph:
    jobs: tuple[GraphJob, ...]  # Oldest first.
    truncated: bool  # The pipeline is larger, and this is the part nearest to the job that was asked for.


@dataclass(frozen=True, kw_only=True)
class MeasuredJob:
    job: Job  # With its latest run only.
    use: LiveUse


@dataclass(frozen=True, kw_only=True)
class JobEvent:
    job_id: str
    state: JobState
    cursor: str  # A watch that starts here misses no later event, but may repeat a few.


@dataclass(frozen=True, kw_only=True)
class LogChunk:
    data: bytes  # May end in the middle of a line or a character.
    job_id: str
    index: int | None  # Set if a group's output was asked for.
    run: int
    cursor: str  # Reading from here gives exactly the bytes after these.
    problem: str | None = None  # Why the rest of the run's output cannot be read. `data` is then Berth's note on that.
    values: Mapping[str, str] = field(default_factory=dict, hash=False)  # The member's, in a grid's output.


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
    place: int | None
    estimated_start_time: datetime | None = None
    estimate_note: str = ""  # What the estimate assumes, or why there is none.


@dataclass(frozen=True, kw_only=True)
class WaitExample:
    job_id: str
    user: str
    count: int  # How many wait just as it does, with itself.
    summary: str
    remedy: str


@dataclass(frozen=True, kw_only=True)
class WaitCause:
    reason: WaitReason
    count: int
    summary: str
    remedy: str
    examples: tuple[WaitExample, ...]


@dataclass(frozen=True, kw_only=True)
class PoolExplanation:
    pool: str
    waiting: int  # The causes' counts, and the unexamined.
    causes: tuple[WaitCause, ...]  # Largest first.
    unexamined: int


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
    cordoned: bool
    total_capacity: Mapping[str, int]  # With the room to grow.
    capacity: Mapping[str, int]  # Of its current nodes.
    used: Mapping[str, int]
    allocatable: Mapping[str, int]
    largest_room: Mapping[str, int]  # On one node.
    invitation: str | None = None  # If it dials out: "invited", "expired", "joined" or "revoked".
    free: Mapping[str, int] = field(default_factory=dict)  # On the nodes that take jobs.
    stranded_gpus: int | None = None  # None if its agent does not say.
    held_node_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One device of a node."""

    id: str | None  # Its number or UUID, if the cluster knows it.
    state: str  # "free", "whole" or "shared".
    used_thousandths: int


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
    problem: str | None = None  # Why it takes no jobs, a cordon aside, such as "out of contact".
    gpus: tuple[Gpu, ...] = ()
    free: Mapping[str, int] = field(default_factory=dict)
    stranded_gpus: int | None = None  # None if its agent does not say.
    stranded_by: str | None = None  # "cpu" or "memory".
    room_held: bool = False


@dataclass(frozen=True, kw_only=True)
class NodeList:
    nodes: tuple[Node, ...]
    unreachable_clusters: tuple[str, ...]  # Their nodes are missing.


@dataclass(frozen=True, kw_only=True)
class Pool:
    name: str
    purpose: str
    state: PoolState
    is_default: bool
    dru_mode: str
    preempts: bool
    queued: int
    running: int  # Committing and placed jobs too.
    default_time_limit_seconds: int | None = None  # What a job that states none gets.
    max_time_limit_seconds: int | None = None


@dataclass(frozen=True, kw_only=True)
class LimitChange:
    """Who set one amount of a limit."""

    user: str
    reason: str
    time: datetime | None


@dataclass(frozen=True, kw_only=True)
class Limit:
    """A share or a quota in one pool."""

    pool: str
    amounts: Mapping[str, int]  # What is in force. A resource that is left out is unlimited.
    own: Mapping[str, int]  # The part that does not come from the user "default".
    reason: str  # With the next two, of the latest change to `own`.
    changed_by: str | None
    change_time: datetime | None
    changes: Mapping[str, LimitChange] = field(default_factory=dict)  # For each of the amounts.


@dataclass(frozen=True, kw_only=True)
class LimitReport(Limit):
    """The limit in the pool that was named, or else in the default one, with every pool's under `pools`."""

    user: str | None  # None for a whole pool.
    pools: Mapping[str, Limit]
    warnings: tuple[str, ...]  # After a change: why it may not do what was meant.


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What the jobs that hold room in one pool request, beside the limits."""

    pool: str
    used: Mapping[str, int]
    share: Mapping[str, int]
    quota: Mapping[str, int]
    dru: float
    queued: int
    running: int
    past_used: Mapping[str, float] = field(default_factory=dict)  # The mean of `used`, decayed by the half-life.
    past_dru: float | None = None  # What that adds to a waiting job's DRU. None if the pool has no half-life.


@dataclass(frozen=True, kw_only=True)
class UsageReport(Usage):
    """Laid out as `LimitReport` is. Pools are never added up."""

    user: str | None
    pools: Mapping[str, Usage]


@dataclass(frozen=True, kw_only=True)
class StateDifference:
    """A pool's state, or one amount of a limit, that differed from a file's."""

    pool: str
    kind: Literal["state", "share", "quota"]
    user: str | None  # None for the pool's own quota, and for its state.
    resource: str | None
    before: str | None  # A quantity or a state. None if it is not set.
    after: str | None


@dataclass(frozen=True, kw_only=True)
class ApplyResult:
    differences: tuple[StateDifference, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class AccountingRow:
    """Requests times hours. A key is None if it was not asked for, or if the jobs have no such person or label."""

    day: date | None
    user: str | None
    person: str | None
    pool: str | None
    cluster: str | None
    label: str | None  # Its value.
    cpu_hours: float
    gpu_hours: float
    memory_gib_hours: float
    measured_cpu_hours: float | None  # The CPU time of the runs for which it is known.
    measured_cpu_request_hours: float | None  # Those runs' part of `cpu_hours`.
    measured_memory_gib_hours: float | None  # Peaks times hours, of the runs for which the peak is known.
    measured_memory_request_gib_hours: float | None  # Those runs' part of `memory_gib_hours`.


@dataclass(frozen=True, kw_only=True)
class AccountingReport:
    first_day: date
    last_day: date
    rows: tuple[AccountingRow, ...]
    total: AccountingRow


class PlanState(StrEnum):
    UNKNOWN = auto()
    PROPOSED = auto()
    RUNNING = auto()
    PAUSED = auto()
    STOPPING = auto()  # It was cancelled or has failed, and sees the moves under way to their end.
    SUCCEEDED = auto()
    HALTED = auto()
    CANCELLED = auto()

    @property
    def is_final(self) -> bool:
        return self in (PlanState.SUCCEEDED, PlanState.HALTED, PlanState.CANCELLED)


class MoveState(StrEnum):
    UNKNOWN = auto()
    WAITING = auto()
    MOVING = auto()
    DONE = auto()
    SKIPPED = auto()  # It was not needed, as when its job had ended.
    FAILED = auto()
    CANCELLED = auto()  # Its plan ended before it began.


@dataclass(frozen=True, kw_only=True)
class PlannedMove:
    subject: str  # A job's id, or a pod's "namespace/name".
    workload: str
    source: str
    target: str
    batch: int  # From 1.
    ring: int | None  # The moves of one ring start together.
    state: MoveState
    message: str


@dataclass(frozen=True, kw_only=True)
class FixedWork:
    subject: str
    node: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Drain:
    """Where the drain of a cordoned node stands."""

    cluster: str
    node: str
    empty: bool
    plan_ids: tuple[str, ...]
    moved: tuple[str, ...]  # Jobs' ids, and pods' "namespace/name".
    moving: tuple[str, ...]  # Those of `left` that a plan has still to move.
    left: tuple[FixedWork, ...]


@dataclass(frozen=True, kw_only=True)
class MovePlan:
    """If nothing would be gained, `gain` says why, and the plan is not stored and has no id, state or moves."""

    id: str | None
    cluster: str
    purpose: str
    gain: str
    state: PlanState | None
    message: str
    stream: bool
    move_count: int
    done_count: int
    max_per_batch: int
    max_per_workload: int | None
    user: str
    create_time: datetime | None
    finish_time: datetime | None
    trace_id: str | None
    fixed_count: int
    moves: tuple[PlannedMove, ...]
    fixed: tuple[FixedWork, ...]  # At most 1,000.
    trace_url: str | None = None  # Its trace in Jaeger. Set only when one plan is asked for.


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Whom a mesh takes the caller for. A person's `user` is the team that they work in."""

    user: str
    person: str | None
    admin: bool
    teams: tuple[str, ...]
    token: str  # Its name.
    expire_time: datetime | None
    address: str
    source: str  # "argument", "environment", "sign-in" or "state-folder".


@dataclass(frozen=True, kw_only=True)
class AuditEntry:
    """One administrative act. `user`, `person` and `token` are the caller's, also when they acted for another user."""

    id: str
    time: datetime
    user: str
    person: str | None
    token: str  # Its name.
    acting_for: str | None
    action: str
    target: str
    reason: str
    before: dict[str, str]
    after: dict[str, str]
