"""Copies one cluster's finished logs to the store: many small ones to a call and a blob, and large ones in parts."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import grpc

from berth_api.v1 import run_logs_pb2 as pb
from berth_api.v1.cluster_agent_pb2 import CollectLogsRequest, ReadRunLogRequest
from berth_ledger import stored_logs
from berth_ledger.db.database import JOBS_PER_PIECE, Ledger
from berth_ledger.stored_logs import StoredLog, Unstored
from berth_runtime.blobs.interface import Blobs
from berth_runtime.tasks import Pace
from berth_submit.log_sources import HEAD_BYTES, PART_BYTES, Piece, Source, bytes_to_drop, from_agent, key_of

if TYPE_CHECKING:
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceAsyncStub

_BATCH_SECONDS = 1.0
_LARGEST_SMALL = 2**20
_BRIEF_WAIT, _LONG_WAIT = 2.0, 30.0
_LONGEST_PAUSE = 8.0
_AWAY_ASKED_PER_SECOND = 5  # Hosts that have left for good may be thousands, as after an upgrade.
_NODES_AT_ONCE = 4
_USERS_AT_ONCE = 8


class _Large(NamedTuple):
    run: Unstored
    size: int | None


class _Left(NamedTuple):
    """What a batch could not settle."""

    large: list[_Large]
    away: list[Unstored]


class _LogMovedError(Exception):
    """The node has less than it said. The next question about the run tells why."""


class Collector:
    """A node that is silent, slow or has large logs is set aside with a task of its own, and holds up no other.

    All that it has yet to do is in the ledger, so it may stop at any moment.
    """

    def __init__(
        self, cluster: str, agent: Callable[[], "ClusterAgentServiceAsyncStub"], ledger: Ledger, blobs: Blobs
    ) -> None:
        self.on_success: Callable[[], object] = lambda: None  # A blob is written, or nothing is left to store.
        self._cluster = cluster
        self._agent = agent
        self._ledger = ledger
        self._blobs = blobs
        self._aside: set[str] = set()
        self._asking = asyncio.Semaphore(_NODES_AT_ONCE)
        self._copying = asyncio.Semaphore(_NODES_AT_ONCE)
        self._writing = asyncio.Semaphore(_USERS_AT_ONCE)

    async def run(self) -> None:
        """Go on until the agent, the ledger or the store fails, and raise that in a group."""
        self._aside.clear()
        async with asyncio.TaskGroup() as tasks:
            while True:
                runs = await self._ledger.read(stored_logs.unstored, self._cluster, list(self._aside), on_others=True)
                if not runs and not self._aside:
                    self.on_success()
                large, away = await self._store_small(runs, _BRIEF_WAIT)
                for node in {run.node for run in away} | {run.node for run, _ in large}:
                    self._aside.add(node)
                    tasks.create_task(self._catch_up(node))
                if len(runs) < JOBS_PER_PIECE:
                    await asyncio.sleep(_BATCH_SECONDS)

    async def _catch_up(self, node: str) -> None:
        pause, pace = _BATCH_SECONDS, Pace(_BATCH_SECONDS, 1)
        while runs := await self._ledger.read(stored_logs.unstored, self._cluster, [node]):
            async with self._asking:
                large, away = await self._store_small(runs, _LONG_WAIT)
            settled = len(runs) - len(large) - len(away) + await self._store_some_large(large)
            if not settled:
                await asyncio.sleep(pause)
            longest = max(_LONGEST_PAUSE, len(self._aside) / _AWAY_ASKED_PER_SECOND)
            pause = _BATCH_SECONDS if settled else min(2 * pause, longest)
            await pace.wait()
        self._aside.discard(node)

    async def _store_small(self, runs: Sequence[Unstored], seconds: float) -> _Left:
        """The first call has room for a little of each. Those that need more then go with others of their size."""
        left = _Left([], [])
        if runs:
            sized = await self._store_batch(runs, min(PART_BYTES // len(runs), _LARGEST_SMALL), seconds, left)
            for batch, most_bytes in _by_size(sized):
                grown = await self._store_batch(batch, most_bytes, seconds, left)
                left.away.extend(run for run, _ in grown)
        return left

    async def _store_batch(
        self, runs: Sequence[Unstored], most_bytes: int, seconds: float, left: _Left
    ) -> list[tuple[Unstored, int]]:
        """Return the small ones that did not fit, with their sizes."""
        query = pb.LogQuery(uids=[run.uid for run in runs], most_bytes=most_bytes)
        request = CollectLogsRequest(query=query, wait_seconds=seconds)
        answers = (await self._agent().CollectLogs(request, timeout=seconds + _LONG_WAIT)).logs
        whole: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        lost, sized = [], []
        for run, answer in zip(runs, answers, strict=True):
            if answer.state in (pb.LOG_STATE_MISSING, pb.LOG_STATE_EMPTY_OR_MISSING):
                if run.has_started:
                    lost.append(run.id)
                else:
                    whole[run.owner][run.id] = b""
            elif answer.state != pb.LOG_STATE_COMPLETE:
                left.away.append(run)
            elif not answer.HasField("size") or answer.size > _LARGEST_SMALL:
                left.large.append(_Large(run, answer.size or None))
            elif len(data := answer.data) == answer.size:
                whole[run.owner][run.id] = data
            else:
                sized.append((run, answer.size))
        async with asyncio.TaskGroup() as tasks:
            for owner, logs in whole.items():
                tasks.create_task(self._store_together(owner, logs))
        if lost:
            await self._ledger.write(stored_logs.record, {}, lost)
        return sized

    async def _store_together(self, owner: str, whole: dict[int, bytes]) -> None:
        """A blob has one user's logs, so that it can go without any other's."""
        async with self._writing:
            blob_id = await self._write(owner, sum(map(len, whole.values())), _each(*whole.values()))
        logs, start = {}, 0
        for run_id, data in whole.items():
            logs[run_id] = StoredLog(blob_id if data else 0, start, len(data))
            start += len(data)
        await self._ledger.write(stored_logs.record, logs)

    async def _store_some_large(self, large: Sequence[_Large]) -> int:
        """Return how many. It stops soon, for the node's small logs, and no log that fails is always first."""
        count = 0
        if large:
            async with self._copying:
                until = time.monotonic() + _BRIEF_WAIT
                with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError, _LogMovedError):
                    for run, size in random.sample(large, len(large)):
                        await self._store_large(run, size)
                        count += 1
                        if time.monotonic() > until:
                            break
        return count

    async def _store_large(self, run: Unstored, size: int | None) -> None:
        source = from_agent(self._agent(), ReadRunLogRequest(uid=run.uid))
        if size is None:
            size = max([piece.end async for piece in _promptly(source, 0)], default=0)
        if not size:
            raise _LogMovedError
        dropped = bytes_to_drop(size)
        spans = [range(HEAD_BYTES), range(HEAD_BYTES + dropped, size)] if dropped else [range(size)]
        blob_id = await self._write(run.owner, size - dropped, _read_spans(source, spans))
        await self._ledger.write(stored_logs.record, {run.id: StoredLog(blob_id, 0, size, dropped)})

    async def _write(self, owner: str, size: int, content: AsyncGenerator[bytes, None]) -> int:
        """Return the id of a new blob, or 0 for no bytes."""
        if not size:
            return 0
        blob = await self._ledger.write(stored_logs.begin_blob, owner, size)
        part, pending = 0, bytearray()
        try:
            async with contextlib.aclosing(content):
                async for data in content:
                    pending += data
                    while len(pending) >= PART_BYTES:
                        await self._blobs.put(key_of(blob.id, part), bytes(pending[:PART_BYTES]))
                        del pending[:PART_BYTES]
                        part += 1
            if pending:
                await self._blobs.put(key_of(blob.id, part), bytes(pending))
        except Exception:
            await self._ledger.write(stored_logs.check_soon, [blob.id])
            raise
        self.on_success()
        return blob.id


def _by_size(sized: list[tuple[Unstored, int]]) -> Iterator[tuple[list[Unstored], int]]:
    """Yield batches that fit one part, each with the size of its largest."""
    sized.sort(key=lambda each: -each[1])
    at = 0
    while at < len(sized):
        batch = sized[at : at + PART_BYTES // sized[at][1]]
        yield [run for run, _ in batch], batch[0][1]
        at += len(batch)


async def _each(*content: bytes) -> AsyncGenerator[bytes, None]:
    yield b"".join(content)


async def _promptly(source: Source, offset: int) -> AsyncGenerator[Piece, None]:
    """Raise TimeoutError if the node falls silent."""
    async with contextlib.aclosing(source(offset, PART_BYTES)) as pieces:
        while True:
            async with asyncio.timeout(_LONG_WAIT):
                piece = await anext(pieces, None)
            if piece is None:
                return
            yield piece


async def _read_spans(source: Source, spans: Sequence[range]) -> AsyncGenerator[bytes, None]:
    """The node's own gap lies outside them, so whatever looks like its note is the job's own text."""
    for span in spans:
        lacking = len(span)
        async with contextlib.aclosing(_promptly(source, span.start)) as pieces:
            async for data, _, _ in pieces:
                yield data[:lacking]
                if (lacking := lacking - len(data)) <= 0:
                    break
            else:
                raise _LogMovedError
