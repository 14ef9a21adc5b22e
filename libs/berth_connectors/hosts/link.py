"""The agent's end of one host's stream."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Iterable, Sequence

from berth_api.v1 import offers_pb2 as pb
from berth_api.v1.run_logs_pb2 import LOG_STATE_COMPLETE, LOG_STATE_EMPTY_OR_MISSING, LogQuery, RunLog
from berth_connectors.hosts.live_use import HostMeter
from berth_core.errors import NotFoundError, UnavailableError

_PIECE_BYTES = 256 * 1024
_READS_AT_ONCE = 16
_LARGEST_MEASURED = 2**20


class Link:
    def __init__(self, name: str) -> None:
        self.name = name
        self.orders: asyncio.Queue[pb.JoinResponse] = asyncio.Queue()
        self.closed = asyncio.Event()
        self.close_reason = ""
        self.holds_files = False
        self.mps_problem: str | None = None  # None unless the host is set to use MPS.
        self.meter = HostMeter(name, self.send)
        self._read_ids = itertools.count(1)
        self._reads: dict[int, asyncio.Future[pb.LogPiece | None]] = {}

    def send(self, order: pb.JoinResponse) -> None:
        if not self.closed.is_set() and order.ListFields():
            self.orders.put_nowait(order)

    def close(self, reason: str) -> None:
        self.close_reason = self.close_reason or reason
        self.closed.set()
        for waiting in self._reads.values():
            if not waiting.done():
                waiting.set_result(None)

    async def read_log(self, uid: str, offset: int, follow: bool) -> AsyncGenerator[bytes, None]:
        """Ask for one piece at a time, so that a slow reader holds up neither the stream nor any memory."""
        read_id = next(self._read_ids)
        try:
            while not self.closed.is_set():
                waiting = self._reads[read_id] = asyncio.get_running_loop().create_future()
                self._ask(pb.ReadLog(read_id=read_id, uid=uid, offset=offset, follow=follow))
                if (piece := await waiting) is None:
                    break
                if not (data := piece.data):
                    return
                for start in range(0, len(data), _PIECE_BYTES):
                    yield data[start : start + _PIECE_BYTES]
            raise UnavailableError(f'the host "{self.name}" is out of contact')
        finally:
            self._reads.pop(read_id, None)
            self._ask(pb.ReadLog(read_id=read_id, close=True))

    async def collect_logs(self, uids: Sequence[str], most_bytes: int, seconds: float) -> dict[str, RunLog]:
        """Return the answers that came in time."""
        found: dict[str, RunLog] = {}
        unread = iter(uids)

        async def read_each() -> None:
            for uid in unread:
                with contextlib.suppress(NotFoundError, UnavailableError):
                    found[uid] = await self._read_whole(uid, most_bytes)

        with contextlib.suppress(TimeoutError, NotFoundError):
            async with asyncio.timeout(seconds):
                if len(answers := await self._query(LogQuery(uids=uids, most_bytes=most_bytes))) == len(uids):
                    return dict(zip(uids, answers, strict=True))
                await asyncio.gather(*(read_each() for _ in range(_READS_AT_ONCE)))
        return found

    async def _query(self, query: LogQuery) -> Sequence[RunLog]:
        if self.closed.is_set():
            return []
        read_id = next(self._read_ids)
        waiting = self._reads[read_id] = asyncio.get_running_loop().create_future()
        try:
            self._ask(pb.ReadLog(read_id=read_id, query=query))
            return piece.answers if (piece := await waiting) is not None else []
        finally:
            del self._reads[read_id]
            self._ask(pb.ReadLog(read_id=read_id, close=True))

    async def _read_whole(self, uid: str, most_bytes: int) -> RunLog:
        """For a host that takes no queries."""
        data = b""
        async with contextlib.aclosing(self.read_log(uid, 0, follow=False)) as pieces:
            async for piece in pieces:
                if len(data := data + piece) > _LARGEST_MEASURED:
                    return RunLog(state=LOG_STATE_COMPLETE)
        if not data:
            return RunLog(state=LOG_STATE_EMPTY_OR_MISSING, size=0)
        return RunLog(state=LOG_STATE_COMPLETE, size=len(data), data=data if len(data) <= most_bytes else b"")

    def take_logs(self, pieces: Iterable[pb.LogPiece]) -> None:
        for piece in pieces:
            if (waiting := self._reads.get(piece.read_id)) and not waiting.done():
                if piece.error:
                    waiting.set_exception(NotFoundError("LOG_IS_AWAY", f'the host "{self.name}" says: {piece.error}'))
                else:
                    waiting.set_result(piece)

    def _ask(self, read: pb.ReadLog) -> None:
        self.send(pb.JoinResponse(read_logs=[read]))
