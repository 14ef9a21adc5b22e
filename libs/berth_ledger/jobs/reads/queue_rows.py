"""What the owner of a pool's queue reads: the jobs that wait or hold room there, and the pool's policy."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from berth_core.model import JobState
from berth_core.queue.limits import Limits
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB, Kind
from berth_ledger.jobs import gangs, groups
from berth_ledger.jobs.templates import StoredTemplate, TemplateCache
from berth_ledger.sharing import limits, pools
from berth_ledger.sharing.limits import LimitKind

_ROWS = """SELECT id, owner, template_id, state, not_before, traceparent, kind FROM jobs
WHERE held = 0 AND finished_at IS NULL AND"""


class WaitingGang(NamedTuple):
    members: range
    template_ids: list[int]
    topology_key: str


class QueueRows(NamedTuple):
    jobs: list[Row]  # Id, owner, template, state, not before, traceparent, kind.
    gangs: dict[int, WaitingGang]
    templates: dict[int, StoredTemplate]
    to_monotonic: float  # Add it to a time of the ledger's to get one of this process's monotonic clock.


class LiveRun(NamedTuple):
    job_id: int
    number: int
    unit_id: int  # Its gang, or the job itself.
    owner: str
    template_id: int
    cluster: str
    uid: str
    recorded_at: float
    stopping: bool
    node: str
    began_at: float  # When it started or, until it has, was recorded.


class Policy(NamedTuple):
    state: pools.PoolState
    shares: Limits
    quotas: Limits


def among(transaction: Transaction, cache: TemplateCache, pool: str, ids: Sequence[int]) -> QueueRows:
    return _complete(transaction, cache, transaction.query(f"{_ROWS} id IN ? AND pool || '' = ?", list(ids), pool))


def singles_among(transaction: Transaction, cache: TemplateCache, pool: str, ids: Sequence[int]) -> QueueRows | None:
    """Like `among`, unless one is a gang, whose members may be many."""
    rows = transaction.query(f"{_ROWS} id IN ? AND pool || '' = ?", list(ids), pool)
    return None if any(row[6] == Kind.GROUP for row in rows) else _complete(transaction, cache, rows)


def after(transaction: Transaction, cache: TemplateCache, pool: str, last: int, limit: int) -> QueueRows:
    rows = transaction.query(f"{_ROWS} pool = ? AND id > ? ORDER BY id LIMIT ?", pool, last, limit)
    return _complete(transaction, cache, rows)


def policy(transaction: Transaction, pool: str) -> Policy:
    shares, quotas = (limits.in_force(transaction, kind, pool) for kind in (LimitKind.SHARE, LimitKind.QUOTA))
    return Policy(pools.state(transaction, pool), shares, quotas)


def live_runs(
    transaction: Transaction, cache: TemplateCache, pool: str
) -> tuple[list[LiveRun], dict[int, StoredTemplate]]:
    rows = transaction.query(
        f"""SELECT j.id, j.runs, j.group_id, j.owner, j.template_id, r.cluster, r.uid, r.recorded_at,
        r.stop_reason IS NOT NULL, r.node, coalesce(r.started_at, r.recorded_at)
        FROM runs r JOIN jobs j ON j.id = r.id / {RUNS_PER_JOB}
        WHERE r.ended_at IS NULL AND j.pool || '' = ?""",
        pool,
    )
    gang_ids = gangs.among(transaction, {row[2] for row in rows} - {None})
    runs = [LiveRun(row[0], row[1], row[2] if row[2] in gang_ids else row[0], *row[3:]) for row in rows]
    return runs, cache.load(transaction, (run.template_id for run in runs))


def _complete(transaction: Transaction, cache: TemplateCache, rows: list[Row]) -> QueueRows:
    template_ids, waiting = {row[2] for row in rows}, {}
    gang_ids = [row[0] for row in rows if row[6] == Kind.GROUP and row[3] == JobState.QUEUED]
    if loaded := groups.load_many(transaction, gang_ids):
        members = [member for gang in loaded.values() for member in gang.member_ids]
        template_of: dict[int, int] = dict(transaction.query("SELECT id, template_id FROM jobs WHERE id IN ?", members))
        template_ids.update(template_of.values())
        for gang in loaded.values():
            own = [template_of[member] for member in gang.member_ids]
            waiting[gang.id] = WaitingGang(gang.member_ids, own, gang.policy.topology_key)
    return QueueRows(rows, waiting, cache.load(transaction, template_ids), time.monotonic() - transaction.now)
