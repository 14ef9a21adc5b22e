"""Frees what no job needs any more. Every Submit does this, in pieces, and any step may be cut short or repeated."""

import asyncio

from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.files import archives, chunks, references
from berth_runtime.blobs.interface import Blobs

_LONGEST_PAUSE = 5.0


async def keep_collecting(ledger: Ledger, blobs: Blobs, result_seconds: float) -> None:
    while True:
        await asyncio.sleep(min(max(result_seconds / 4, 0.1), _LONGEST_PAUSE))
        while await collect_piece(ledger, blobs, result_seconds):
            pass


async def collect_piece(ledger: Ledger, blobs: Blobs, result_seconds: float) -> bool:
    """Take each step once, so that none starves the later ones. Say whether there was anything to do."""
    old, unused_archives, unused_chunks, loose = await ledger.read(_find_work, result_seconds)
    if old:
        await ledger.write_piece(references.expire, result_seconds)
    if unused_archives:
        await ledger.write_piece(archives.drop_unused)
    if unused_chunks:
        await ledger.write_piece(chunks.remove_unused)
    if loose:
        condemned = await ledger.write_piece(chunks.condemn_blobs)
        await blobs.delete(condemned)
        await ledger.write(chunks.forget_blobs, condemned)
    return old or unused_archives or unused_chunks or loose


def _find_work(transaction: Transaction, result_seconds: float) -> list[bool]:
    return [
        bool(references.old(transaction, result_seconds)),
        bool(archives.unused(transaction)),
        bool(chunks.unused(transaction)),
        bool(chunks.due_blobs(transaction)),
    ]
