"""Who a caller is, who used what, and who changed what."""

from dataclasses import dataclass
from datetime import date, datetime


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
