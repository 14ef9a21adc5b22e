"""Finds where a log's last lines begin, reading backwards and little more than those lines."""

from typing import NamedTuple

from berth_submit.log_relay import LogRelay
from berth_submit.log_sources import HEAD_BYTES, Piece, Source

_FIRST_BLOCK = 64 * 1024
_LARGEST_BLOCK = 2 * 2**20


class Tail(NamedTuple):
    offset: int
    lacking: int  # How many lines short the whole log is.


async def measure(relay: LogRelay, source: Source) -> int:
    """Read it all for its size. Only a node that cannot tell that needs this."""
    offset, is_at_end = 0, False
    while not is_at_end:
        _, (offset, is_at_end) = await relay.fetch(source, offset, _LARGEST_BLOCK)
    return offset


async def find_tail(relay: LogRelay, source: Source, size: int, lines: int) -> Tail:
    """An unfinished last line counts, and the note for a gap does not."""
    if not size or not lines:
        return Tail(size, lines)
    end, block = size - 1, _FIRST_BLOCK  # A newline in the last byte begins no line.
    while end > 0:
        start = max(end - block, 0)
        pieces = await _read(relay, source, start, end)
        for data, after, is_gap in reversed(pieces):
            first = after - len(data)
            text = b"" if is_gap else data[: max(end - first, 0)]
            if (count := text.count(b"\n")) >= lines:
                return Tail(first + len(text.rsplit(b"\n", lines)[0]) + 1, 0)
            lines -= count
        end = HEAD_BYTES if pieces and pieces[0].is_gap else start
        block = min(2 * block, _LARGEST_BLOCK)
    return Tail(0, lines - 1)


async def _read(relay: LogRelay, source: Source, offset: int, end: int) -> list[Piece]:
    found: list[Piece] = []
    is_at_end = False
    while offset < end and not is_at_end:
        pieces, (offset, is_at_end) = await relay.fetch(source, offset, end - offset)
        found += pieces
    return found
