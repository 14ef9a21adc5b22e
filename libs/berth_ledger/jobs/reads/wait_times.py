"""How long jobs wait: since they were submitted or, for a later run, since the run before it ended."""

from collections.abc import Sequence

from berth_core.model import JobState
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB


def before_latest_runs(transaction: Transaction, job_ids: Sequence[int]) -> list[Row]:
    """Return pairs of seconds and a number of jobs. They are few, since jobs that came together waited alike."""
    return transaction.query(
        f"""SELECT r.recorded_at - COALESCE(earlier.ended_at, j.submitted_at), COUNT(*)
        FROM jobs j JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs
        LEFT JOIN runs earlier ON earlier.id = r.id - 1 WHERE j.id IN ? GROUP BY 1""",
        list(job_ids),
    )


def longest(transaction: Transaction, job_ids: Sequence[int]) -> tuple[float, int]:
    """Return the longest wait so far among those of the jobs that are queued, and whose it is. Zeros if none is."""
    rows = transaction.query(
        f"""SELECT COALESCE(r.ended_at, j.submitted_at), j.id
        FROM jobs j LEFT JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs
        WHERE j.id IN ? AND j.state = {JobState.QUEUED:d}""",
        list(job_ids),
    )
    return max(((max(transaction.now - since, 0.0), job_id) for since, job_id in rows), default=(0.0, 0))
