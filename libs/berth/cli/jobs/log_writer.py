"""Copies output to standard output: a job's as it is, and a group's in lines, each after its member's index."""

import re
import sys
from typing import TYPE_CHECKING

from berth.cli.output import tell

if TYPE_CHECKING:
    from berth import LogChunk

# A member that never ends its line must not fill the memory.
_LONGEST_LINE = 1 << 20
_REDRAW = re.compile(rb"\r(?=[^\r])")


class LogWriter:
    """A member's line waits for its end, unless it has a carriage return: a progress bar shows as it is drawn."""

    def __init__(self) -> None:
        self.has_gaps = False
        self._unfinished: dict[int, tuple[int, bytes]] = {}  # By index: the run, and the start of its line.
        self._drawing: int | None = None  # The member whose unfinished line is the last thing that was written.

    def write(self, chunk: "LogChunk") -> None:
        if chunk.problem:
            self.has_gaps = True
            _emit(self._make_way())
            tell(f"berth: output of job {chunk.job_id}, run {chunk.run}, cannot be read: {chunk.problem}")
        elif chunk.index is None:
            _emit(chunk.data)
        else:
            self._write_member(chunk.index, chunk.run, chunk.data)

    def finish(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        if self._drawing is not None:
            del unfinished[self._drawing]
            self._drawing = None
            _emit(b"\n")
        _emit(b"".join(_prefixed(index, line) + b"\n" for index, (_, line) in sorted(unfinished.items())))

    def _write_member(self, index: int, run: int, data: bytes) -> None:
        earlier_run, start = self._unfinished.pop(index, (run, b""))
        *lines, rest = (start + (b"" if run == earlier_run else b"\n") + data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        is_bar = b"\r" in rest
        if text := b"".join(_prefixed(index, line) + b"\n" for line in lines) + _prefixed(index, rest) * is_bar:
            _emit(text[len(_prefixed(index, start)) :] if self._drawing == index else self._make_way() + text)
            self._drawing = index if is_bar else None
        if rest:  # Of a bar, only the last frame is needed to draw it again.
            self._unfinished[index] = (run, rest[max(0, rest.rstrip(b"\r").rfind(b"\r")) :])

    def _make_way(self) -> bytes:
        """On a terminal the members' bars take turns on one line, or they would scroll all else away."""
        drawing, self._drawing = self._drawing, None
        return b"" if drawing is None else b"\r\x1b[K" if sys.stdout.isatty() else b"\n"


def _prefixed(index: int, line: bytes) -> bytes:
    prefix = b"[%d] " % index
    return prefix + _REDRAW.sub(b"\r" + prefix, line)


def _emit(data: bytes) -> None:
    if data:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
