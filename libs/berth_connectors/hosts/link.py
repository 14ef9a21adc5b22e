"""The agent's end of one host's stream."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterable

from berth_api.v1 import offers_pb2 as pb
from berth_core.errors import NotFoundError, UnavailableError

_PIECE_BYTES = 256 * 1024


class Link:
    def __init__(self, name: str) -> None:
        self.name = name
        self.orders: asyncio.Queue[pb.JoinResponse] = asyncio.Queue()
        self.closed = asyncio.Event()
        self.close_reason = ""
        self._read_ids = itertools.count(1)
        self._reads: dict[int, asyncio.Future[bytes | None]] = {}

    def send(self, order: pb.JoinResponse) -> None:
        if not self.closed.is_set() and order.ListFields():
            self.orders.put_nowait(order)

    def close(self, reason: str) -> None:
        self.close_reason = self.close_reason or reason
        self.closed.set()
        for waiting in self._reads.values():
            if not waiting.done():
                waiting.set_result(None)

    async def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        """Ask for one piece at a time, so that a slow reader holds up neither the stream nor any memory."""
        read_id = next(self._read_ids)
        try:
            while not self.closed.is_set():
                waiting = self._reads[read_id] = asyncio.get_running_loop().create_future()
                self._ask(pb.ReadLog(read_id=read_id, uid=uid, offset=offset, follow=follow))
                if (data := await waiting) == b"":
                    return
                for start in range(0, len(data or b""), _PIECE_BYTES):
                    yield (data or b"")[start : start + _PIECE_BYTES]
            raise UnavailableError(f'the host "{self.name}" is out of contact')
        finally:
            self._reads.pop(read_id, None)
            self._ask(pb.ReadLog(read_id=read_id, close=True))

    def take_logs(self, pieces: Iterable[pb.LogPiece]) -> None:
        for piece in pieces:
            if (waiting := self._reads.get(piece.read_id)) and not waiting.done():
                if piece.error:
                    waiting.set_exception(NotFoundError("LOG_IS_AWAY", f'the host "{self.name}" says: {piece.error}'))
                else:
                    waiting.set_result(piece.data)

    def _ask(self, read: pb.ReadLog) -> None:
        self.send(pb.JoinResponse(read_logs=[read]))
