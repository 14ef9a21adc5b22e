"""The writes by which the owner of a pool's queue keeps room for a job, and evicts others to make it."""

from collections.abc import Sequence
from typing import NamedTuple

from berth_core.model import EndReason, JobState
from berth_ledger import leases
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.sharing import holds, pools
from berth_ledger.sharing.holds import Hold, HoldKind


class Grant(NamedTuple):
    holder_id: int
    kind: HoldKind
    cluster: str
    nodes: dict[int, str]  # By job: the holder itself, or its members.
    victims: Sequence[tuple[int, int]] = ()  # Each run's job and number.


def grant(transaction: Transaction, pool: str, fence: int, room: Grant) -> bool:
    """Store the holds and the stops together, unless what they were planned on has changed."""
    sql = f"SELECT 1 FROM jobs WHERE id = ? AND state = {JobState.QUEUED:d} AND held = 0 AND pool || '' = ?"
    if (
        not leases.is_current(transaction, "pool", pool, fence)
        or pools.state(transaction, pool) is not pools.PoolState.ACTIVE
        or not transaction.value(sql, room.holder_id, pool)
        or holds.is_planned(transaction, room.holder_id)
    ):
        return False
    if room.victims:
        sql = "SELECT count(*) FROM runs WHERE id IN ? AND ended_at + 0 IS NULL AND stop_reason IS NULL"
        run_ids = [job_id * RUNS_PER_JOB + number for job_id, number in room.victims]
        if transaction.value(sql, run_ids) != len(run_ids):
            return False
    rest = int(room.kind), pool, room.cluster
    holds.put(
        transaction, [Hold(job_id, room.holder_id, *rest, node, transaction.now) for job_id, node in room.nodes.items()]
    )
    stop_runs(transaction, list(room.victims), EndReason.PREEMPTED)
    return True


def withdraw(transaction: Transaction, pool: str, fence: int, holder_ids: list[int]) -> None:
    if leases.is_current(transaction, "pool", pool, fence):
        for kind in (HoldKind.PASSED_OVER, HoldKind.PREEMPTION):
            holds.release_kind(transaction, holder_ids, kind)
