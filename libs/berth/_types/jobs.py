"""Jobs as the client returns them, and the results of calls on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from berth._types.states import DependencyKind, EndReason, JobState


@dataclass(frozen=True)
class ExecResult:
    """How a command inside a job ended. A stream that went to a file of the caller's is empty here."""

    exit_code: int
    stdout: bytes
    stderr: bytes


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
