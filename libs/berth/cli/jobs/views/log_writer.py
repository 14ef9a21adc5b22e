"""Copies output to standard output: a job's as it is, and a group's in lines, after their member's index and values."""

import re
import sys
from typing import TYPE_CHECKING

from berth.cli.jobs.grids import describe_values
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
        self._unfinished: dict[int, tuple[int, bytes, bytes]] = {}  # By index: the run, its prefix, a line's start.
        self._drawing: int | None = None  # The member whose unfinished line is the last thing that was written.

    def write(self, chunk: "LogChunk") -> None:
        if chunk.problem:
            self.has_gaps = True
            _emit(self._make_way())
            tell(f"berth: output of job {chunk.job_id}, run {chunk.run}, cannot be read: {chunk.problem}")
        elif chunk.index is None:
            _emit(chunk.data)
        else:
            label = f"{chunk.index} {describe_values(chunk.values, brief=True)}" if chunk.values else chunk.index
            self._write_member(chunk.index, chunk.run, f"[{label}] ".encode(), chunk.data)

    def finish(self) -> None:
        unfinished, self._unfinished = self._unfinished, {}
        if self._drawing is not None:
            del unfinished[self._drawing]
            self._drawing = None
            _emit(b"\n")
        _emit(b"".join(_prefixed(prefix, line) + b"\n" for _, (_, prefix, line) in sorted(unfinished.items())))

    def _write_member(self, index: int, run: int, prefix: bytes, data: bytes) -> None:
        earlier_run, _, start = self._unfinished.pop(index, (run, prefix, b""))
        *lines, rest = (start + (b"" if run == earlier_run else b"\n") + data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        is_bar = b"\r" in rest
        if text := b"".join(_prefixed(prefix, line) + b"\n" for line in lines) + _prefixed(prefix, rest) * is_bar:
            _emit(text[len(_prefixed(prefix, start)) :] if self._drawing == index else self._make_way() + text)
            self._drawing = index if is_bar else None
        if rest:  # Of a bar, only the last frame is needed to draw it again.
            self._unfinished[index] = (run, prefix, rest[max(0, rest.rstrip(b"\r").rfind(b"\r")) :])

    def _make_way(self) -> bytes:
        """On a terminal the members' bars take turns on one line, or they would scroll all else away."""
        drawing, self._drawing = self._drawing, None
        return b"" if drawing is None else b"\r\x1b[K" if sys.stdout.isatty() else b"\n"


def _prefixed(prefix: bytes, line: bytes) -> bytes:
    return prefix + _REDRAW.sub(lambda _: b"\r" + prefix, line)


def _emit(data: bytes) -> None:
    if data:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
