"""A stop is a stored request, which Commit repeats to the agent until the run has ended."""

from berth_core.model import EndReason
from berth_ledger.database import Transaction
from berth_ledger.schema import RUNS_PER_JOB


def stop_runs(transaction: Transaction, jobs: list[tuple[int, int]], reason: EndReason) -> None:
    """Ask for live runs to be stopped. Each is named by its job's id and its number."""
    if jobs:
        run_ids = [job_id * RUNS_PER_JOB + number for job_id, number in jobs]
        transaction.execute("UPDATE runs SET stop_reason = ? WHERE id IN ?", int(reason), run_ids)
        transaction.announce("orders")
