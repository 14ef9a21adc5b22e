"""Copies runs' output from agents to clients, and holds next to nothing for a client that does not read.

An agent's stream cannot be left open at the pace of a client, since both ends would buffer for it. So a backlog is
fetched in short calls, at which users take turns, and whatever the client does not take soon is dropped and fetched
again. A stream stays open only to wait for a run's next words.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

import grpc

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest, ReadRunLogResponse
from berth_runtime.turns import Turns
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
# A node keeps a long log's first 16 MiB and its end. In place of the rest it sends this, as a piece of its own.
_GAP = re.compile(rb"\n\[berth: ([0-9]{1,3}(?:,[0-9]{3}){0,5}) bytes of this log were not kept\]\n")
_FIRST_GAP_OFFSET = 16 * 2**20


class _Piece(NamedTuple):
    data: bytes
    end: int


class _Progress(NamedTuple):
    offset: int
    is_at_end: bool


class LogRelays:
    """What all the log streams of one Submit share."""

    def __init__(self) -> None:
        self.turns = Turns("logs", _USERS_FETCHING)
        self.piece_size = PieceSize(_ALL_PIECES_BYTES, _SMALLEST_PIECE, _LARGEST_PIECE)

    def cut(self, data: bytes, offset: int) -> list[_Piece]:
        if offset >= _FIRST_GAP_OFFSET and (gap := _GAP.fullmatch(data)):
            return [_Piece(data, offset + int(gap[1].replace(b",", b"")))]
        size = self.piece_size.now
        return [_Piece(data[at : at + size], offset + min(at + size, len(data))) for at in range(0, len(data), size)]


class LogRelay:
    """Serves one client, which may follow many runs at once."""

    def __init__(self, shared: LogRelays) -> None:
        self._shared = shared
        self._fetch_bytes = _SMALLEST_FETCH
        # Held from a fetch until its last write, so a stalled client stops all its runs, and only one has a piece.
        self.busy = asyncio.Lock()

    async def copy(self, agent: "ClusterAgentServiceAsyncStub", request: ReadRunLogRequest, send: Send) -> None:
        """Raise AioRpcError if the agent does."""
        offset = request.offset
        while True:
            async with self.busy:
                offset, is_at_end = await self._copy_backlog(agent, request.uid, offset, send)
            if is_at_end and request.follow:
                offset, is_at_end = await self._follow(agent, request.uid, offset, send)
            if is_at_end:
                return

    async def _copy_backlog(
        self, agent: "ClusterAgentServiceAsyncStub", uid: str, offset: int, send: Send
    ) -> _Progress:
        pieces: deque[_Piece] = deque()
        async with contextlib.AsyncExitStack() as stack:
            async with self._shared.turns.take():
                fetching = asyncio.create_task(self._fetch(agent, uid, offset, pieces))
                stack.callback(fetching.cancel)
                await asyncio.wait([fetching], timeout=_TURN_SECONDS)
            fetched = await fetching
        with if_stalled(pieces.clear):
            sent = await _drain(pieces, offset, send)
        self._fetch_bytes = min(max(2 * (sent - offset), _SMALLEST_FETCH), _LARGEST_FETCH)
        return _Progress(sent, fetched.is_at_end and sent == fetched.offset)

    async def _fetch(
        self, agent: "ClusterAgentServiceAsyncStub", uid: str, offset: int, pieces: deque[_Piece]
    ) -> _Progress:
        call, room = agent.ReadRunLog(ReadRunLogRequest(uid=uid, offset=offset)), self._fetch_bytes
        try:
            while room > 0 and (data := await _next_data(call)) is not None:
                pieces += self._shared.cut(data, offset)
                offset, room = pieces[-1].end if pieces else offset, room - len(data)
        except grpc.aio.AioRpcError:
            if not pieces:  # Otherwise they go first, and the next fetch meets the error.
                raise
            return _Progress(offset, False)
        finally:
            call.cancel()
        return _Progress(offset, room > 0)

    async def _follow(self, agent: "ClusterAgentServiceAsyncStub", uid: str, offset: int, send: Send) -> _Progress:
        """Pass on output as it comes, until the run ends or the client falls behind."""
        call = agent.ReadRunLog(ReadRunLogRequest(uid=uid, offset=offset, follow=True))
        pieces: deque[_Piece] = deque()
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
                pieces += self._shared.cut(data, offset)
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


async def _drain(pieces: deque[_Piece], offset: int, send: Send) -> int:
    while pieces:
        data, offset = pieces.popleft()
        await send(data, offset)
    return offset
