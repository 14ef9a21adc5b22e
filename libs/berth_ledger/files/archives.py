"""Archives, and the chunks that they use. A large one is linked to its chunks, and dropped, in pieces."""

from collections import Counter
from collections.abc import Iterable, Mapping

from berth_core.errors import InputError, RefusedError
from berth_ledger.db.database import Transaction
from berth_ledger.files import quota
from berth_ledger.files.chunks import PROMISE_SECONDS, ROWS_PER_PIECE

DELETED = -1.0  # As `kept_until`: its owner wants the room, so its chunks lose their promises too.
_ARCHIVES_PER_PIECE = 50


class MissingChunkError(RefusedError):
    def __init__(self, digest: str) -> None:
        super().__init__("MISSING_CHUNK", f"the store lacks the chunk {digest[:12]}. Send the files again.")


def link(
    transaction: Transaction, owner: str, digest: str, known_id: int | None, sizes: Mapping[str, int], most: int
) -> int:
    """Have an archive use some chunks, and return its id, which the next piece must give. `most` is the quota."""
    archive_id = transaction.value("SELECT id FROM archives WHERE owner = ? AND digest = ?", owner, digest)
    if known_id not in (None, archive_id):
        raise MissingChunkError(digest)  # It was dropped between two pieces.
    stored: dict[str, int] = dict(
        transaction.query("SELECT digest, size FROM chunks WHERE owner = ? AND digest IN ?", owner, list(sizes))
    )
    for each, size in sizes.items():
        if each not in stored:
            raise MissingChunkError(each)
        if stored[each] != size:
            raise InputError("the archive is malformed: a chunk is not of the size that its index gives")
    if archive_id is None:
        (archive_id,) = transaction.take_numbers("archive", 1)
        transaction.execute("INSERT INTO archives (id, owner, digest) VALUES (?, ?, ?)", archive_id, owner, digest)
    sql = "SELECT digest FROM archive_chunks WHERE archive_id = ? AND digest IN ?"
    new = list(sizes.keys() - {each for (each,) in transaction.query(sql, archive_id, list(sizes))})
    quota.require_room(transaction, owner, len(new) * quota.LINK_BYTES, most)
    quota.charge(transaction, owner, len(new) * quota.LINK_BYTES)
    transaction.insert("archive_chunks", ("archive_id", "digest"), [(archive_id, each) for each in new])
    transaction.execute(
        """UPDATE chunks SET uses = uses + 1, promises = CASE WHEN promises > 1 THEN promises - 1 ELSE 0 END,
        kept_until = CASE WHEN promises > 1 THEN kept_until ELSE 0 END WHERE owner = ? AND digest IN ?""",
        owner,
        new,
    )
    sql = "UPDATE archives SET kept_until = ? WHERE id = ? AND size IS NULL"
    transaction.execute(sql, transaction.now + PROMISE_SECONDS, archive_id)
    return int(archive_id)


def finish(transaction: Transaction, archive_id: int, size: int, file_count: int) -> None:
    """All its chunks are linked. It stays only if this transaction goes on to promise it or refer to it."""
    sql = "UPDATE archives SET size = ?, file_count = ?, kept_until = 0 WHERE id = ? AND size IS NULL"
    transaction.execute(sql, size, file_count, archive_id)


def promise(transaction: Transaction, archive_id: int) -> None:
    sql = "UPDATE archives SET kept_until = ? WHERE id = ?"
    transaction.execute(sql, transaction.now + PROMISE_SECONDS, archive_id)


def finished(transaction: Transaction, owner: str, digests: list[str]) -> dict[str, int]:
    sql = "SELECT digest, id FROM archives WHERE owner = ? AND digest IN ? AND size IS NOT NULL"
    return dict(transaction.query(sql, owner, digests))


def count_uses(transaction: Transaction, archive_ids: Iterable[int | None], change: int) -> None:
    by_count: dict[int, list[int]] = {}
    for archive_id, count in Counter(filter(None, archive_ids)).items():
        by_count.setdefault(count, []).append(archive_id)
    for count, ids in by_count.items():
        transaction.execute(
            f"""UPDATE archives SET uses = uses + ?,
            kept_until = CASE WHEN kept_until = {DELETED} THEN 0 ELSE kept_until END WHERE id IN ?""",
            count * change,
            ids,
        )


def unused(transaction: Transaction) -> list[tuple[int, str, float]]:
    sql = "SELECT id, owner, kept_until FROM archives WHERE uses = 0 AND kept_until < ? ORDER BY kept_until LIMIT ?"
    return transaction.query(sql, transaction.now, _ARCHIVES_PER_PIECE)


def drop_unused(transaction: Transaction) -> None:
    room = ROWS_PER_PIECE
    for archive_id, owner, kept_until in unused(transaction):
        rows = transaction.query("SELECT digest FROM archive_chunks WHERE archive_id = ? LIMIT ?", archive_id, room)
        digests = [digest for (digest,) in rows]
        transaction.execute("DELETE FROM archive_chunks WHERE archive_id = ? AND digest IN ?", archive_id, digests)
        also = ", kept_until = CASE WHEN uses = 1 THEN 0 ELSE kept_until END" if kept_until == DELETED else ""
        transaction.execute(f"UPDATE chunks SET uses = uses - 1{also} WHERE owner = ? AND digest IN ?", owner, digests)
        quota.charge(transaction, owner, -len(digests) * quota.LINK_BYTES)
        if not (room := room - len(digests)):
            # With no digest nobody finds what is left of it, and the same files make a new archive.
            transaction.execute("UPDATE archives SET digest = NULL WHERE id = ?", archive_id)
            return
        transaction.execute("DELETE FROM archives WHERE id = ?", archive_id)


def only_promised(transaction: Transaction, owner: str) -> list[int]:
    """Return some of a user's archives that no job refers to, and that have not been given up."""
    sql = "SELECT id FROM archives WHERE owner = ? AND uses = 0 AND kept_until >= 0 LIMIT ?"
    return [archive_id for (archive_id,) in transaction.query(sql, owner, ROWS_PER_PIECE)]


def give_up(transaction: Transaction, archive_ids: list[int]) -> None:
    transaction.execute("UPDATE archives SET kept_until = ? WHERE id IN ? AND uses + 0 = 0", DELETED, archive_ids)
