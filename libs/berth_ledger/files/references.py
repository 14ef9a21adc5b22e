"""Jobs' references to archives. One that has expired or been deleted stays with no archive, to say so."""

from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum

from berth_core.errors import NotFoundError, RefusedError
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import is_needed
from berth_ledger.files import archives
from berth_ledger.files.chunks import ROWS_PER_PIECE


class Role(IntEnum):
    UPLOAD = 1  # Named by its digest. A group holds it for all its members.
    RESULTS = 2
    CHECKPOINT = 3
    OUTDATED = 4  # A checkpoint that an earlier run replaced late, and that the present run may still be fetching.


def add_uploads(transaction: Transaction, owner: str, uploads: Mapping[int, Collection[str]]) -> None:
    """`uploads` has the digests by job."""
    wanted = {digest for digests in uploads.values() for digest in digests}
    found = archives.finished(transaction, owner, list(wanted))
    if absent := wanted - found.keys():
        raise NotFoundError(
            "NO_SUCH_UPLOAD",
            f"nothing was queued: {owner} has no upload {min(absent)[:12]}. "
            "One that no job names is kept for a day. Upload the files again.",
        )
    rows = [(job_id, int(Role.UPLOAD), each, found[each]) for job_id, digests in uploads.items() for each in digests]
    transaction.insert("job_files", ("job_id", "role", "name", "archive_id"), rows)
    archives.count_uses(transaction, (row[3] for row in rows), 1)


def record(transaction: Transaction, job_id: int, run: int, role: Role, archive_id: int) -> None:
    """Make an archive the job's results or its checkpoint, unless a later run has stored one.

    Results with files beat those with none, whichever run's they are and whichever come first.
    """
    runs = transaction.value("SELECT runs FROM jobs WHERE id = ?", job_id)
    if runs is None:
        return
    sql = "SELECT run, archive_id FROM job_files WHERE job_id = ? AND role = ?"
    for earlier_run, earlier in transaction.query(sql, job_id, int(role)):
        stays = earlier_run > run
        if role is Role.RESULTS and earlier:
            stays = _is_empty(transaction, archive_id) or (stays and not _is_empty(transaction, earlier))
        if stays:
            return
        if role is Role.CHECKPOINT and earlier and earlier != archive_id and run < runs:
            _remove(transaction, "job_id = ? AND role = ? AND name = ?", job_id, int(Role.OUTDATED), str(earlier))
            _add(transaction, job_id, Role.OUTDATED, str(earlier), earlier, earlier_run)
    replaced = [role, Role.OUTDATED] if role is Role.CHECKPOINT and run == runs else [role]
    _remove(transaction, "job_id = ? AND role IN ?", job_id, list(map(int, replaced)))
    _add(transaction, job_id, role, "", archive_id, run)


def _is_empty(transaction: Transaction, archive_id: int) -> bool:
    return not transaction.value("SELECT file_count FROM archives WHERE id = ?", archive_id)


def _add(transaction: Transaction, job_id: int, role: Role, name: str, archive_id: int, run: int) -> None:
    sql = "INSERT INTO job_files (job_id, role, name, archive_id, run, kept_from) VALUES (?, ?, ?, ?, ?, ?)"
    transaction.execute(sql, job_id, int(role), name, archive_id, run, transaction.now)
    archives.count_uses(transaction, [archive_id], 1)


def remove_of(transaction: Transaction, job_ids: list[int]) -> None:
    _remove(transaction, "job_id IN ?", job_ids)
    transaction.execute("DELETE FROM job_inputs WHERE job_id IN ?", job_ids)


def remove_between(transaction: Transaction, first: int, last: int) -> None:
    _remove(transaction, "job_id BETWEEN ? AND ?", first, last)


def _remove(transaction: Transaction, condition: str, *parameters: object) -> None:
    rows = transaction.query(f"DELETE FROM job_files WHERE {condition} RETURNING archive_id", *parameters)
    archives.count_uses(transaction, (archive_id for (archive_id,) in rows), -1)


def old(transaction: Transaction, seconds: float) -> list[tuple[int, float | None]]:
    """Return some jobs that stored files long enough ago, each with the time at which it, or its group, finished.

    One that an unfinished job depends on counts as unfinished.
    """
    return transaction.query(
        f"""SELECT job_id, (SELECT t.finished_at FROM jobs j JOIN jobs t ON t.id = coalesce(j.group_id, j.id)
        WHERE j.id = job_files.job_id AND NOT {is_needed("t")}) FROM job_files
        WHERE kept_from IS NOT NULL AND kept_from < ? ORDER BY kept_from LIMIT ?""",
        transaction.now - seconds,
        ROWS_PER_PIECE,
    )


def expire(transaction: Transaction, seconds: float) -> None:
    """The time counts from the end of a job or its group, so neither loses files while it waits or runs."""
    before, expired = transaction.now - seconds, []
    for job_id, finished_at in dict(old(transaction, seconds)).items():
        if finished_at is not None and finished_at < before:
            expired.append(job_id)
        else:
            sql = "UPDATE job_files SET kept_from = ? WHERE job_id = ? AND kept_from < ?"
            transaction.execute(sql, finished_at or transaction.now, job_id, before)
    _release(transaction, "job_id IN ? AND kept_from + 0 < ?", expired, before)


def delete(transaction: Transaction, job_ids: list[int]) -> None:
    archives.give_up(transaction, _release(transaction, "job_id IN ?", job_ids))


def with_deleted_uploads(transaction: Transaction, job_ids: list[int]) -> set[int]:
    sql = "SELECT job_id FROM job_files WHERE job_id IN ? AND role = ? AND archive_id IS NULL"
    return {job_id for (job_id,) in transaction.query(sql, job_ids, int(Role.UPLOAD))}


def require_uploads(transaction: Transaction, job_id: int) -> None:
    if with_deleted_uploads(transaction, [job_id]):
        message = f"nothing was retried, since the upload of job {job_id} has been deleted. Submit it anew."
        raise RefusedError("UPLOAD_DELETED", message)


def _release(transaction: Transaction, condition: str, *parameters: object) -> list[int]:
    sql = f"SELECT archive_id FROM job_files WHERE {condition} AND archive_id + 0 IS NOT NULL"
    ids = [archive_id for (archive_id,) in transaction.query(sql, *parameters)]
    transaction.execute(f"UPDATE job_files SET archive_id = NULL, kept_from = NULL WHERE {condition}", *parameters)
    archives.count_uses(transaction, ids, -1)
    return ids


def reaches(
    transaction: Transaction,
    job_id: int,
    roles: Sequence[Role],
    digest: str,
    name: str | None = None,
    before_run: int | None = None,
) -> bool:
    """Say whether a chunk is part of one of a job's archives."""
    rows = transaction.query(
        """SELECT name, run FROM job_files f WHERE job_id = ? AND role IN ?
        AND EXISTS (SELECT 1 FROM archive_chunks c WHERE c.archive_id = f.archive_id AND c.digest = ?)""",
        job_id,
        list(map(int, roles)),
        digest,
    )
    return any(name in (None, its_name) and (before_run is None or run < before_run) for its_name, run in rows)
