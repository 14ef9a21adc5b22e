"""Moves one run's files between the store and folders of this machine."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from berth_api.v1.files_pb2 import FindChunksRequest, WriteChunkRequest
from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, DescribeRunFiles, RunArchives
from berth_connectors.files.chunk_cache import ChunkCache
from berth_connectors.files.rights import Ids, limit_this_thread
from berth_connectors.files.route import StoreRoute
from berth_core.errors import InputError, UnavailableError
from berth_core.jobspec.files import FileSettings
from berth_core.syntax.globs import Globs
from berth_runtime.archives.index import shown
from berth_runtime.archives.packing import pack, scan
from berth_runtime.archives.unpacking import list_archive, unpack

T = TypeVar("T")

CHECKPOINT_VARIABLE = "BERTH_CHECKPOINT_DIR"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_QUIET_PAUSE = 0.2  # A call that works before its pause has grown to this is no trouble.


class Folder(NamedTuple):
    path: Path
    seen_at: str = ""  # Its path within the run's container.


class Transfer(NamedTuple):
    """Its methods are safe to repeat and to cancel, and go on from what an earlier try has done.

    They raise UnavailableError once the store has been out of reach for `patience` seconds, and InputError for what
    waiting will not mend, such as a limit, a quota or a file that cannot be read.
    """

    route: StoreRoute
    cache: ChunkCache
    job_id: int
    uid: str
    patience: float
    ids: Ids | None = None  # Whose rights the folders are used with, if not this process's.
    on_trouble: Callable[[str], None] | None = None  # Told why a call is being repeated, and "" once it has worked.
    turns: asyncio.Semaphore | None = None  # Shared by transfers, to bound how many pack or unpack at once.

    async def describe(self) -> CallStoreResponse:
        return await self._call(CallStoreRequest(describe=DescribeRunFiles()))

    async def read(self, digest: str) -> bytes:
        async def fetch() -> bytes:
            return (await self._call(CallStoreRequest(read_digest=digest))).data

        return await self.cache.read(digest, fetch)

    async def fetch(self, work: Path, checkpoint: Path) -> CallStoreResponse:
        """Unpack the job's upload and its latest checkpoint into folders that exist, and return their description."""
        described = await self.describe()

        def unpack_all(wait: "_Wait") -> None:
            def read(digest: str) -> bytes:
                return wait(self.read(digest))

            for digest, folder in ((described.upload, work), (described.checkpoint, checkpoint)):
                if digest:
                    unpack(list_archive(digest, read), folder, read)

        if described.upload or described.checkpoint:
            await self._on_thread(unpack_all)
        return described

    async def store_checkpoint(self, checkpoint: Folder) -> str:
        """Return a note on what was passed over, if anything was."""
        if not os.path.lexists(checkpoint.path):
            return "it removed its checkpoint folder, so no checkpoint was stored"
        digest, note = await self._send(checkpoint, None)
        await self._call(CallStoreRequest(record=RunArchives(checkpoint=digest)))
        return note

    async def store_results(self, work: Folder, files: FileSettings) -> str:
        """Return a note on what was passed over, or on patterns that matched nothing."""
        digest, note = await self._send(work, Globs(files.keep))
        await self._call(CallStoreRequest(record=RunArchives(results=digest)))
        return note

    async def _send(self, folder: Folder, globs: Globs | None) -> tuple[str, str]:
        limits = (await self.describe()).limits

        def pack_all(wait: "_Wait") -> tuple[str, str]:
            found = scan(folder.path, limits, globs, folder.seen_at)
            digest = pack(folder.path, found.entries, lambda digest, data: wait(self._write(digest, data)))
            if found.passed_over:
                (path, what), more = found.passed_over[0], len(found.passed_over) - 1
                return digest, f"{shown(path)} was not stored, as it is {what}" + (
                    f", nor {more:,} more" if more else ""
                )
            return digest, "it left no file to keep" if globs and not found.entries else ""

        return await self._on_thread(pack_all)

    async def _write(self, digest: str, data: bytes) -> None:
        if (await self._call(CallStoreRequest(find=FindChunksRequest(digests=[digest])))).missing_digests:
            await self._call(CallStoreRequest(write=WriteChunkRequest(digest=digest, data=data)))

    async def _call(self, request: CallStoreRequest) -> CallStoreResponse:
        request.job_id, request.uid = self.job_id, self.uid
        deadline, pause = time.monotonic() + self.patience, _FIRST_PAUSE
        while True:
            try:
                answer = await self.route(request)
                if answer.problem:
                    raise (InputError if answer.refused else UnavailableError)(answer.problem)
                if self.on_trouble and pause > _QUIET_PAUSE:
                    self.on_trouble("")
                return answer
            except UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise
                if self.on_trouble and pause >= _QUIET_PAUSE:
                    self.on_trouble(str(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _on_thread(self, work: Callable[["_Wait"], T]) -> T:
        """A thread of its own, since it waits for calls that need the shared ones, and may take other rights."""
        wait = _Wait()

        def run() -> T:
            try:
                if self.ids:
                    limit_this_thread(*self.ids)
                return work(wait)
            except OSError as error:
                raise InputError(f"the job's folder cannot be used: {error.strerror}") from None

        async with self.turns or contextlib.nullcontext():
            thread = ThreadPoolExecutor(1, "transfer")
            done = asyncio.wrap_future(thread.submit(run))
            thread.shutdown(wait=False)
            try:
                return await asyncio.shield(done)
            finally:
                wait.cancel()
                await asyncio.gather(done, return_exceptions=True)  # So that the caller may remove the folders.


class _Wait:
    """Lets threads wait for coroutines on the event loop, until it is cancelled."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._cancelled = False

    def __call__(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(self._run(call), self._loop).result()

    async def _run(self, call: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(call)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._cancelled:
            task.cancel()
        return await task

    def cancel(self) -> None:
        self._cancelled = True
        for task in self._tasks:
            task.cancel()
