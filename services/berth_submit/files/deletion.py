"""Frees room at a user's request, before retention would."""

from collections.abc import Sequence

from berth_ledger.db.database import Ledger
from berth_ledger.files import archives, chunks
from berth_ledger.jobs import job_files


async def delete_files(ledger: Ledger, job_ids: Sequence[int], unused_of: str | None) -> None:
    """The room counts as free on return. The blobs go with the next collection."""
    await ledger.read(job_files.require_ended, list(job_ids))
    for job_id in job_ids:
        start: int | None = 0
        while start is not None:
            start = await ledger.write_piece(job_files.delete, job_id, start)
    while unused_of and (ids := await ledger.read(archives.only_promised, unused_of)):
        await ledger.write_piece(archives.give_up, ids)
    while await ledger.read(archives.unused):
        await ledger.write_piece(archives.drop_unused)
    after = ""
    while unused_of and (digests := await ledger.read(chunks.only_promised, unused_of, after)):
        await ledger.write_piece(chunks.remove, unused_of, digests)
        after = digests[-1]
    while await ledger.read(chunks.unused):
        await ledger.write_piece(chunks.remove_unused)
