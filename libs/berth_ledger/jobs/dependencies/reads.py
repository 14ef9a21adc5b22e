"""Reading back what jobs wait for."""

from collections.abc import Sequence
from typing import NamedTuple

from berth_core.lifecycle.dependencies import DependencyKind, Verdict, verdict
from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import BLOCKED, Kind, Stopping, Waits
from berth_ledger.jobs import groups
from berth_ledger.jobs.dependencies import conditions

_LONGEST_TRAIL = 1000


class Blocked(NamedTuple):
    """Why a queued job is out of the queue. A member has its group's reasons too."""

    waiting: bool  # For other jobs.
    suspended: bool


class Unmet(NamedTuple):
    kind: DependencyKind
    total: int  # How many jobs it names. For a sweep's EACH, its members.
    unfinished: int
    job_ids: list[int]  # Some of the unfinished. For EACH: a sweep has the other sweep, and a member its counterpart.


class Edge(NamedTuple):
    upstream_id: int  # It may be a member, and it may no longer be kept.
    job_id: int  # The job or group that waits.
    kind: DependencyKind


def blocked(transaction: Transaction, ids: Sequence[int]) -> dict[int, Blocked]:
    """Return those of the jobs that are queued, and wait for others or are suspended."""
    rows = transaction.query(
        f"""SELECT id, waits | coalesce((SELECT waits FROM jobs WHERE id = j.group_id), 0) FROM jobs j
        WHERE id IN ? AND state + 0 = {JobState.QUEUED:d}""",
        list(ids),
    )
    return {
        job_id: Blocked(bool(waits & Waits.WAITING), bool(waits & Waits.SUSPENDED))
        for job_id, waits in rows
        if waits & BLOCKED
    }


def unmet(transaction: Transaction, job_id: int, limit: int = 10) -> list[Unmet]:
    """Return up to `limit` conditions that a job, or its group, still waits for, each with up to `limit` jobs."""
    group_id = transaction.value("SELECT group_id FROM jobs WHERE id = ?", job_id)
    rows = transaction.query(
        """SELECT id, kind, total, unfinished, failed, cancelled, sweep_id, shift FROM conditions
        WHERE job_id = ? AND (unfinished > 0 OR sweep_id IS NOT NULL) ORDER BY id + 0""",
        group_id or job_id,
    )
    found = list[Unmet]()
    for number, kind, total, unfinished, failed, cancelled, sweep_id, shift in rows:
        if len(found) == limit:
            break
        if sweep_id and group_id:
            if transaction.value("SELECT 1 FROM jobs WHERE id = ? AND finished_at IS NULL", job_id + shift):
                found.append(Unmet(DependencyKind.EACH, 1, 1, [job_id + shift]))
        elif sweep_id:
            if left := groups.count_unfinished(transaction, sweep_id):
                found.append(Unmet(DependencyKind.EACH, groups.load(transaction, job_id).policy.size, left, [sweep_id]))
        elif verdict(kind, unfinished, failed, cancelled) is Verdict.PENDING:
            sql = """SELECT upstream_id FROM edges WHERE condition_id = ?
            AND (SELECT finished_at IS NULL FROM jobs WHERE id = upstream_id) LIMIT ?"""
            some = sorted(row[0] for row in transaction.query(sql, number, limit))
            found.append(Unmet(DependencyKind(kind), total, unfinished, some))
    return found


def upstream(transaction: Transaction, ids: Sequence[int], limit: int) -> list[Edge]:
    """Return up to `limit` edges into these jobs and groups. A member has none of its own."""
    return _edges(transaction, "condition_id IN (SELECT id FROM conditions WHERE job_id IN ?)", ids, limit)


def downstream(transaction: Transaction, ids: Sequence[int], limit: int) -> list[Edge]:
    """Return up to `limit` edges out of these jobs and groups, and out of the groups' members."""
    found = _edges(transaction, "upstream_id IN ?", ids, limit)
    found += _edges(transaction, "group_id IN ? AND group_id IS NOT NULL", ids, limit - len(found))
    return list(dict.fromkeys(found))


def first_in_use(transaction: Transaction, ids: Sequence[int]) -> Edge | None:
    """Return an edge to an unfinished job from one of these jobs, from its group, or from one of its members."""
    sql = "SELECT group_id FROM jobs WHERE id IN ? AND group_id IS NOT NULL"
    with_groups = [*ids, *(group_id for (group_id,) in transaction.query(sql, list(ids)))]
    in_use = "AND (SELECT finished_at IS NULL FROM jobs WHERE id = job_id)"
    found = _edges(transaction, f"upstream_id IN ? {in_use}", with_groups, 1)
    found = found or _edges(transaction, f"group_id IN ? AND group_id IS NOT NULL {in_use}", ids, 1)
    return found[0] if found else None


def _edges(transaction: Transaction, where: str, ids: Sequence[int], limit: int) -> list[Edge]:
    kind = "SELECT kind FROM conditions WHERE id = condition_id"
    rows = transaction.query(f"SELECT upstream_id, job_id, ({kind}) FROM edges WHERE {where} LIMIT ?", list(ids), limit)
    return sorted({Edge(source, target, DependencyKind(number)) for source, target, number in rows})


def root_cause(transaction: Transaction, job_id: int) -> int | None:
    """Return the job, up the line, whose retry this one's condition needs. None if there is no such job."""
    group_id = transaction.value("SELECT group_id FROM jobs WHERE id = ?", job_id)
    for step in range(_LONGEST_TRAIL):
        found = conditions.causes(transaction, {job_id: group_id} | ({group_id: None} if group_id else {}))
        if not found:
            return job_id if step else None
        if (culprit := next(iter(found.values()))[0]) is None:
            return None
        job_id = culprit
        sql = "SELECT group_id, kind, state, stopping FROM jobs WHERE id = ?"
        ((group_id, kind, state, stopping),) = transaction.query(sql, job_id)
        if (kind, state, stopping) == (Kind.GROUP, JobState.CANCELLED, 0):  # Its members were cancelled one by one.
            sql = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND stopping = {Stopping.BY_DEPENDENCY:d} LIMIT 1"
            if member := transaction.value(sql, *groups.load(transaction, job_id).members):
                job_id, group_id = member, job_id
                continue
        if stopping != Stopping.BY_DEPENDENCY:
            break
    return job_id
