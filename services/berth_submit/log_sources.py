"""The two places from which a run's log is read. An offset means the same in both."""

import re
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, NamedTuple

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest, ReadRunLogResponse
from berth_core.errors import UnavailableError
from berth_ledger.stored_logs import Blob, StoredLog
from berth_runtime.blobs.interface import Blobs

if TYPE_CHECKING:
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceAsyncStub

# The store keeps what a node keeps of a long log: its start and its end. A note stands for the gap between them.
HEAD_BYTES = 16 * 2**20
_TAIL_BYTES = 48 * 2**20
_GAP = re.compile(rb"\n\[berth: ([0-9]{1,3}(?:,[0-9]{3}){0,5}) bytes of this log were not kept\]\n")
PART_BYTES = 4 * 2**20  # A blob is kept in parts of this size, each under a key of its own.


class Piece(NamedTuple):
    data: bytes
    end: int  # The offset after it.
    is_gap: bool = False


Source = Callable[[int, int], AsyncGenerator[Piece, None]]  # Takes an offset, and about how many bytes are wanted.


def bytes_to_drop(size: int) -> int:
    """In whole MiB, as on a node, whose own gap therefore lies within this one."""
    return max(size - HEAD_BYTES - _TAIL_BYTES, 0) // 2**20 * 2**20


def key_of(blob_id: int, part: int) -> str:
    return f"logs/{blob_id % 256:02x}/{blob_id:x}-{part}"


def keys_of(blob: Blob) -> list[str]:
    return [key_of(blob.id, part) for part in range(-(-blob.size // PART_BYTES))]


def from_agent(agent: "ClusterAgentServiceAsyncStub", request: ReadRunLogRequest) -> Source:
    """It never follows, and raises AioRpcError if the agent does."""

    async def read(offset: int, _: int) -> AsyncGenerator[Piece, None]:
        call = agent.ReadRunLog(ReadRunLogRequest(uid=request.uid, offset=offset, must_exist=request.must_exist))
        try:
            while isinstance(response := await call.read(), ReadRunLogResponse):
                yield (piece := piece_at(offset, response.data))
                offset = piece.end
        finally:
            call.cancel()

    return read


def from_store(blobs: Blobs, log: StoredLog) -> Source:
    """It raises UnavailableError or RefusedError if the store does."""

    async def read(offset: int, wanted: int) -> AsyncGenerator[Piece, None]:
        gap = range(HEAD_BYTES, HEAD_BYTES + log.dropped)
        while offset < log.size:
            if offset in gap:
                note = f"\n[berth: {gap.stop - offset:,} bytes of this log were not kept]\n"
                yield Piece(note.encode(), gap.stop, True)
                offset = gap.stop
                continue
            stop, skipped = (gap.start, 0) if gap and offset < gap.start else (log.size, log.dropped)
            part, start = divmod(log.start + offset - skipped, PART_BYTES)
            length = min(stop - offset, PART_BYTES - start, wanted)
            if len(data := await blobs.get(key := key_of(log.blob_id, part), start, length)) < length:
                raise UnavailableError(f'"{key}" is cut short')
            offset += length
            yield Piece(data, offset)

    return read


def piece_at(offset: int, data: bytes) -> Piece:
    """A node sends its note for a gap as a piece of its own."""
    if offset >= HEAD_BYTES and (gap := _GAP.fullmatch(data)):
        return Piece(data, offset + int(gap[1].replace(b",", b"")), True)
    return Piece(data, offset + len(data))
