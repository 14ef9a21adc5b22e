"""How far the trace of each traced job has been told. Its row stays until its end is told, or it is removed."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB, Kind, Waits
from berth_ledger.jobs import groups
from berth_ledger.jobs.groups import TRACED_MEMBERS


class Progress(NamedTuple):
    steps: int  # A job's steps are its first wait, its first run, its second wait, and so on.
    since: float  # No later wait began before this.


class Run(NamedTuple):
    cluster: str
    node: str
    recorded_at: float
    started_at: float | None
    ended_at: float | None
    end_reason: int | None
    exit_code: int | None


class TracedJob(NamedTuple):
    id: int
    traceparent: str
    pool: str
    state: int
    kind: int
    member_index: int | None
    group_id: int | None
    finished_at: float | None
    cancelled_at: float | None
    was_refused: bool
    not_before: float
    progress: Progress | None  # None if its end has been told, or its beginning never was.
    in_gang: bool
    may_go_on: bool  # It, or its gang, has not finished.
    runs: dict[int, Run]  # By number, from the last that has been told.
    # When the last job that it depends on finished: 0 with none, and infinite if one has not.
    dependencies_until: float


def begin(transaction: Transaction, ids: list[int]) -> None:
    """Call it for traced jobs and groups that have just been stored."""
    members = [
        each for group in groups.load_many(transaction, ids).values() for each in group.member_ids[:TRACED_MEMBERS]
    ]
    transaction.insert("traces", ("id", "steps", "since"), [(each, 0, transaction.now) for each in (*ids, *members)])


def after(transaction: Transaction, last: int, limit: int) -> list[int]:
    return [row[0] for row in transaction.query("SELECT id FROM traces WHERE id > ? ORDER BY id LIMIT ?", last, limit)]


def load(transaction: Transaction, ids: Collection[int]) -> list[TracedJob]:
    """Return those of the jobs that still exist, and the traced members of the gangs among them."""
    sql = "SELECT DISTINCT coalesce(group_id, id) FROM jobs WHERE id IN ? AND kind != 0"
    loaded = groups.load_many(transaction, [row[0] for row in transaction.query(sql, list(ids))])
    gangs = {group.id: group.member_ids[:TRACED_MEMBERS] for group in loaded.values() if group.policy.gang}
    rows = transaction.query(
        """SELECT j.id, j.traceparent, j.pool, j.state, j.kind, j.member_index, j.group_id, j.finished_at,
        j.cancelled_at, j.message IS NOT NULL, j.not_before, g.not_before, g.finished_at, t.steps, t.since, j.runs,
        j.waits | coalesce(g.waits, 0) FROM jobs j LEFT JOIN jobs g ON g.id = j.group_id
        LEFT JOIN traces t ON t.id = j.id WHERE j.id IN ? AND j.traceparent IS NOT NULL ORDER BY j.id""",
        list({*ids, *(member for each in gangs.keys() & set(ids) for member in gangs[each])}),
    )
    found = []
    for row in rows:
        job_id, group_id, finished_at = row[0], row[6], row[7]
        not_before, gang_not_before, gang_finished_at, steps, since, run_count, waits = row[10:]
        first, in_gang = job_id * RUNS_PER_JOB, group_id in gangs
        sql = f"SELECT id, {', '.join(Run._fields)} FROM runs WHERE id BETWEEN ? AND ?"
        runs = transaction.query(sql, first + (steps or 0) // 2, first + run_count) if run_count else []
        is_dependent = waits & Waits.DEPENDENT and row[4] != Kind.GROUP
        found.append(
            TracedJob._make(
                (
                    *row[:10],
                    gang_not_before if in_gang else not_before,
                    None if steps is None else Progress(steps, since),
                    in_gang,
                    (gang_finished_at if in_gang else finished_at) is None,
                    {run[0] - first: Run(*run[1:]) for run in runs},
                    _dependencies_until(transaction, job_id, group_id) if is_dependent else 0.0,
                )
            )
        )
    return found


def _dependencies_until(transaction: Transaction, job_id: int, group_id: int | None) -> float:
    ((latest, unfinished),) = transaction.query(
        """SELECT max(finished_at), count(*) - count(finished_at) FROM jobs WHERE id IN (
        SELECT upstream_id FROM edges WHERE condition_id IN (
            SELECT id FROM conditions WHERE job_id = ? AND sweep_id IS NULL)
        UNION ALL SELECT ? + shift FROM conditions WHERE job_id = ? AND sweep_id IS NOT NULL)""",
        group_id or job_id,
        job_id,
        group_id or job_id,
    )
    return float("inf") if unfinished else latest or 0.0


def store(transaction: Transaction, progress: Mapping[int, Progress | None]) -> None:
    transaction.execute("DELETE FROM traces WHERE id IN ?", list(progress))
    transaction.insert("traces", ("id", "steps", "since"), [(key, *each) for key, each in progress.items() if each])
