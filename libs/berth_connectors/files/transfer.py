"""Moves one run's files between the store and folders of this machine."""

import asyncio
import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from berth_api.v1.files_pb2 import Archive, ArchiveLimits, FindChunksRequest, WriteChunkRequest
from berth_api.v1.store_relay_pb2 import (
    CallStoreRequest,
    CallStoreResponse,
    DescribeRunFiles,
    ListInputParts,
    RunArchives,
)
from berth_connectors.files.chunk_cache import ChunkCache
from berth_connectors.files.inputs import InputListing, KeptPaths, without_inputs
from berth_connectors.files.rights import Ids, limit_this_thread
from berth_connectors.files.route import StoreRoute
from berth_core.errors import InputError, UnavailableError
from berth_core.jobspec.files import FileSettings
from berth_core.syntax.globs import Globs
from berth_runtime.archives.index import shown
from berth_runtime.archives.packing import pack, scan
from berth_runtime.archives.unpacking import Listing, list_archive, unpack

T = TypeVar("T")

CHECKPOINT_VARIABLE = "BERTH_CHECKPOINT_DIR"
_PARTS_AT_ONCE = 8
_ENTRIES_AT_ONCE = 10_000  # An input's parts are joined until they have so many.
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
    holders: Mapping[str, int] = {}  # By digest, for the chunks of an input: a job whose results have it.

    async def describe(self) -> CallStoreResponse:
        return await self._call(CallStoreRequest(describe=DescribeRunFiles()))

    async def limits(self) -> ArchiveLimits:
        return (await self._call(CallStoreRequest(describe=DescribeRunFiles(limits_only=True)))).limits

    async def read(self, digest: str, holder_id: int = 0) -> bytes:
        async def fetch() -> bytes:
            request = CallStoreRequest(read_digest=digest, holder_id=holder_id or self.holders.get(digest, 0))
            return (await self._call(request)).data

        return await self.cache.read(digest, fetch)

    async def fetch(self, work: Path, checkpoint: Path) -> CallStoreResponse:
        """Unpack all that the run starts with into folders that exist, and return its description."""
        described = await self.describe()

        def unpack_all(wait: "_Wait") -> None:
            loads = self.loads(described)

            async def next_load() -> Load | None:
                return await anext(loads, None)

            def read(transfer: Transfer, digest: str) -> bytes:
                return wait(transfer.read(digest))

            while load := wait(next_load()):
                unpack(load.listing, checkpoint if load.is_checkpoint else work, functools.partial(read, load.transfer))

        if has_loads(described):
            await self._on_thread(unpack_all)
        return described

    async def loads(self, described: CallStoreResponse) -> AsyncIterator["Load"]:
        """Yield the job's upload, its inputs and its latest checkpoint."""
        if described.upload:
            upload = await self._list(described.upload)
            yield Load(await asyncio.to_thread(without_inputs, upload, list(described.inputs)), self)
        for name in described.inputs:
            async for joined in self._input(name):
                yield Load(joined.listing, self._replace(holders=joined.holders))
        if described.checkpoint:
            yield Load(await self._list(described.checkpoint), self, is_checkpoint=True)

    async def _input(self, name: str) -> AsyncIterator[InputListing]:
        joined, start = InputListing(name), 0
        while True:
            page = await self._call(CallStoreRequest(list_input=ListInputParts(name=name, start=start)))
            for first in range(0, len(page.parts), _PARTS_AT_ONCE):
                if len(joined.listing.entries) >= _ENTRIES_AT_ONCE:
                    yield joined
                    joined = InputListing(name)
                parts = page.parts[first : first + _PARTS_AT_ONCE]
                listings = await asyncio.gather(
                    *(self._list(part.digest, part.job_id) for part in parts), return_exceptions=True
                )
                for part, listing in zip(parts, listings, strict=True):
                    if isinstance(listing, BaseException):
                        raise listing
                    await asyncio.to_thread(joined.add, part.folder, part.job_id, listing)
            if not (start := page.next_start):
                break
        yield joined

    async def _list(self, digest: str, holder_id: int = 0) -> Listing:
        index = {digest: await self.read(digest, holder_id)}
        with contextlib.suppress(DecodeError):  # list_archive has the words for that.
            for part in Archive.FromString(index[digest]).index_digests:
                index[part] = await self.read(part, holder_id)
        return await asyncio.to_thread(list_archive, digest, index.__getitem__)

    async def store_checkpoint(self, checkpoint: Folder) -> str:
        """Return a note on what was passed over, if anything was."""
        if not os.path.lexists(checkpoint.path):
            return "it removed its checkpoint folder, so no checkpoint was stored"
        digest, note = await self._send(checkpoint, None)
        await self._call(CallStoreRequest(record=RunArchives(checkpoint=digest)))
        return note

    async def store_results(self, work: Folder, files: FileSettings) -> str:
        """Return a note on what was passed over, or on patterns that matched nothing."""
        digest, note = await self._send(work, KeptPaths(files))
        await self._call(CallStoreRequest(record=RunArchives(results=digest)))
        return note

    async def _send(self, folder: Folder, globs: Globs | None) -> tuple[str, str]:
        limits = await self.limits()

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
                raise InputError(f"the job's folder cannot be used: {error.strerror}") from error

        async with self.turns or contextlib.nullcontext():
            thread = ThreadPoolExecutor(1, "transfer")
            done = asyncio.wrap_future(thread.submit(run))
            thread.shutdown(wait=False)
            try:
                return await asyncio.shield(done)
            finally:
                wait.cancel()
                await asyncio.gather(done, return_exceptions=True)  # So that the caller may remove the folders.


class Load(NamedTuple):
    """Files to unpack into the run's folder, or into that of its checkpoint."""

    listing: Listing
    transfer: Transfer  # What reads their chunks.
    is_checkpoint: bool = False


def has_loads(described: CallStoreResponse) -> bool:
    return bool(described.upload or described.inputs or described.checkpoint)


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
