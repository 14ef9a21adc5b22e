"""Which checkpoint a run starts from."""

from typing import NamedTuple

from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.files.references import Role


class Checkpoint(NamedTuple):
    digest: str  # Empty if there is none.
    run: int  # The one that stored it, or 0.
    last_started: int  # The latest earlier run whose command is known to have begun, or 0.


def before_run(transaction: Transaction, job_id: int, number: int) -> Checkpoint:
    stored = transaction.query(
        """SELECT a.digest, f.run FROM job_files f JOIN archives a ON a.id = f.archive_id
        WHERE f.job_id = ? AND f.role = ? AND f.run < ?""",
        job_id,
        int(Role.CHECKPOINT),
        number,
    )
    digest, run = stored[0] if stored else ("", 0)
    first = job_id * RUNS_PER_JOB
    sql = "SELECT max(id) FROM runs WHERE id > ? AND id < ? AND started_at IS NOT NULL"
    return Checkpoint(digest, run, (transaction.value(sql, first, first + number) or first) - first)
