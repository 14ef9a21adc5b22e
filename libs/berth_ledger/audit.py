"""The audit trail. An entry is written in the transaction of its act, and is never changed or removed."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from berth_ledger.db.database import Transaction

Values = Mapping[str, str]


class Author(NamedTuple):
    """Who acts, and why."""

    user: str
    person: str = ""  # Who signed in, if anyone did.
    token: str = ""  # Its name.
    acting_for: str = ""
    reason: str = ""

    @property
    def name(self) -> str:
        return self.person or self.user


class Act(NamedTuple):
    action: str
    target: str
    before: Values
    after: Values
    once: str = ""


class Entry(NamedTuple):
    id: int
    time: float
    author: Author
    action: str
    target: str
    before: Values
    after: Values


class Wanted(NamedTuple):
    since: float = 0
    until: float | None = None
    user: str = ""  # Or a person.
    action: str = ""  # Or its first words, such as "token".
    target: str = ""
    newest_first: bool = False


_COLUMNS = "id, happened_at, owner, person, token, acting_for, reason, action, target, old_values, new_values"


def note(
    transaction: Transaction,
    author: Author,
    action: str,
    target: str,
    before: Values | None = None,
    after: Values | None = None,
    *,
    once: str = "",
) -> None:
    """Add an entry, such as "pool.set-state" on "gpu". It must hold no secret.

    Of the entries with one action and the same `once`, only the first is kept.
    """
    if once and has(transaction, action, once):
        return
    note_all(transaction, author, [Act(action, target, before or {}, after or {}, once)])


def note_all(transaction: Transaction, author: Author, acts: Sequence[Act]) -> None:
    rows = []
    for number, act in zip(transaction.take_numbers("audit", len(acts)), acts, strict=True):
        values = (json.dumps(dict(each), sort_keys=True) for each in (act.before, act.after))
        key = _key(act.action, act.once) if act.once else None
        rows.append((number, transaction.now, *author, act.action, act.target, *values, key))
    transaction.insert("audit", (*_COLUMNS.split(", "), "once"), rows)


@contextlib.contextmanager
def change(
    transaction: Transaction, author: Author, action: str, target: str, look: Callable[[], Values]
) -> Iterator[None]:
    """Note what the block does to the values that `look` reads. If nothing, as in a repeated call, add no entry."""
    before = look()
    yield
    if (after := look()) != before:
        note(transaction, author, action, target, before, after)


def has(transaction: Transaction, action: str, once: str) -> bool:
    return bool(transaction.value("SELECT 1 FROM audit WHERE once = ?", _key(action, once)))


def page(transaction: Transaction, wanted: Wanted, after: int, limit: int) -> list[Entry]:
    """Return the entries that follow an id, in the order of their commits or in reverse."""
    beyond, order = ("<", "DESC") if wanted.newest_first else (">", "ASC")
    if wanted.newest_first:
        after = after or 2**63 - 1
    elif not after:  # With "+ 0" the index of times is used, and older entries are not read.
        first = transaction.value("SELECT min(id + 0) FROM audit WHERE happened_at >= ?", wanted.since)
        if first is None:
            return []
        after = first - 1
    conditions: dict[str, tuple[object, ...]] = {f"id {beyond} ? AND happened_at + 0 >= ?": (after, wanted.since)}
    if wanted.until is not None:
        conditions["happened_at + 0 < ?"] = (wanted.until,)
    if wanted.user:
        conditions["(owner = ? OR person = ?)"] = (wanted.user, wanted.user)
    if wanted.action:
        conditions[f"substr(action || '.', 1, {len(wanted.action) + 1}) = ?"] = (f"{wanted.action}.",)
    if wanted.target:
        conditions["target = ?"] = (wanted.target,)
    sql = f"SELECT {_COLUMNS} FROM audit WHERE {' AND '.join(conditions)} ORDER BY id {order} LIMIT ?"
    rows = transaction.query(sql, *(value for some in conditions.values() for value in some), limit)
    return [
        Entry(number, time, Author(*who), action, target, json.loads(old), json.loads(new))
        for number, time, *who, action, target, old, new in rows
    ]


def time_text(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _key(action: str, once: str) -> bytes:
    return hashlib.sha256(f"{action} {once}".encode()).digest()
