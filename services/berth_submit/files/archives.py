"""Checks an archive that has been sent, and enters it in the ledger."""

import asyncio
import stat
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple, TypeVar

from berth_api.v1.files_pb2 import ArchiveLimits
from berth_core.errors import InputError
from berth_ledger.db.database import CallerLeftError, Ledger, Transaction
from berth_ledger.files import archives
from berth_ledger.files.chunks import ROWS_PER_PIECE
from berth_runtime.archives.index import Chunk, check_limits, read_index
from berth_runtime.config.store import StoreSettings
from berth_runtime.turns import Turns, paced
from berth_submit.files.chunks import Chunks, checked_digest

T = TypeVar("T")

_USERS_AT_ONCE = 2
# An index may name the same parts and chunks over and over, so the work is bounded by what it lists.
_MAX_PART_BYTES = 2**20
_LEAST_PART_BYTES = 2**16
_INDEX_BYTES_PER_ENTRY = 512
_SPARE_INDEX_BYTES = 2**23
_BYTES_PER_CHUNK = 2**18
_SPARE_CHUNKS = 4096


class _Checked(NamedTuple):
    archive_id: int | None  # If some of its chunks have been linked.
    unlinked: dict[str, int]
    size: int
    file_count: int


class Archives:
    def __init__(self, settings: StoreSettings, ledger: Ledger, chunks: Chunks) -> None:
        self.limits = ArchiveLimits(max_bytes=settings.max_archive_size, max_entries=settings.max_archive_entries)
        self._quota = settings.quota_per_user
        self._ledger = ledger
        self._chunks = chunks
        self._turns = Turns("archives", _USERS_AT_ONCE)

    async def accept(self, owner: str, digest: str, keep: Callable[[Transaction, int], None]) -> None:
        """`keep` is given the archive's id, in the transaction that finishes it."""
        checked_digest(digest)
        loop, left = asyncio.get_running_loop(), threading.Event()

        def wait(call: Coroutine[Any, Any, T]) -> T:
            if left.is_set():
                call.close()
                raise CallerLeftError
            return asyncio.run_coroutine_threadsafe(call, loop).result()

        checked = await self._turns.in_thread(lambda: self._check(owner, digest, wait), left.set)

        def finish(transaction: Transaction) -> None:
            archive_id = archives.link(transaction, owner, digest, checked.archive_id, checked.unlinked, self._quota)
            archives.finish(transaction, archive_id, checked.size, checked.file_count)
            keep(transaction, archive_id)

        await self._ledger.write(finish)

    def _check(self, owner: str, digest: str, wait: Callable[[Coroutine[Any, Any, Any]], Any]) -> _Checked:
        """Hold one part of the index, and one piece of chunks, at a time."""
        most_chunks = _SPARE_CHUNKS + self.limits.max_bytes // _BYTES_PER_CHUNK
        index_room = _SPARE_INDEX_BYTES + self.limits.max_entries * _INDEX_BYTES_PER_ENTRY + most_chunks * 80
        entries = size = file_count = listed = 0
        unlinked: dict[str, int] = {}

        def read(each: str) -> bytes:
            nonlocal index_room
            data: bytes = wait(self._chunks.read(owner, each))
            index_room -= max(len(data), _LEAST_PART_BYTES)
            if len(data) > _MAX_PART_BYTES or index_room < 0:
                raise InputError("the archive's index is too long; send fewer files, or shorter paths")
            if each == digest:
                unlinked[digest] = len(data)
            return data

        def used_chunks() -> Iterator[Chunk]:
            nonlocal entries, size, file_count, listed
            for part in read_index(digest, read):
                entries += len(part.entries)
                size += sum(entry.size for entry in part.entries)
                file_count += sum(not stat.S_ISDIR(entry.mode) for entry in part.entries)
                check_limits(entries, size, self.limits)
                if (listed := listed + len(part.content)) > most_chunks:
                    raise InputError(f"the archive has over {most_chunks:,} chunks; make them larger")
                yield part.chunk
                yield from part.content

        archive_id = None
        for chunk in paced(used_chunks()):
            if unlinked.setdefault(chunk.digest, chunk.size) != chunk.size:
                raise InputError("the archive is malformed: its index gives a chunk two sizes")
            if len(unlinked) >= ROWS_PER_PIECE:
                piece, unlinked = unlinked, {}
                archive_id = wait(
                    self._ledger.write_piece(archives.link, owner, digest, archive_id, piece, self._quota)
                )
        return _Checked(archive_id, unlinked, size, file_count)
