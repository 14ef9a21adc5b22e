"""The pools. The configuration defines them; only their state changes at run time."""

from enum import IntEnum

from berth_ledger.database import Transaction


class PoolState(IntEnum):
    """Numbered and explained as in the protos, and stored by number."""

    ACTIVE = 1
    PAUSED = 2
    STOPPED = 3


def state(transaction: Transaction, pool: str) -> PoolState:
    return PoolState(transaction.value("SELECT state FROM pools WHERE name = ?", pool) or PoolState.ACTIVE)
