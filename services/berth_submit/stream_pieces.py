"""Bounds what Submit holds for clients that do not read their streams.

A stream is sent in pieces, and a stalled client keeps only the one that is being written.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

_STALL_SECONDS = 0.25


class PieceSize:
    """Shares a budget among the open streams, so that pieces shrink as clients grow in number."""

    def __init__(self, budget: int, smallest: int, largest: int) -> None:
        self._budget, self._smallest, self._largest = budget, smallest, largest
        self._streams = 0

    @contextlib.contextmanager
    def counting_stream(self) -> Iterator[None]:
        self._streams += 1
        try:
            yield
        finally:
            self._streams -= 1

    @property
    def now(self) -> int:
        return min(max(self._budget // max(self._streams, 1), self._smallest), self._largest)


@contextlib.contextmanager
def if_stalled(drop: Callable[[], None]) -> Iterator[None]:
    """Call `drop` if the block, which writes to a client, takes long."""
    timer = asyncio.get_running_loop().call_later(_STALL_SECONDS, drop)
    try:
        yield
    finally:
        timer.cancel()
