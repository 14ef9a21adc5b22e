import asyncio
import random

import grpc
import pytest

from berth_api.v1.cluster_agent_pb2 import ReadRunLogRequest, ReadRunLogResponse
from berth_runtime.turns import served_user
from berth_submit import stream_pieces
from berth_submit.log_relay import LogRelay, LogRelays

PIECE = 256 * 1024


class Agent:
    """Keeps one run's log, as a node does. `gap` is a span of it that was not kept."""

    def __init__(self, log=b"", gap=range(0)):
        self.log, self.gap, self.has_ended, self.calls = log, gap, False, set()

    def ReadRunLog(self, request):
        return Call(self, request)


class Call:
    def __init__(self, agent, request):
        self._agent, self._offset, self._follow = agent, request.offset, request.follow
        agent.calls.add(self)

    def cancel(self):
        self._agent.calls.discard(self)

    async def read(self):
        agent, at = self._agent, self._offset
        while self._follow and not agent.has_ended and at == len(agent.log):
            await asyncio.sleep(0)
        assert self in agent.calls
        if at in agent.gap:
            self._offset = agent.gap.stop
            return ReadRunLogResponse(data=note(agent.gap.stop - at))
        data = agent.log[at : min(at + PIECE, agent.gap.start) if at < agent.gap.start else at + PIECE]
        self._offset += len(data)
        return ReadRunLogResponse(data=data) if data else grpc.aio.EOF


def note(count):
    return f"\n[berth: {count:,} bytes of this log were not kept]\n".encode()


async def copy(relays, agent, send, follow=False, user="ann"):
    served_user.set(user)
    with relays.piece_size.counting_stream():
        await LogRelay(relays).copy(agent, ReadRunLogRequest(follow=follow), send)


async def read_all(relays, agent, **options):
    pieces = []

    async def send(data, _):
        pieces.append(data)

    await copy(relays, agent, send, **options)
    return b"".join(pieces)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("seed", range(5))
def test_a_client_gets_each_byte_once_however_it_stalls_and_the_run_writes(seed, monkeypatch):
    monkeypatch.setattr(stream_pieces, "_STALL_SECONDS", 0.001)

    async def scenario():
        chance, agent, received = random.Random(seed), Agent(), bytearray()

        async def send(data, end):
            received.extend(data)
            assert end == len(received)
            await asyncio.sleep(chance.choice([0, 0, 0.003]))

        reader = asyncio.create_task(copy(LogRelays(), agent, send, follow=True))
        for _ in range(20):
            agent.log += chance.randbytes(chance.choice([1, 5000, 100_000, 700_000]))
            await asyncio.sleep(chance.choice([0, 0.005]))
        agent.has_ended = True
        await reader
        assert received == agent.log
        assert not agent.calls

    asyncio.run(scenario())


@pytest.mark.parametrize("backlog", [b"", b"x" * 2**21], ids=["caught up", "behind"])
def test_a_stalled_client_keeps_no_call_to_the_agent_and_holds_up_nobody(backlog):
    async def scenario():
        relays, agent, stalled = LogRelays(), Agent(backlog), []

        async def stall(data, _):
            stalled.append(data)
            await asyncio.Event().wait()

        readers = [asyncio.create_task(copy(relays, agent, stall, follow=True)) for _ in range(200)]
        await until(lambda: len(agent.calls) == 200 or len(stalled) == 200)
        agent.log += b"y" * 30_000
        await until(lambda: len(stalled) == 200 and not agent.calls)
        assert sum(map(len, stalled)) <= 8 * 2**20
        assert await read_all(relays, agent) == await read_all(relays, agent, user="bob") == agent.log
        assert not any(reader.done() for reader in readers)

    asyncio.run(scenario())


def test_the_output_after_a_gap_comes_once():
    head, tail = bytes(16 * 2**20), random.Random(0).randbytes(6 * 2**20)
    agent = Agent(head + bytes(2**20) + tail, gap=range(len(head), len(head) + 2**20))
    assert asyncio.run(read_all(LogRelays(), agent)) == head + note(2**20) + tail


def test_a_jobs_own_words_about_a_gap_skip_nothing():
    agent = Agent(note(1000))

    async def scenario():
        ends = []

        async def send(_, end):
            ends.append(end)

        await copy(LogRelays(), agent, send)
        return ends

    assert asyncio.run(scenario()) == [len(agent.log)]
