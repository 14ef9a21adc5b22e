"""Finds plain text in a whole log."""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import NamedTuple

from berth_console.pages.logs.rows import Piece, Place, plain

MAX_CHARACTERS = 200
_MAX_MATCHES = 200
_SECONDS = 10.0
_CONTEXT = 120
_OVERLAP = 4 * MAX_CHARACTERS  # So that a match is found across two pieces of one long line.


class Match(NamedTuple):
    place: Place
    line: int  # From 1 in each run.
    before: str
    text: str
    after: str


@dataclass
class Search:
    """It ignores case and colours. If it stops early, another can go on from `place` and `line`."""

    text: str
    place: Place
    line: int = 1
    matches: list[Match] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_complete: bool = False

    async def read(self, pieces: AsyncIterator[Piece]) -> None:
        rest = b""
        try:
            async with asyncio.timeout(_SECONDS):
                async for piece in pieces:
                    if piece.is_note or piece.start.run != self.place.run:
                        if rest and not self._look(rest + b"\n"):
                            return
                        rest, self.line = b"", self.line if piece.start.run == self.place.run else 1
                    if not rest:
                        self.place = piece.start
                    if piece.is_note:
                        self.notes.append(plain(piece.data).strip())
                        continue
                    if not self._look(data := rest + piece.data):
                        return
                    rest = data[data.rfind(b"\n") + 1 :][-_OVERLAP:]
                    self.place = Place(piece.start.run, piece.start.offset + len(piece.data) - len(rest))
                    await asyncio.sleep(0)
        except TimeoutError:
            return
        self.is_complete = True

    def _look(self, data: bytes) -> bool:
        """`data` begins at `place`. Return False at the first match for which there is no room."""
        wanted, text = self.text.lower(), plain(data)
        if wanted in (lowered := text.lower()):
            run, offset = self.place
            lines = zip(data.split(b"\n"), lowered.split("\n"), strict=True)
            for number, (raw, line) in enumerate(lines, self.line):
                if wanted in line:
                    if self.matches and (self.matches[-1].place.run, self.matches[-1].line) == (run, number):
                        self.matches[-1] = self._match(self.matches[-1].place, number, plain(raw))
                    elif len(self.matches) < _MAX_MATCHES:
                        self.matches.append(self._match(Place(run, offset), number, plain(raw)))
                    else:
                        self.place, self.line = Place(run, offset), number
                        return False
                offset += len(raw) + 1
        self.line += data.count(b"\n")
        return True

    def _match(self, place: Place, number: int, line: str) -> Match:
        found = re.search(re.escape(self.text), line, re.IGNORECASE)
        start, end = found.span() if found else (0, 0)
        before = "…" * (start > _CONTEXT) + line[max(start - _CONTEXT, 0) : start]
        after = line[end : end + _CONTEXT] + "…" * (len(line) > end + _CONTEXT)
        return Match(place, number, before.rpartition("\r")[2], line[start:end], after.partition("\r")[0])
