"""A stop is a stored request, which Commit repeats to the agent until the run has ended."""

from berth_core.model import EndReason
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB


def stop_runs(transaction: Transaction, jobs: list[tuple[int, int]], reason: EndReason) -> None:
    """Ask for live runs to be stopped. Each is named by its job's id and its number.

    The first reason stands, unless a user cancels.
    """
    if jobs:
        run_ids = [job_id * RUNS_PER_JOB + number for job_id, number in jobs]
        first = "" if reason is EndReason.CANCELLED else "AND stop_reason IS NULL"
        # + keeps the plan on ids.
        sql = f"UPDATE runs SET stop_reason = ? WHERE id IN ? AND ended_at + 0 IS NULL {first}"
        transaction.execute(sql, int(reason), run_ids)
        transaction.announce("orders")
