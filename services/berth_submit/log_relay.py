"""Copies runs' output to clients, and holds next to nothing for a client that does not read.

An agent's stream cannot be left open at the pace of a client, since both ends would buffer for it. So a backlog is
fetched in short calls, at which users take turns, and whatever the client does not take soon is dropped and fetched
again. A stream stays open only to wait for a run's next words.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

import grpc

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest, ReadRunLogResponse
from berth_runtime.turns import Turns
from berth_submit.log_sources import Piece, Source, from_agent, piece_at
from berth_submit.stream_pieces import PieceSize, if_stalled

if TYPE_CHECKING:
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceAsyncStub

Send = Callable[[bytes, int], Awaitable[None]]  # Takes a piece, and the offset after it.

_USERS_FETCHING = 8
_TURN_SECONDS = 0.5  # A silent agent or worker keeps nobody else waiting for longer.
_SMALLEST_FETCH = 128 * 1024
_LARGEST_FETCH = 4 * 2**20
_ALL_PIECES_BYTES = 8 * 2**20
_SMALLEST_PIECE = 2 * 1024
_LARGEST_PIECE = 128 * 1024


class _Progress(NamedTuple):
    offset: int
    is_at_end: bool


class LogRelays:
    """What all the log streams of one Submit share."""

    def __init__(self) -> None:
        self.turns = Turns("logs", _USERS_FETCHING)
        self.piece_size = PieceSize(_ALL_PIECES_BYTES, _SMALLEST_PIECE, _LARGEST_PIECE)

    def cut(self, piece: Piece) -> list[Piece]:
        data, size = piece.data, self.piece_size.now
        if piece.is_gap:
            return [piece]
        return [
            Piece(data[at : at + size], piece.end - max(len(data) - at - size, 0)) for at in range(0, len(data), size)
        ]


class LogRelay:
    """Serves one client, which may follow many runs at once."""

    def __init__(self, shared: LogRelays) -> None:
        self._shared = shared
        self._fetch_bytes = _SMALLEST_FETCH
        # Held from a fetch until its last write, so a stalled client stops all its runs, and only one has a piece.
        self.busy = asyncio.Lock()

    async def copy(self, agent: "ClusterAgentServiceAsyncStub", request: ReadRunLogRequest, send: Send) -> None:
        """Raise AioRpcError if the agent does."""
        offset, has_ended = request.offset, False
        while not has_ended:
            offset = await self.copy_backlog(from_agent(agent, request), offset, send)
            if not request.follow:
                return
            offset, has_ended = await self._follow(agent, request.uid, offset, send)

    async def copy_backlog(self, source: Source, offset: int, send: Send) -> int:
        """Send all that there is now, and return the offset after it."""
        while True:
            async with self.busy:
                pieces, fetched = await self.fetch(source, offset, self._fetch_bytes)
                with if_stalled(pieces.clear):
                    sent = await _drain(pieces, offset, send)
            self._fetch_bytes = min(max(2 * (sent - offset), _SMALLEST_FETCH), _LARGEST_FETCH)
            if (offset := sent) == fetched.offset and fetched.is_at_end:
                return offset

    async def fetch(self, source: Source, offset: int, wanted: int) -> tuple[deque[Piece], _Progress]:
        """Read about this many bytes, in the user's turn. The caller must hold `busy`."""
        pieces: deque[Piece] = deque()
        async with contextlib.AsyncExitStack() as stack:
            async with self._shared.turns.take():
                fetching = asyncio.create_task(self._fetch(source, offset, wanted, pieces))
                stack.callback(fetching.cancel)
                await asyncio.wait([fetching], timeout=_TURN_SECONDS)
            return pieces, await fetching

    async def _fetch(self, source: Source, offset: int, room: int, pieces: deque[Piece]) -> _Progress:
        try:
            async with contextlib.aclosing(source(offset, room)) as arriving:
                async for piece in arriving:
                    pieces += self._shared.cut(piece)
                    offset, room = piece.end, room - len(piece.data)
                    if room <= 0:
                        break
        except grpc.aio.AioRpcError:
            if not pieces:  # Otherwise they go first, and the next fetch meets the error.
                raise
            return _Progress(offset, False)
        return _Progress(offset, room > 0)

    async def _follow(self, agent: "ClusterAgentServiceAsyncStub", uid: str, offset: int, send: Send) -> _Progress:
        """Pass on output as it comes, until the run ends or the client falls behind."""
        call = agent.ReadRunLog(ReadRunLogRequest(uid=uid, offset=offset, follow=True))
        pieces: deque[Piece] = deque()
        has_stalled = False

        def give_up() -> None:
            nonlocal has_stalled
            has_stalled = True
            pieces.clear()
            call.cancel()

        try:
            while (data := await _next_data(call)) is not None:
                if len(data) > (_SMALLEST_PIECE if self.busy.locked() else _SMALLEST_FETCH):
                    return _Progress(offset, False)
                pieces += self._shared.cut(piece_at(offset, data))
                del data
                with if_stalled(give_up):
                    async with self.busy:
                        offset = await _drain(pieces, offset, send)
                if has_stalled:
                    return _Progress(offset, False)
        finally:
            call.cancel()
        return _Progress(offset, True)


async def _next_data(call: "grpc.aio.UnaryStreamCall[ReadRunLogRequest, ReadRunLogResponse]") -> bytes | None:
    response = await call.read()
    return response.data if isinstance(response, ReadRunLogResponse) else None


async def _drain(pieces: deque[Piece], offset: int, send: Send) -> int:
    while pieces:
        data, offset, _ = pieces.popleft()
        await send(data, offset)
    return offset
