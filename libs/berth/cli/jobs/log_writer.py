"""Copies output to standard output: a job's as it is, and a group's in whole lines, each after its member's index."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berth import LogChunk

# A member that never ends its line must not fill the memory.
_LONGEST_LINE = 1 << 20


class LogWriter:
    def __init__(self) -> None:
        self._unfinished: dict[int, tuple[int, bytes]] = {}  # By index: the run, and the start of its line.

    def write(self, chunk: "LogChunk") -> None:
        if chunk.index is None:
            _emit(chunk.data)
            return
        run, start = self._unfinished.pop(chunk.index, (chunk.run, b""))
        *lines, rest = (start + (b"" if run == chunk.run else b"\n") + chunk.data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            self._unfinished[chunk.index] = (chunk.run, rest)
        _emit(b"".join(_prefixed(chunk.index, line) for line in lines))

    def finish(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        _emit(b"".join(_prefixed(index, line) for index, (_, line) in sorted(unfinished.items())))


def _prefixed(index: int, line: bytes) -> bytes:
    return b"[%d] %b\n" % (index, line)


def _emit(data: bytes) -> None:
    if data:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
