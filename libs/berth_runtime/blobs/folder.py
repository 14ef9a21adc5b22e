"""Blobs as the files of a folder. Several processes may share it."""

import asyncio
import contextlib
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from berth_core.errors import UnavailableError
from berth_runtime.blobs.interface import StoreFullError, checked, missing
from berth_runtime.disk import is_disk_full, sync_path

T = TypeVar("T")

_DRAFTS = ".drafts"
_ABANDONED_SECONDS = 3600
_THREADS = 4
_BULK_BYTES = 2**20
_BACKUP_POLL_SECONDS = 0.5


class FolderBlobs:
    def __init__(self, folder: Path, keep_free: int) -> None:
        self.place = str(folder)
        self.folder = folder
        self._keep_free = keep_free
        # Apart, so that a read never waits behind flushes.
        self._readers = ThreadPoolExecutor(_THREADS, "store-read")
        self._writers = ThreadPoolExecutor(_THREADS, "store-write")
        self._durable: set[Path] = set()  # Folders whose own entries have been flushed.
        self._next_sweep = 0.0

    async def put(self, key: str, data: bytes) -> None:
        await self._run(self._writers, lambda: self._put(self.folder / checked(key), data))

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        def read() -> bytes:
            try:
                with open(self.folder / checked(key), "rb") as stream:
                    left = max(os.fstat(stream.fileno()).st_size - offset, 0)
                    stream.seek(offset)
                    return stream.read(left if length is None else min(length, left))
            except FileNotFoundError:
                raise missing(key) from None

        return await self._run(self._readers, read)

    async def delete(self, keys: Iterable[str]) -> None:
        paths = [self.folder / checked(key) for key in keys]

        while not await self._run(self._writers, lambda: self._delete(paths)):
            await asyncio.sleep(_BACKUP_POLL_SECONDS)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        except OSError as error:
            if is_disk_full(error):
                raise StoreFullError("its disk has no room") from None
            raise UnavailableError(f"the store's folder {self.place} cannot be used: {error.strerror}") from None

    def _put(self, path: Path, data: bytes) -> None:
        self._make(self.folder / _DRAFTS)
        self._sweep()
        if shutil.disk_usage(self.folder).free - len(data) < self._keep_free:
            raise StoreFullError("its disk is down to the room that store.keepFree leaves for other uses")
        self._make(path.parent)
        draft = self.folder / _DRAFTS / secrets.token_hex(16)
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
                if len(data) >= _BULK_BYTES and hasattr(os, "posix_fadvise"):
                    # A long transfer then reuses a few pages, and does not push the ledger out of the cache.
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            draft.replace(path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        sync_path(path.parent)

    def _delete(self, paths: list[Path]) -> bool:
        """Return False, having done nothing, while a backup holds the folder's lock."""
        try:
            descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            return True
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:
                pass  # Some network file systems have no such locks.
            for path in paths:
                path.unlink(missing_ok=True)
            return True
        finally:
            os.close(descriptor)

    def _make(self, folder: Path) -> None:
        if folder in self._durable and folder.is_dir():
            return
        if folder != self.folder:
            self._make(folder.parent)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(PermissionError):  # The folder above a mounted store need not be readable.
            sync_path(folder.parent)
        self._durable.add(folder)

    def _sweep(self) -> None:
        """Remove the drafts of processes that were killed."""
        if (now := time.time()) < self._next_sweep:
            return
        self._next_sweep = now + _ABANDONED_SECONDS
        for draft in (self.folder / _DRAFTS).iterdir():
            with contextlib.suppress(FileNotFoundError):
                if draft.stat().st_mtime < now - _ABANDONED_SECONDS:
                    draft.unlink()
