"""The bytes that each user has in the store."""

from berth_core.errors import RefusedError
from berth_core.model import MEMORY
from berth_core.syntax.quantities import format_amount
from berth_ledger.db.database import Transaction

# Tiny chunks and long lists take room too, on disk and in the ledger.
LEAST_CHUNK_BYTES = 4096
LINK_BYTES = 256


class StoreQuotaError(RefusedError):
    def __init__(self, owner: str, quota: int) -> None:
        super().__init__(
            "STORE_QUOTA",
            f"these files do not fit in the {format_amount(MEMORY, quota)} that {owner} may have in the store. "
            '"berth files" shows what takes the room, and "berth files delete" frees it. '
            "Or have store.quotaPerUser raised.",
        )


def cost_of(chunk_size: int) -> int:
    return max(chunk_size, LEAST_CHUNK_BYTES)


def used_by(transaction: Transaction, owner: str) -> int:
    return int(transaction.value("SELECT used FROM store_users WHERE owner = ?", owner) or 0)


def require_room(transaction: Transaction, owner: str, size: int, quota: int) -> None:
    if size and used_by(transaction, owner) + size > quota:
        raise StoreQuotaError(owner, quota)


def charge(transaction: Transaction, owner: str, size: int) -> None:
    transaction.execute(
        """INSERT INTO store_users (owner, used) VALUES (?, ?)
        ON CONFLICT (owner) DO UPDATE SET used = store_users.used + excluded.used""",
        owner,
        size,
    )
