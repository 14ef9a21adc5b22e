"""The one place that changes a job's state. Each change is one of the core's transitions, and emits its event."""

from collections.abc import Sequence
from typing import NamedTuple

from berth_core.lifecycle.job import FINISHED, Transition
from berth_core.model import JobState
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import Waits, job_column
from berth_ledger.events import event_log
from berth_ledger.sharing import job_counts


class Where(NamedTuple):
    """A condition on jobs, for where reading their ids first would cost a second pass."""

    sql: str
    parameters: Sequence[object] = ()


def apply(
    transaction: Transaction, transition: Transition, jobs: list[int] | Where, returning: str = "id", **columns: object
) -> list[Row]:
    """Change those of the jobs whose state allows the transition, and set their `columns` too.

    Return a row for each job that changed, which begins with the columns that `returning` names. The first must be
    the id. Jobs that wait for these are released, cancelled or brought back as `settling` says.
    """
    if not jobs:
        return []
    where = jobs if isinstance(jobs, Where) else Where("id IN ?", [jobs])
    unfinished = 0  # What each job adds to its owner's count.
    if transition.target in FINISHED:
        columns["finished_at"], unfinished = transaction.now, -1
    elif any(source in FINISHED for source in transition.sources):
        columns["finished_at"], unfinished = None, 1
    changes = [f"state = {transition.target:d}", *(f"{job_column(name)} = ?" for name in columns)]
    if transition is Transition.RECORD:
        changes.append("runs = runs + 1")
    sources = ", ".join(f"{source:d}" for source in transition.sources)
    left: list[Row] = []  # Conditions have counted these ends, and the update does not return the old state.
    if unfinished > 0:
        counted = f"state IN ({sources}) AND finished_at + 0 IS NOT NULL AND waits & {Waits.AWAITED} != 0"
        left = transaction.query(f"SELECT id, state FROM jobs WHERE {where.sql} AND {counted}", *where.parameters)
    bears_on_conditions = unfinished < 0 or transition.target is JobState.QUEUED
    if bears_on_conditions:
        returning += ", waits"
    rows = transaction.query(
        f"UPDATE jobs SET {', '.join(changes)} WHERE {where.sql} AND state IN ({sources}) RETURNING {returning}",
        *columns.values(),
        *where.parameters,
    )
    changed = [row[0] for row in rows]
    if unfinished and changed:
        job_counts.add(transaction, changed, unfinished)
    event_log.emit(transaction, transition.target, changed)
    if bears_on_conditions and (linked := [(row[0], row[-1]) for row in rows if row[-1]]):
        from berth_ledger.jobs.dependencies import settling  # It applies transitions in its turn.

        settling.after_transition(transaction, transition.target, linked, left)
    return rows
