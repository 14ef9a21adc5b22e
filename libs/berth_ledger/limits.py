"""Stored shares and quotas."""

from collections.abc import Collection
from enum import IntEnum

import msgspec

from berth_core.limits import DEFAULT_USER, WHOLE_POOL, Limits
from berth_ledger.database import Transaction

NO_POOL = ""  # A record that names no pool applies to the default one, unless that has a record of its own.


class LimitKind(IntEnum):
    """Numbered as in the protos, and stored by number."""

    SHARE = 1
    QUOTA = 2


def in_force(transaction: Transaction, kind: LimitKind, pool: str, users: Collection[str] | None = None) -> Limits:
    """Return a pool's limits: all, or those that bear on some users."""
    only = [] if users is None else [[*users, DEFAULT_USER, WHOLE_POOL]]
    rows = transaction.query(
        f"""SELECT owner, amounts FROM limits WHERE kind = ?
        AND pool IN (?, (SELECT '' FROM pools WHERE name = ? AND is_default = 1)) {"AND owner IN ?" * len(only)}
        ORDER BY pool""",
        int(kind),
        pool,
        pool,
        *only,
    )
    return Limits({owner: msgspec.json.decode(amounts) for owner, amounts in rows})
