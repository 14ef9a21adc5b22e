"""How the output of a group's members is laid out."""

import random
import sys

from berth import LogChunk
from berth.cli.jobs.views.log_writer import LogWriter


def chunk(index, data):
    return LogChunk(data=data, job_id="7", index=index, run=1, cursor="")


def test_a_bar_shows_as_it_is_drawn_and_makes_way_for_other_lines(capsysbinary):
    writer = LogWriter()
    for index, data, shown in [
        (0, b"\r10%", b"[0] \r[0] 10%"),
        (1, b"half a ", b""),
        (0, b"\r20%", b"\r[0] 20%"),
        (1, b"line\n", b"\n[1] half a line\n"),
        (0, b" done\n", b"[0] \r[0] 20% done\n"),
        (1, b"1/2\r", b"[1] 1/2\r"),
        (1, b"2/2\r", b"[1] 2/2\r"),
    ]:
        writer.write(chunk(index, data))
        assert capsysbinary.readouterr().out == shown
    writer.finish()
    assert capsysbinary.readouterr().out == b"\n"


def test_on_a_terminal_bars_take_turns_on_one_line(capsysbinary, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    writer = LogWriter()
    for index in (0, 1):
        writer.write(chunk(index, b"\r5%"))
    assert capsysbinary.readouterr().out == b"[0] \r[0] 5%\r\x1b[K[1] \r[1] 5%"


def test_one_members_output_is_the_same_however_it_is_cut(capsysbinary):
    def written(pieces):
        writer = LogWriter()
        for piece in pieces:
            writer.write(chunk(3, piece))
        writer.finish()
        return capsysbinary.readouterr().out

    generator = random.Random(1)
    for _ in range(300):
        text = bytes(generator.choices(b"ab\r\n", k=20))
        cuts = [0, *sorted(generator.sample(range(1, 20), 8)), 20]
        whole = written([text])
        assert written(map(text.__getitem__, map(slice, cuts, cuts[1:]))) == whole
        assert whole.replace(b"[3] ", b"") == text.removesuffix(b"\n") + b"\n"
