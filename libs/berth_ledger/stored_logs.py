"""Which finished runs' logs are yet to be stored, and where the others are.

A blob is noted before its bytes are written, with a time at which to check that a log refers to it. Removing a log
sets that time too. So whatever crashes, each blob is either needed or due to be deleted.
"""

import secrets
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB

_WRITING_SECONDS = 3600.0
_CLOCK_MARGIN = 600.0  # Between the copy that writes a blob and the one that would delete it.
_CAUGHT_UP = 10_000
_CHECKED_AT_ONCE = 200
_EVICTED_AT_ONCE = 10


class Unstored(NamedTuple):
    id: int
    node: str
    uid: str
    has_started: bool
    owner: str


class StoredLog(NamedTuple):
    blob_id: int  # 0 for an empty log.
    start: int  # Within the blob.
    size: int  # The offset of the log's end, which counts what was dropped.
    dropped: int = 0


class Blob(NamedTuple):
    id: int
    size: int


def is_source(transaction: Transaction, cluster: str) -> bool:
    return bool(transaction.value("SELECT 1 FROM log_sources WHERE cluster = ?", cluster))


def set_source(transaction: Transaction, cluster: str, is_on: bool) -> None:
    """Say whether a cluster's logs are to be stored. A new source's latest runs are caught up."""
    if not is_on:
        transaction.execute("DELETE FROM log_sources WHERE cluster = ?", cluster)
        transaction.execute("DELETE FROM unstored_logs WHERE cluster = ?", cluster)
    elif not is_source(transaction, cluster):
        transaction.insert("log_sources", ("cluster",), [(cluster,)])
        transaction.execute(
            """INSERT INTO unstored_logs SELECT id, cluster, node FROM runs WHERE cluster = ? AND ended_at IS NOT NULL
            AND NOT EXISTS (SELECT 1 FROM stored_logs s WHERE s.id = runs.id) ORDER BY id DESC LIMIT ?""",
            cluster,
            _CAUGHT_UP,
        )


def note_ends(transaction: Transaction, run_ids: list[int]) -> None:
    """Their cluster must be a source."""
    sql = "INSERT INTO unstored_logs SELECT id, cluster, node FROM runs WHERE id IN ? ON CONFLICT DO NOTHING"
    transaction.execute(sql, run_ids)


def awaited_from(transaction: Transaction, cluster: str, nodes: list[str]) -> bool:
    """Say whether these nodes have a log that is yet to be stored, or a run whose end is yet to be heard of."""
    where = "WHERE cluster = ? AND node IN ?"
    return is_source(transaction, cluster) and bool(
        transaction.value(f"SELECT 1 FROM unstored_logs {where} LIMIT 1", cluster, nodes)
        or transaction.value(f"SELECT 1 FROM runs {where} AND ended_at IS NULL LIMIT 1", cluster, nodes)
    )


def unstored(transaction: Transaction, cluster: str, nodes: list[str], *, on_others: bool = False) -> list[Unstored]:
    """Return a batch of those on these nodes, or on all the others."""
    rows = transaction.query(
        f"""SELECT u.id, u.node, r.uid, r.started_at IS NOT NULL, j.owner FROM
        (SELECT id, node FROM unstored_logs WHERE cluster = ? AND node {"NOT " * on_others}IN ? LIMIT ?) u
        JOIN runs r ON r.id = u.id JOIN jobs j ON j.id = u.id / {RUNS_PER_JOB}""",
        cluster,
        nodes,
        JOBS_PER_PIECE,
    )
    return [Unstored(*row) for row in rows]


def begin_blob(transaction: Transaction, owner: str, size: int) -> Blob:
    """Ids follow the clock, so that a ledger which is restored from a backup reuses none."""
    blob = Blob(int(transaction.now * 1000) << 20 | secrets.randbits(20), size)
    row = (*blob, owner, transaction.now + _WRITING_SECONDS)
    transaction.insert("log_blobs", ("id", "size", "owner", "check_at"), [row])
    _count(transaction, owner, size)
    return blob


def record(transaction: Transaction, logs: Mapping[int, StoredLog], lost: Collection[int] = ()) -> None:
    """Take runs off the list. One that another copy has stored, or whose job has been removed, is passed over."""
    blob_id = max((log.blob_id for log in logs.values()), default=0)  # They share one.
    sql = "UPDATE log_blobs SET check_at = NULL WHERE id = ? AND check_at > ? RETURNING id"
    if blob_id and not transaction.query(sql, blob_id, transaction.now + _CLOCK_MARGIN):
        return  # It took so long to write that it may be deleted. The runs stay on the list.
    taken = transaction.query("DELETE FROM unstored_logs WHERE id IN ? RETURNING id", [*logs, *lost])
    rows = [(run_id, *logs[run_id]) for (run_id,) in taken if run_id in logs]
    transaction.insert("stored_logs", ("id", *StoredLog._fields), rows)
    if len(rows) < len(logs):
        check_soon(transaction, [blob_id])


def find(transaction: Transaction, run_id: int) -> StoredLog | None:
    rows = transaction.query("SELECT blob_id, start, size, dropped FROM stored_logs WHERE id = ?", run_id)
    return StoredLog(*rows[0]) if rows else None


def remove(transaction: Transaction, runs: str, *parameters: object) -> None:
    """Forget the logs of the runs whose ids meet a condition."""
    transaction.execute(f"DELETE FROM unstored_logs WHERE {runs}", *parameters)
    rows = transaction.query(f"DELETE FROM stored_logs WHERE {runs} RETURNING blob_id", *parameters)
    check_soon(transaction, list({blob_id for (blob_id,) in rows}))


def check_soon(transaction: Transaction, blob_ids: list[int]) -> None:
    if blob_ids:
        transaction.execute("UPDATE log_blobs SET check_at = 0 WHERE id IN ?", blob_ids)


def needs_cleaning(transaction: Transaction, capacity: int) -> bool:
    is_due = transaction.value("SELECT 1 FROM log_blobs WHERE check_at <= ? LIMIT 1", transaction.now)
    return bool(is_due or _beyond(transaction, capacity))


def unneeded_blobs(transaction: Transaction, capacity: int) -> list[Blob]:
    """Return some to which no log refers, or ever will. If none is due, those beyond the capacity lose theirs."""
    rows = transaction.query(
        """SELECT id, size, EXISTS (SELECT 1 FROM stored_logs WHERE blob_id = log_blobs.id)
        FROM log_blobs WHERE check_at <= ? LIMIT ?""",
        transaction.now,
        _CHECKED_AT_ONCE,
    )
    if rows:
        transaction.execute("UPDATE log_blobs SET check_at = NULL WHERE id IN ?", [row[0] for row in rows if row[2]])
        return [Blob(blob_id, size) for blob_id, size, is_needed in rows if not is_needed]
    oldest = _beyond(transaction, capacity)
    transaction.execute("DELETE FROM stored_logs WHERE blob_id IN ?", [blob.id for blob in oldest])
    check_soon(transaction, [blob.id for blob in oldest])
    return oldest


def forget_blobs(transaction: Transaction, blobs: Sequence[Blob]) -> None:
    sql = "DELETE FROM log_blobs WHERE id IN ? RETURNING owner, size"
    freed = Counter[str]()
    for owner, size in transaction.query(sql, [blob.id for blob in blobs]):
        freed[owner] += size
    for owner, size in freed.items():
        _count(transaction, owner, -size)


def _beyond(transaction: Transaction, capacity: int) -> list[Blob]:
    """Return the oldest blobs of the user who has most, for as long as no other has more."""
    excess = int(transaction.value("SELECT sum(log_bytes) FROM store_users") or 0) - capacity
    if excess <= 0:
        return []
    (owner, most), *second = transaction.query("SELECT owner, log_bytes FROM store_users ORDER BY 2 DESC, 1 LIMIT 2")
    if second:
        excess = min(excess, most - second[0][1] + 1)
    oldest = []
    sql = "SELECT id, size FROM log_blobs WHERE owner = ? AND check_at IS NULL ORDER BY id LIMIT ?"
    for blob_id, size in transaction.query(sql, owner, _EVICTED_AT_ONCE):
        if excess > 0:
            oldest.append(Blob(blob_id, size))
        excess -= size
    return oldest


def _count(transaction: Transaction, owner: str, size: int) -> None:
    transaction.execute(
        """INSERT INTO store_users (owner, used, log_bytes) VALUES (?, 0, ?)
        ON CONFLICT (owner) DO UPDATE SET log_bytes = store_users.log_bytes + excluded.log_bytes""",
        owner,
        size,
    )
