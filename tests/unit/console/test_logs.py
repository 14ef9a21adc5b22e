import asyncio
import random

import pytest

from berth_api.v1.submit_pb2 import ReadLogsResponse
from berth_console.pages.logs.reading import Log
from berth_console.pages.logs.rows import ROW_BYTES, Piece, Place, Splitter, extend
from berth_console.pages.logs.search import Search


class Runs:
    """Answers ReadLogs in pieces of one size."""

    def __init__(self, *runs, size=50_000):
        self.runs, self.size = runs, size

    async def stream(self, request):
        last = request.run or len(self.runs)
        if request.HasField("tail"):
            yield ReadLogsResponse(run=last, cursor=f"{last}.{len(self.runs[last - 1])}")
            return
        first, offset = Place.parse(request.cursor)
        for run, data in enumerate(self.runs[first - 1 : last], first):
            for at in range(offset if run == first else 0, len(data), self.size):
                piece = data[at : at + self.size]
                yield ReadLogsResponse(run=run, data=piece, cursor=f"{run}.{at + len(piece)}")


def texts(rows):
    return [row.text for row in rows]


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_the_same_however_the_bytes_are_cut_and_wherever_a_page_resumes(seed):
    chance = random.Random(seed)
    lines = {
        b"": [""],
        b"dos\r": ["dos"],
        b"1%\r2%\r\x1b[1;32m3%\x1b[0m\r\r": ["3%"],
        b"\x1b]0;title\x07<b>\xff\x00": ["<b>\ufffd"],
        "€".encode() * 3000: ["€" * (ROW_BYTES // 3), "€" * (3000 - ROW_BYTES // 3)],
    }
    chosen = chance.choices(list(lines), k=12)
    data, rows, splitter, at = b"\n".join(chosen) + b"\n", [], Splitter(), 0
    while at < len(data):
        if rows and chance.random() < 0.1:
            splitter, size, at = Splitter(), at - rows[-1].offset + 1, rows[-1].offset
        else:
            size = chance.choice([1, 2, 7, 5000])
        extend(rows, splitter.add(Piece(Place(1, at), data[at : at + size])))
        at += size
    assert texts(rows) == [text for line in chosen for text in lines[line]]


@pytest.mark.parametrize("width", [0, 900])
def test_paging_either_way_gives_each_line_of_each_run_once(width):
    lines = [f"{n:{width}}" for n in range(1300)]
    first, second = ("\n".join(part).encode() for part in (lines[:700], lines[700:]))
    log = Log(Runs(first, b"", second, b""), "1")

    async def read():
        backward, forward, place, more = [], [], await log.end(), True
        while place:
            rows, place = await log.before(place)
            backward = rows + backward
        while more:
            rows, more = await log.after(forward[-1].place if forward else Place(1, 0))
            extend(forward, rows)
        return backward, forward

    assert [texts(rows) for rows in asyncio.run(read())] == [lines, lines]


def test_a_long_progress_bar_does_not_hide_the_lines_before_it():
    log = Log(Runs(b"start\n" + b"some%\r" * 50_000 + b"all%\ndone\n"), "1")
    rows, earlier = asyncio.run(log.before(asyncio.run(log.end())))
    assert (texts(rows), earlier) == (["start", "all%", "done"], None)


@pytest.mark.parametrize("size", [7, 50_000])
def test_a_search_is_plain_and_goes_on_where_it_stopped(size):
    hit = b"\x1b[31mError\x1b[0m (.*)"
    log = Log(Runs(b"error x\n" + (hit + b"\nother\n") * 250, b"y" * 2000 + hit + b"z" * 2000, size=size), "1")
    search, found = Search("ERROR (.*)", Place(1, 0)), []
    for count, is_complete in ((200, False), (51, True)):
        search = Search(search.text, search.place, search.line)
        asyncio.run(search.read(log.pieces(search.place)))
        assert (len(search.matches), search.is_complete) == (count, is_complete)
        found += [(match.place.run, match.line, match.text) for match in search.matches]
    assert found == [(1, line, "Error (.*)") for line in range(2, 502, 2)] + [(2, 1, "Error (.*)")]
