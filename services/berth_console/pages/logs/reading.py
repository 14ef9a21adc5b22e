"""Reads a screenful from any place in a log, at a cost that does not depend on the log's length."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from berth_api.v1.submit_pb2 import ReadLogsRequest
from berth_console.api import Api, RefusalError
from berth_console.pages.logs.rows import Piece, Place, Row, Splitter, extend

NO_LOG_OF_ITS_OWN = "a group has no log of its own; open one of its members"
_ROWS = 500
_BYTES = 64 * 1024
_BYTES_WITH_BARS = 4 * 2**20  # Progress bars make few rows of many bytes.
_RUNS_AT_ONCE = 4
_HEAD_BYTES = 16 * 2**20  # What a long log has lost begins here.


@dataclass(frozen=True)
class Log:
    """A job's output, of all its runs or of `run` alone."""

    api: Api
    job_id: str
    run: int | None = None

    async def pieces(self, start: Place, *, follow: bool = False) -> AsyncGenerator[Piece, None]:
        request = ReadLogsRequest(id=self.job_id, run=self.run, cursor=str(start), follow=follow, skip_unreadable=True)
        async with aclosing(self.api.stream(request)) as responses:
            async for response in responses:
                start, end = max(start, Place(response.run, 0)), _place(response.cursor)
                is_gap = end.offset - start.offset != len(response.data)
                yield Piece(start, response.data, bool(response.problem) or is_gap)
                start = end

    async def end(self) -> Place:
        request = ReadLogsRequest(id=self.job_id, run=self.run, tail=0, follow=True, skip_unreadable=True)
        async with aclosing(self.api.stream(request)) as responses:
            return _place((await anext(responses)).cursor)

    async def before(self, stop: Place) -> tuple[list[Row], Place | None]:
        """Return the rows that end at `stop`, and the place to ask for earlier ones, if there are any."""
        rows: list[Row] = []
        for _ in range(_RUNS_AT_ONCE):
            if not stop.offset:
                if self.run or stop.run == 1:
                    break
                end = await Log(self.api, self.job_id, stop.run - 1).end()
                stop = Place(end.run, max(end.offset, 1))  # One that cannot be read has a note.
            found = await Log(self.api, self.job_id, stop.run)._last_rows(stop)
            rows = found + rows
            stop = found[0].place if found else Place(stop.run, 0)
            if stop.offset or _is_full(rows):
                break
        return rows, stop if stop.offset or (stop.run > 1 and not self.run) else None

    async def after(self, start: Place) -> tuple[list[Row], bool]:
        """Return the rows from `start` on, and whether more may follow."""
        rows: list[Row] = []
        splitter = Splitter()
        async with aclosing(self.pieces(start)) as pieces:
            async for (run, offset), data, is_note in pieces:
                for at in range(0, len(data), _BYTES // 8):
                    extend(rows, splitter.add(Piece(Place(run, offset + at), data[at : at + _BYTES // 8], is_note)))
                    if _is_full(rows):
                        return rows[:_ROWS], True
        return rows, False

    async def _last_rows(self, stop: Place) -> list[Row]:
        for size in (_BYTES, _BYTES_WITH_BARS):
            pieces = await self._between(max(stop.offset - size, 0), stop)
            if pieces and pieces[0].is_note and pieces[0].start.offset >= _HEAD_BYTES:
                pieces = await self._between(_HEAD_BYTES - size, stop)
            rows: list[Row] = []
            splitter = Splitter()
            for piece in _last_lines(pieces):
                extend(rows, splitter.add(piece))
            if len(rows) > 1 and rows[0].offset:
                del rows[0]  # It may lack its start.
            if not rows or not rows[0].offset or _is_full(rows, share=0.25):
                break
        room = 2 * _BYTES
        return [row for row in reversed(rows) if (room := room - len(row.text)) >= 0][::-1]

    async def _between(self, offset: int, stop: Place) -> list[Piece]:
        found = []
        async with aclosing(self.pieces(Place(stop.run, offset))) as pieces:
            async for piece in pieces:
                if (room := stop.offset - piece.start.offset) > 0:
                    found.append(piece if piece.is_note else piece._replace(data=piece.data[:room]))
                if room <= len(piece.data):
                    break
        return found


def _last_lines(pieces: list[Piece]) -> Iterable[Piece]:
    kept, lines = [], _ROWS + 1
    for piece in reversed(pieces):
        if not piece.is_note and (lines := lines - piece.data.count(b"\n")) < 0:
            rest = piece.data.split(b"\n", -lines)[-1]
            kept.append(Piece(Place(piece.start.run, piece.start.offset + len(piece.data) - len(rest)), rest))
            break
        kept.append(piece)
    return reversed(kept)


def _is_full(rows: list[Row], share: float = 1) -> bool:
    return len(rows) >= share * _ROWS or sum(len(row.text) for row in rows) >= share * _BYTES


def _place(cursor: str) -> Place:
    if (place := Place.parse(cursor)) is None:
        raise RefusalError(400, NO_LOG_OF_ITS_OWN)
    return place
