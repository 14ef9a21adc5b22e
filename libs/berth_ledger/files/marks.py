"""Which store the ledger's files and logs are in."""

from typing import NamedTuple

from berth_ledger import identity
from berth_ledger.db.database import Transaction


class Mark(NamedTuple):
    ledger_id: str
    store_id: str = ""  # Empty until something is first stored.
    place: str = ""  # Where the store was then.


def read(transaction: Transaction) -> Mark:
    rows = transaction.query("SELECT id, place FROM store_mark")
    return Mark(identity.ledger_id(transaction), *(rows[0] if rows else ()))


def replace(transaction: Transaction, old_id: str, new_id: str, place: str) -> Mark:
    """Of several Submits that try at once, the first wins. Return the mark that stands."""
    if read(transaction).store_id == old_id:
        transaction.execute("DELETE FROM store_mark")
        transaction.execute("INSERT INTO store_mark VALUES (?, ?)", new_id, place)
        if old_id:  # No sender is told any more that the store has a chunk of before.
            transaction.execute("UPDATE store_users SET losses = losses + 1")
    return read(transaction)
