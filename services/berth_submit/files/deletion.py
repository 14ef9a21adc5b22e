"""Frees room at a user's request, before retention would."""

import uuid
from collections.abc import Callable, Sequence

from berth_ledger import audit
from berth_ledger.audit import Author
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.files import archives, chunks
from berth_ledger.jobs import audit_entries, job_files


async def delete_files(ledger: Ledger, job_ids: Sequence[int], unused_of: str | None, by: Author | None = None) -> None:
    """The room counts as free on return. The blobs go with the next collection."""
    call = uuid.uuid4().hex

    def drop(transaction: Transaction, work: Callable[..., object], *arguments: object) -> None:
        work(transaction, *arguments)
        if by and unused_of and audit_entries.is_due(by, unused_of):
            audit.note(transaction, by, "files.delete", unused_of, {"unused": "kept"}, {"unused": "deleted"}, once=call)

    await ledger.read(job_files.require_ended, list(job_ids))
    for job_id in job_ids:
        start: int | None = 0
        while start is not None:
            start = await ledger.write_piece(_delete, by, job_id, start)
    while unused_of and (ids := await ledger.read(archives.only_promised, unused_of)):
        await ledger.write_piece(drop, archives.give_up, ids)
    while await ledger.read(archives.unused):
        await ledger.write_piece(archives.drop_unused)
    after = ""
    while unused_of and (digests := await ledger.read(chunks.only_promised, unused_of, after)):
        await ledger.write_piece(drop, chunks.remove, unused_of, digests)
        after = digests[-1]
    while await ledger.read(chunks.unused):
        await ledger.write_piece(chunks.remove_unused)


def _delete(transaction: Transaction, by: Author | None, job_id: int, start: int) -> int | None:
    if by and not start:
        audit_entries.before_deleting_files(transaction, by, job_id)
    return job_files.delete(transaction, job_id, start)
