"""Strays: runs that an agent reports as alive, and that the ledger does not have as open in that cluster."""

from collections.abc import Sequence
from typing import NamedTuple

from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB


class KnownRun(NamedTuple):
    cluster: str
    is_open: bool


def look_up(transaction: Transaction, runs: Sequence[tuple[int, str]]) -> dict[str, KnownRun]:
    """Return, by UID, what the ledger has of these runs. Each is named by its job and its UID."""
    rows = transaction.query(
        f"""SELECT r.uid, r.cluster, r.ended_at IS NULL FROM jobs j
        JOIN runs r ON r.id BETWEEN j.id * {RUNS_PER_JOB} AND j.id * {RUNS_PER_JOB} + j.runs WHERE j.id IN ?""",
        [job_id for job_id, _ in runs],
    )
    wanted = {uid for _, uid in runs}
    return {uid: KnownRun(cluster, bool(is_open)) for uid, cluster, is_open in rows if uid in wanted}
