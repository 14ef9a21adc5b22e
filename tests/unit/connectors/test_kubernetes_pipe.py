"""Exec can lose bytes and report success, which a real kubelet does too seldom to test."""

import asyncio
import contextlib
import hashlib

import pytest

from berth_connectors.kubernetes.client.exec import STDOUT
from berth_connectors.kubernetes.files import pipe
from berth_core.errors import UnavailableError

SENT, ANSWER = b"question" * 100, b"answer" * 400_000


def whole(data):
    return data


def converse(monkeypatch, inward=whole, outward=whole):
    class Process:
        def __init__(self, end):
            self.end, self.input = end, asyncio.Queue()
            self.write = self.input.put

        async def output(self):
            sums = (hashlib.sha256(each).hexdigest() for each in (inward(await self.input.get()), ANSWER))
            stream = outward(ANSWER + f"{''.join(sums)}  0{self.end}".encode())
            for start in range(0, len(stream), 32_000):
                yield STDOUT, stream[start : start + 32_000]

    async def pieces():
        yield SENT

    async def sink(data):
        received.extend(data)

    received = bytearray()
    monkeypatch.setattr(pipe, "exec_in", lambda *words, **_: contextlib.nullcontext(Process(words[-1][-1])))
    problem = asyncio.run(pipe.Pipe(None, None, "box").run("cat", pipe.Feed(len(SENT), pieces()), sink))
    return problem, received


def test_the_output_arrives_without_its_trailer(monkeypatch):
    assert converse(monkeypatch) == ("", ANSWER)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: data[:200], lambda data: data[:9] + data[10:], lambda data: b"!" + data[1:]],
)
@pytest.mark.parametrize("direction", ["inward", "outward"])
def test_bytes_that_are_lost_or_changed_are_noticed(monkeypatch, direction, damage):
    with pytest.raises(UnavailableError, match="whole"):
        converse(monkeypatch, **{direction: damage})
