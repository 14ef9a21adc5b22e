"""Turns a log's bytes into rows of plain text."""

import re
from typing import NamedTuple

ROW_BYTES = 8 * 1024  # A longer line goes on in the next row.
# No sequence spans lines, so the lines of a text stay where they were.
_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROLS = bytes({*range(32), 127} - set(b"\t\n\r"))


class Place(NamedTuple):
    run: int
    offset: int

    @classmethod
    def parse(cls, cursor: str) -> "Place | None":
        """Clients resume across upgrades of Submit, so a job's cursors keep this form."""
        found = re.fullmatch(r"([1-9][0-9]{0,8})\.([0-9]{1,18})", cursor)
        return cls(int(found[1]), int(found[2])) if found else None

    def __str__(self) -> str:
        return f"{self.run}.{self.offset}"


class Piece(NamedTuple):
    start: Place
    data: bytes
    is_note: bool = False  # Berth's words on output that is missing.


class Row(NamedTuple):
    """Reading on from a row's place gives that row again, which is how a page resumes."""

    run: int
    offset: int
    text: str
    is_note: bool = False

    @property
    def place(self) -> Place:
        return Place(self.run, self.offset)


def plain(data: bytes) -> str:
    return _ESCAPE.sub(b"", data).translate(None, _CONTROLS).decode(errors="replace")


class Splitter:
    """An unfinished row comes again with each piece that adds to it. Of a progress bar, the last frame is kept."""

    def __init__(self) -> None:
        self._start = Place(0, 0)
        self._open = b""

    def add(self, piece: Piece) -> list[Row]:
        (run, end), rows = piece.start, []
        if piece.is_note or run != self._start.run or not self._open:
            self._start, self._open = piece.start, b""
        if piece.is_note:
            return [Row(run, end, plain(piece.data).strip(), True)]
        start, line = self._start.offset, self._open
        for number, part in enumerate(piece.data.split(b"\n")):
            if number:
                rows.append(_row(run, start, line))
                start = end = end + 1
                line = b""
            end += len(part)
            line += part
            if b"\r" in line:
                frames = line.rstrip(b"\r")
                line = frames.rpartition(b"\r")[2] + line[len(frames) :][:1]
            while len(line) > ROW_BYTES + line.endswith(b"\r"):
                cut = next((at for at in range(ROW_BYTES, ROW_BYTES - 4, -1) if line[at] >> 6 != 2), ROW_BYTES)
                rows.append(_row(run, start, line[:cut]))
                line = line[cut:]
                start = end - len(line)
        self._start, self._open = Place(run, start), line
        return [*rows, _row(run, start, line)] if line else rows


def extend(rows: list[Row], more: list[Row]) -> None:
    if rows and more and rows[-1].place == more[0].place:
        rows.pop()
    rows += more


def _row(run: int, start: int, line: bytes) -> Row:
    return Row(run, start, plain(line.rstrip(b"\r")))
