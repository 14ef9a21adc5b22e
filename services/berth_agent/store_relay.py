"""The agent's way to the store: it sends its nodes' calls down the streams that the Submits keep open to it."""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import AsyncIterator

from berth_agent.ledger_binding import LedgerBinding
from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, RelayStoreRequest, RelayStoreResponse
from berth_core.errors import UnavailableError
from berth_runtime.archives.index import MAX_CHUNK_BYTES
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import until_first_ends

_ANSWER_SECONDS = 110.0  # A transfer's four chunks take a minute at 150 kB/s. A worker waits 120 s.
_CALLS_AT_ONCE = 16  # Of those that carry a chunk, of those that record an archive, and of the others.
_MAX_CALL_BYTES = MAX_CHUNK_BYTES + 4096


class _Places:
    """Only one call of each run stands in the line, so runs take turns however much each has to send."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._lines: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, uid: str) -> AsyncIterator[None]:
        async with self._lines.setdefault(uid, asyncio.Lock()):
            await self._free.acquire()
        try:
            yield
        finally:
            self._free.release()


class _Stream:
    def __init__(self, ledger_id: str) -> None:
        self.ledger_id = ledger_id
        self.unsent: asyncio.Queue[int] = asyncio.Queue()
        self.calls: dict[int, tuple[CallStoreRequest, asyncio.Future[CallStoreResponse | None]]] = {}
        self.clocks: dict[int, asyncio.Timeout] = {}
        self.last_id = 0

    def settle(self, call_id: int, answer: CallStoreResponse | None) -> None:
        if call_id in self.calls and not (waiting := self.calls[call_id][1]).done():
            waiting.set_result(answer)


class StoreRelay:
    def __init__(self, binding: LedgerBinding, answer_seconds: float = _ANSWER_SECONDS) -> None:
        self._binding = binding
        self._answer_seconds = answer_seconds
        self._streams: list[_Stream] = []
        self._ids = itertools.count(1)
        for_chunks, self._for_others = _Places(), _Places()
        # Submit checks one archive of a user at a time, so a large sweep's calls to record are slow.
        self._places: dict[str | None, _Places] = {"write": for_chunks, "read_digest": for_chunks, "record": _Places()}

    async def call(self, request: CallStoreRequest) -> CallStoreResponse:
        """The cluster's StoreRoute."""
        if request.ByteSize() > _MAX_CALL_BYTES:
            return CallStoreResponse(problem=f"a chunk may have at most {MAX_CHUNK_BYTES:,} bytes", refused=True)
        async with self._places.get(request.WhichOneof("call"), self._for_others).take(request.uid):
            streams = [stream for stream in self._streams if stream.ledger_id == self._binding.ledger_id]
            if not streams:
                raise UnavailableError("no Submit service is in contact with the cluster's agent")
            # A copy that has stalled keeps its calls, and so gets no more. A repeated call goes to the next copy.
            stream = min(streams, key=lambda stream: (len(stream.calls), stream.last_id))
            stream.last_id = call_id = next(self._ids)
            waiting: asyncio.Future[CallStoreResponse | None] = asyncio.get_running_loop().create_future()
            stream.calls[call_id] = request, waiting
            stream.unsent.put_nowait(call_id)
            try:
                async with asyncio.timeout(self._answer_seconds) as stream.clocks[call_id]:
                    answer = await waiting
            except TimeoutError:
                raise UnavailableError("the store gave no answer in time") from None
            finally:
                del stream.calls[call_id], stream.clocks[call_id]
        if answer is None:
            raise UnavailableError("the Submit service lost contact with the cluster's agent")
        return answer

    async def RelayStore(self, requests: AsyncIterator[RelayStoreRequest], context: Context) -> None:
        await context.write(RelayStoreResponse())
        requests = aiter(requests)
        if (hello := await anext(requests, None)) is None:
            return
        stream = _Stream(hello.ledger_id)

        async def send() -> None:  # Here, since a caller that was cancelled in mid-write would break the stream.
            while True:
                if (call_id := await stream.unsent.get()) in stream.calls:
                    await context.write(RelayStoreResponse(id=call_id, call=stream.calls[call_id][0]))

        async def listen() -> None:
            async for request in requests:
                stream.settle(request.id, request.answer)
                # Later calls have waited behind this one. To repeat them would only load a slow link further.
                for call_id, clock in stream.clocks.items():
                    if call_id > request.id and not clock.expired():
                        clock.reschedule(asyncio.get_running_loop().time() + self._answer_seconds)

        self._streams.append(stream)
        try:
            await until_first_ends(send(), listen())
        finally:
            self._streams.remove(stream)
            for call_id in stream.calls:
                stream.settle(call_id, None)
