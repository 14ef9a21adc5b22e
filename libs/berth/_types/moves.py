"""Plans of moves."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum, auto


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
