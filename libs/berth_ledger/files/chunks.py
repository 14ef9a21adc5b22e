"""Each user's chunks.

Every write of a chunk goes to a blob with a new key, so no deletion can hit a later write. A blob that is not a chunk's
is listed as loose, from before it is written until after it is deleted, so a crash leaves none unaccounted for.

A chunk that a sender has written, or been told is there, is promised: it stays for a day, or until each such promise
has been followed by an archive that uses it.
"""

from berth_core.errors import UnavailableError
from berth_ledger.db.database import Transaction
from berth_ledger.files import quota

PROMISE_SECONDS = 86_400.0
ROWS_PER_PIECE = 500
_WRITING_SECONDS = 3600.0
# Once a chunk is found lost, all that its owner stored before is doubted, and one more upload mends any of it.
_LOSSES = "(SELECT losses FROM store_users u WHERE u.owner = chunks.owner)"
_TRUSTED = f"owner = ? AND digest IN ? AND losses = {_LOSSES}"


def any_trusted(transaction: Transaction, owner: str, digests: list[str]) -> bool:
    return bool(transaction.query(f"SELECT 1 FROM chunks WHERE {_TRUSTED} LIMIT 1", owner, digests))


def promise(transaction: Transaction, owner: str, digests: list[str]) -> set[str]:
    """Return those of the chunks that need not be sent."""
    rows = transaction.query(
        f"""UPDATE chunks SET promises = CASE WHEN kept_until < ? THEN 1 ELSE promises + 1 END, kept_until = ?
        WHERE {_TRUSTED} RETURNING digest""",
        transaction.now,
        transaction.now + PROMISE_SECONDS,
        owner,
        digests,
    )
    return {digest for (digest,) in rows}


def begin_write(transaction: Transaction, owner: str, digest: str, size: int, blob: str, most: int) -> bool:
    """Say whether the blob is to be written. `most` is the owner's quota."""
    if blob_of(transaction, owner, digest) is None:
        quota.require_room(transaction, owner, quota.cost_of(size), most)
    elif promise(transaction, owner, [digest]):
        return False
    transaction.execute("INSERT INTO loose_blobs VALUES (?, ?)", blob, transaction.now + _WRITING_SECONDS)
    return True


def end_write(transaction: Transaction, owner: str, digest: str, size: int, blob: str, most: int) -> None:
    if not transaction.query("DELETE FROM loose_blobs WHERE blob = ? AND due_at > 0 RETURNING blob", blob):
        raise UnavailableError("the store took too long to write a chunk")
    if earlier := blob_of(transaction, owner, digest):
        discard(transaction, earlier)
    else:
        quota.require_room(transaction, owner, quota.cost_of(size), most)
        quota.charge(transaction, owner, quota.cost_of(size))
        transaction.execute("INSERT INTO chunks (owner, digest, size, blob) VALUES (?, ?, ?, '')", owner, digest, size)
    sql = f"UPDATE chunks SET blob = ?, losses = {_LOSSES} WHERE owner = ? AND digest = ?"
    transaction.execute(sql, blob, owner, digest)
    promise(transaction, owner, [digest])


def abandon_write(transaction: Transaction, owner: str, digest: str, blob: str) -> None:
    if blob_of(transaction, owner, digest) != blob:  # A write that seemed to fail may have been committed.
        discard(transaction, blob)


def discard(transaction: Transaction, blob: str) -> None:
    transaction.execute("INSERT INTO loose_blobs VALUES (?, 0) ON CONFLICT (blob) DO UPDATE SET due_at = 0", blob)


def blob_of(transaction: Transaction, owner: str, digest: str) -> str | None:
    blob: str | None = transaction.value("SELECT blob FROM chunks WHERE owner = ? AND digest = ?", owner, digest)
    return blob


def note_loss(transaction: Transaction, owner: str, digest: str, blob: str) -> None:
    if transaction.query(f"SELECT 1 FROM chunks WHERE {_TRUSTED} AND blob = ?", owner, [digest], blob):
        transaction.execute("UPDATE store_users SET losses = losses + 1 WHERE owner = ?", owner)


def unused(transaction: Transaction) -> list[tuple[str, str]]:
    sql = "SELECT owner, digest FROM chunks WHERE uses = 0 AND kept_until < ? ORDER BY kept_until LIMIT ?"
    return transaction.query(sql, transaction.now, ROWS_PER_PIECE)


def remove_unused(transaction: Transaction) -> None:
    by_owner: dict[str, list[str]] = {}
    for owner, digest in unused(transaction):
        by_owner.setdefault(owner, []).append(digest)
    for owner, digests in by_owner.items():
        remove(transaction, owner, digests)


def only_promised(transaction: Transaction, owner: str, after: str) -> list[str]:
    """Return the next of a user's chunks that no archive uses."""
    sql = "SELECT digest FROM chunks WHERE owner = ? AND digest > ? AND uses = 0 ORDER BY digest LIMIT ?"
    return [digest for (digest,) in transaction.query(sql, owner, after, ROWS_PER_PIECE)]


def remove(transaction: Transaction, owner: str, digests: list[str]) -> None:
    sql = "DELETE FROM chunks WHERE owner = ? AND digest IN ? AND uses + 0 = 0 RETURNING blob, size"
    rows = transaction.query(sql, owner, digests)
    transaction.insert("loose_blobs", ("blob", "due_at"), [(blob, 0.0) for blob, _ in rows])
    quota.charge(transaction, owner, -sum(quota.cost_of(size) for _, size in rows))


def due_blobs(transaction: Transaction) -> list[str]:
    sql = "SELECT blob FROM loose_blobs WHERE due_at < ? ORDER BY due_at LIMIT ?"
    return [blob for (blob,) in transaction.query(sql, transaction.now, ROWS_PER_PIECE)]


def condemn_blobs(transaction: Transaction) -> list[str]:
    """Return blobs that may be deleted. None of them can become a chunk's after this, even if its writer wakes."""
    blobs = due_blobs(transaction)
    transaction.execute("UPDATE loose_blobs SET due_at = 0 WHERE blob IN ? AND due_at > 0", blobs)
    return blobs


def forget_blobs(transaction: Transaction, blobs: list[str]) -> None:
    transaction.execute("DELETE FROM loose_blobs WHERE blob IN ?", blobs)
