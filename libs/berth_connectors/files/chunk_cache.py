"""Keeps the chunks that a node has fetched, so that all the runs of a sweep need them only once."""

import asyncio
import contextlib
import os
import shutil
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path

from berth_runtime.archives.index import digest_of, verified

_MAX_BYTES = 20 * 2**30


class ChunkCache:
    """A chunk is checked whenever it is read, so the folder needs no flush and may be emptied at any time."""

    def __init__(self, folder: Path, max_bytes: int = _MAX_BYTES) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._sizes: dict[str, int] | None = None  # The least recently used first.
        self._total = 0
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def read(self, digest: str, fetch: Callable[[], Awaitable[bytes]]) -> bytes:
        if self._sizes is None:
            found = await asyncio.to_thread(self._list)
            if self._sizes is None:
                self._sizes, self._total = found, sum(found.values())
        async with self._locks.setdefault(digest, asyncio.Lock()):
            data = await asyncio.to_thread(self._load, digest)
            if data is None:
                data = await asyncio.to_thread(self._keep, digest, await fetch())
            self._total += len(data) - self._sizes.pop(digest, 0)
            self._sizes[digest] = len(data)
        while self._total > self._max_bytes:
            self._total -= self._sizes.pop(oldest := next(iter(self._sizes)))
            await asyncio.to_thread((self._folder / oldest).unlink, missing_ok=True)
        return data

    def _list(self) -> dict[str, int]:
        with contextlib.suppress(OSError):  # A small disk must keep room for results.
            self._max_bytes = min(self._max_bytes, shutil.disk_usage(self._folder.parent).total // 4)
        with contextlib.suppress(OSError), os.scandir(self._folder) as found:
            return {each.name: each.stat().st_size for each in sorted(found, key=lambda each: each.stat().st_mtime)}
        return {}

    def _load(self, digest: str) -> bytes | None:
        with contextlib.suppress(OSError):
            if digest_of(data := (self._folder / digest).read_bytes()) == digest:
                return data
        return None

    def _keep(self, digest: str, data: bytes) -> bytes:
        verified(digest, data)
        with contextlib.suppress(OSError):  # The run may still fit on a disk that the cache does not.
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / digest).write_bytes(data)
        return data
