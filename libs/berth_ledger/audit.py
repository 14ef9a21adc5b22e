"""The audit trail. An entry is written in the transaction of its act, and is never changed or removed."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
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
    key = hashlib.sha256(f"{action} {once}".encode()).digest() if once else None
    if key and transaction.value("SELECT 1 FROM audit WHERE once = ?", key):
        return
    (number,) = transaction.take_numbers("audit", 1)
    values = (json.dumps(dict(each or {}), sort_keys=True) for each in (before, after))
    row = (number, transaction.now, *author, action, target, *values, key)
    transaction.insert("audit", (*_COLUMNS.split(", "), "once"), [row])


@contextlib.contextmanager
def change(
    transaction: Transaction, author: Author, action: str, target: str, look: Callable[[], Values]
) -> Iterator[None]:
    """Note what the block does to the values that `look` reads. If nothing, as in a repeated call, add no entry."""
    before = look()
    yield
    if (after := look()) != before:
        note(transaction, author, action, target, before, after)
