"""The pools. The configuration defines them; only their state changes at run time."""

from collections.abc import Sequence
from enum import IntEnum

from berth_core.queue.limits import COUNT, WHOLE_POOL
from berth_ledger.db.database import Transaction
from berth_ledger.events import event_log
from berth_ledger.sharing import holds, job_counts, past_usage, usage
from berth_runtime.config.schema import Pool


class PoolState(IntEnum):
    """Numbered and explained as in the protos, and stored by number."""

    ACTIVE = 1
    PAUSED = 2
    STOPPED = 3


def state(transaction: Transaction, pool: str) -> PoolState:
    return PoolState(transaction.value("SELECT state FROM pools WHERE name = ?", pool) or PoolState.ACTIVE)


def set_state(transaction: Transaction, pool: str, new: PoolState) -> None:
    if transaction.query(
        "UPDATE pools SET state = ? WHERE name = ? AND state != ? RETURNING name", int(new), pool, int(new)
    ):
        event_log.signal(transaction, event_log.POLICY_CHANGED)


def default(transaction: Transaction) -> str:
    return str(transaction.value("SELECT name FROM pools WHERE is_default = 1"))


def store(transaction: Transaction, pools: Sequence[Pool], default_pool: str) -> dict[str, int]:
    """Bring the ledger into line with the configuration. Return the unfinished jobs of pools that have left it.

    Such a pool keeps its row, since it may return, and a Submit that has not restarted yet still serves it.
    """
    names = [pool.name for pool in pools]
    known: dict[str, int] = dict(transaction.query("SELECT name, is_default FROM pools"))
    transaction.execute("UPDATE pools SET is_default = 0")
    for pool in pools:
        transaction.execute(
            """INSERT INTO pools (name, purpose, dru_mode, is_default) VALUES (?, ?, ?, ?) ON CONFLICT (name)
            DO UPDATE SET purpose = excluded.purpose, dru_mode = excluded.dru_mode, is_default = excluded.is_default""",
            pool.name,
            pool.purpose,
            pool.dru_mode,
            int(pool.name == default_pool),
        )
        past_usage.set_half_life(transaction, pool.name, pool.usage_half_life_seconds)
    for name in {*known, *names}:
        usage.follow_quotas(transaction, name, afresh=True)
    if known and not known.get(default_pool):  # The limits that name no pool have moved.
        event_log.signal(transaction, event_log.POLICY_CHANGED)
    if not (gone := sorted(known.keys() - names)):
        return {}
    holds.release(transaction, [hold.job_id for name in gone for hold in holds.of_pool(transaction, name)])
    return left_behind(transaction, names)


def left_behind(transaction: Transaction, configured: Sequence[str]) -> dict[str, int]:
    """Count the unfinished jobs of the pools that have left the configuration."""
    gone = sorted(name for (name,) in transaction.query("SELECT name FROM pools") if name not in configured)
    return {name: sum(counts) for name, counts in count_jobs(transaction, gone).items() if any(counts)} if gone else {}


def count_jobs(transaction: Transaction, pools: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Return how many jobs of each pool are queued, and how many hold room."""
    unfinished, used = job_counts.by_pool(transaction, WHOLE_POOL), usage.of_open_runs(transaction, pools)
    running = {pool: used[pool][WHOLE_POOL][COUNT] if pool in used else 0 for pool in pools}
    return {pool: (unfinished[pool][WHOLE_POOL] - running[pool], running[pool]) for pool in pools}
