"""Why jobs wait."""

from dataclasses import dataclass
from datetime import datetime

from berth._types.states import JobState, WaitReason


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
