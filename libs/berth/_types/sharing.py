"""Pools, shares and quotas."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import Literal

LimitKind = Literal["share", "quota"]


class PoolState(StrEnum):
    UNKNOWN = auto()
    ACTIVE = auto()
    PAUSED = auto()  # It accepts jobs, and places none.
    STOPPED = auto()  # It refuses new jobs, and places none.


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
