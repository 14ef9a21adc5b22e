"""What the client takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TypedDict

from berth._types.states import JobState

# The client turns numbers and paths into text.
Id = str | int
Text = str | float | PathLike[str]
Progress = Callable[[int, int], object]  # It gets the bytes that are done, and those of the whole transfer.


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
