"""Stored shares and quotas."""

from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

import msgspec

from berth_core.queue.limits import DEFAULT_USER, WHOLE_POOL, Limit, Limits
from berth_ledger.db.database import Transaction

NO_POOL = ""  # A record that names no pool applies to the default one, unless that has a record of its own.


class LimitKind(IntEnum):
    """Numbered as in the protos, and stored by number."""

    SHARE = 1
    QUOTA = 2


class Origin(NamedTuple):
    """Who set an amount. Stored as a JSON array."""

    reason: str
    changed_by: str
    changed_at: float


class Record(NamedTuple):
    """One that was deleted stays, with no amounts, to say who did that and why."""

    amounts: Limit
    reason: str
    changed_by: str
    changed_at: float
    origins: dict[str, Origin]  # For each of the amounts. The fields above are of the latest change to any.


def in_force(transaction: Transaction, kind: LimitKind, pool: str, users: Collection[str] | None = None) -> Limits:
    """Return a pool's limits: all, or those that bear on some users."""
    only = [] if users is None else [[*users, DEFAULT_USER, WHOLE_POOL]]
    rows = transaction.query(
        f"""SELECT owner, amounts FROM limits WHERE kind = ? AND amounts != '{{}}'
        AND pool IN (?, (SELECT '' FROM pools WHERE name = ? AND is_default = 1)) {"AND owner IN ?" * len(only)}
        ORDER BY pool""",
        int(kind),
        pool,
        pool,
        *only,
    )
    return Limits({owner: msgspec.json.decode(amounts) for owner, amounts in rows})


def any_in_force(transaction: Transaction, kind: LimitKind, pool: str) -> bool:
    sql = """SELECT 1 FROM limits WHERE kind = ? AND amounts != '{}'
        AND pool IN (?, (SELECT '' FROM pools WHERE name = ? AND is_default = 1)) LIMIT 1"""
    return bool(transaction.value(sql, int(kind), pool, pool))


def records(transaction: Transaction, kind: LimitKind, pool: str, owner: str) -> dict[str, Record]:
    """Return an owner's records that bear on a pool, by the pool that they name."""
    rows = transaction.query(
        """SELECT pool, amounts, reason, changed_by, changed_at, origins FROM limits WHERE kind = ? AND owner = ?
        AND pool IN (?, (SELECT '' FROM pools WHERE name = ? AND is_default = 1))""",
        int(kind),
        owner,
        pool,
        pool,
    )
    return {named: _read_record(amounts, Origin(*latest), origins) for named, amounts, *latest, origins in rows}


def _read_record(encoded: str, latest: Origin, origins: str | None) -> Record:
    amounts = msgspec.json.decode(encoded)
    if origins is None:  # Format 1 kept only the latest change.
        return Record(amounts, *latest, dict.fromkeys(amounts, latest))
    return Record(amounts, *latest, msgspec.json.decode(origins, type=dict[str, Origin]))


def prevailing(found: dict[str, Record]) -> Record | None:
    """Of an owner's records in a pool, return the one in force, or else the latest deletion."""
    if live := [named for named, record in found.items() if record.amounts]:
        return found[max(live)]  # NO_POOL sorts first.
    return max(found.values(), key=lambda record: record.changed_at, default=None)


def put(transaction: Transaction, kind: LimitKind, pool: str, owner: str, record: Record) -> None:
    transaction.execute("DELETE FROM limits WHERE kind = ? AND pool = ? AND owner = ?", int(kind), pool, owner)
    amounts, origins = (msgspec.json.encode(each).decode() for each in (record.amounts, record.origins))
    row = (int(kind), pool, owner, amounts, record.reason, record.changed_by, record.changed_at, origins)
    transaction.insert("limits", ("kind", "pool", "owner", *Record._fields), [row])
