"""The agent's end and Submit's end of the relay, joined by real gRPC."""

import asyncio
import contextlib
import errno

import grpc
import pytest

from berth_agent.ledger_binding import LedgerBinding
from berth_agent.store_relay import StoreRelay
from berth_api.v1.files_pb2 import WriteChunkRequest
from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, DescribeRunFiles, RunArchives
from berth_api.v1.store_relay_pb2_grpc import add_StoreRelayServiceServicer_to_server
from berth_core.errors import UnavailableError
from berth_runtime.blobs.interface import StoreFullError
from berth_submit.files.relay import serve_agent


def read(digest="d", uid="run"):
    return CallStoreRequest(uid=uid, read_digest=digest)


def saying(word):
    async def answer(cluster, call):
        return CallStoreResponse(data=word)

    return answer


class Rig:
    def __init__(self, folder, seconds):
        self.binding = LedgerBinding(folder)
        self.binding.bind("ours")
        self.relay = StoreRelay(self.binding, seconds)
        self.submits = []

    def dial(self, answer, ledger="ours"):
        async def ledger_id():
            return ledger

        serving = serve_agent("east", self.channel, ledger_id, answer, asyncio.Semaphore(64))
        self.submits.append(asyncio.create_task(serving))
        return self.submits[-1]

    async def connect(self, answer, ledger="ours"):
        before = len(self.relay._streams)
        submit = self.dial(answer, ledger)
        while len(self.relay._streams) == before:
            await asyncio.sleep(0.005)
        return submit


@pytest.fixture
def play(tmp_path):
    async def run(scenario, seconds, serves):
        rig, server = Rig(tmp_path, seconds), grpc.aio.server()
        if serves:
            add_StoreRelayServiceServicer_to_server(rig.relay, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as rig.channel, asyncio.timeout(60):
                await scenario(rig)
                for submit in rig.submits:
                    submit.cancel()
                await asyncio.gather(*rig.submits, return_exceptions=True)
        finally:
            await server.stop(None)

    return lambda scenario, seconds=60, serves=True: asyncio.run(run(scenario, seconds, serves))


def test_each_call_gets_its_own_answer_even_if_others_are_given_up_in_mid_flight(play):
    async def echo(cluster, call):
        await asyncio.sleep(0.001 * (call.job_id % 5))
        return CallStoreResponse(data=call.write.data, upload=cluster)

    async def scenario(rig):
        await rig.connect(echo)
        chunks = [bytes([n]) * 2**20 for n in range(60)]
        requests = [
            CallStoreRequest(job_id=n, uid=str(n % 7), write=WriteChunkRequest(data=data))
            for n, data in enumerate(chunks)
        ]
        calls = [asyncio.create_task(rig.relay.call(request)) for request in requests]
        for call in calls[::3]:
            await asyncio.sleep(0)
            call.cancel()
        for n in set(range(60)) - set(range(0, 60, 3)):
            assert await calls[n] == CallStoreResponse(data=chunks[n], upload="east")

    play(scenario)


def test_calls_go_in_turn_to_the_submits_of_the_ledger_that_the_agent_serves(play):
    async def scenario(rig):
        await rig.connect(saying(b"stranger"), "theirs")
        with pytest.raises(UnavailableError, match="no Submit service"):
            await rig.relay.call(read())
        await rig.connect(saying(b"a"))
        await rig.connect(saying(b"b"))
        assert [(await rig.relay.call(read())).data for _ in range(4)] == [b"a", b"b", b"a", b"b"]
        rig.binding.bind("theirs")
        assert (await rig.relay.call(read())).data == b"stranger"

    play(scenario)


def test_a_stalled_submit_gets_no_more_calls_and_those_that_it_has_fail_when_it_goes(play):
    async def scenario(rig):
        asked = asyncio.Event()

        async def stall(cluster, call):
            asked.set()
            await asyncio.Event().wait()

        stalled = await rig.connect(stall)
        stuck = asyncio.create_task(rig.relay.call(read()))
        await asked.wait()
        await rig.connect(saying(b"well"))
        assert {(await rig.relay.call(read())).data for _ in range(4)} == {b"well"}
        stalled.cancel()
        with pytest.raises(UnavailableError, match="lost contact"):
            await stuck

    play(scenario)


def test_a_call_with_no_answer_times_out(play):
    async def scenario(rig):
        await rig.connect(lambda cluster, call: asyncio.Event().wait())
        with pytest.raises(UnavailableError, match="no answer in time"):
            await rig.relay.call(read())

    play(scenario, seconds=0.05)


def test_an_answer_restarts_the_clocks_of_the_calls_behind_it_and_of_no_other(play):
    async def scenario(rig):
        arrived = asyncio.Queue()

        async def answer(cluster, call):
            arrived.put_nowait(allowed := asyncio.Event())
            await allowed.wait()
            return CallStoreResponse()

        await rig.connect(answer)
        calls = [(asyncio.create_task(rig.relay.call(read())), await arrived.get()) for _ in range(3)]
        ahead, _, behind = rig.relay._streams[0].clocks.values()
        ends = ahead.when(), behind.when()
        calls[1][1].set()
        await calls[1][0]
        assert ahead.when() == ends[0]
        assert behind.when() > ends[1]
        for call, allowed in calls:
            allowed.set()
            await call

    play(scenario)


def test_a_run_with_much_to_fetch_holds_up_another_by_one_chunk_and_small_calls_not_at_all(play):
    async def scenario(rig):
        arrived, allowed = asyncio.Queue(), asyncio.Semaphore(0)

        async def answer(cluster, call):
            if call.read_digest:
                arrived.put_nowait(call.uid)
                await allowed.acquire()
            return CallStoreResponse(upload="u")

        await rig.connect(answer)
        calls = [asyncio.create_task(rig.relay.call(read(uid=uid))) for uid in ["large"] * 100 + ["small"]]
        assert [await arrived.get() for _ in range(16)] == ["large"] * 16
        assert (await rig.relay.call(CallStoreRequest(uid="third", describe=DescribeRunFiles()))).upload == "u"
        assert arrived.empty()
        allowed.release()
        allowed.release()
        assert {await arrived.get() for _ in range(2)} == {"large", "small"}
        for call in calls:
            call.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(*calls)

    play(scenario)


@pytest.mark.parametrize(
    ("error", "text", "refused"),
    [
        (StoreFullError("no room"), "the store is full", True),
        (UnavailableError("out of reach"), "out of reach", False),
        (KeyError("private"), "a fault of its own", False),
        (OSError(errno.ENOSPC, "No space left on device"), "disk is full", False),
    ],
)
def test_a_call_that_fails_is_answered_with_its_problem(play, error, text, refused):
    async def fail(cluster, call):
        raise error

    async def scenario(rig):
        await rig.connect(fail)
        answer = await rig.relay.call(read())
        assert text in answer.problem
        assert answer.refused is refused

    play(scenario)


def test_a_chunk_that_is_too_large_is_refused_by_the_agent(play):
    async def scenario(rig):
        await rig.connect(saying(b"stored"))
        assert (await rig.relay.call(CallStoreRequest(write=WriteChunkRequest(data=bytes(3 * 2**20))))).refused

    play(scenario)


def test_an_agent_without_the_stream_is_not_worth_dialling_again_at_once(play):
    async def scenario(rig):
        assert [await rig.dial(saying(b"")) for _ in range(5)] == [False] * 5

    play(scenario, serves=False)


def test_a_sweep_that_waits_to_record_its_results_keeps_no_other_run_from_starting(play):
    async def scenario(rig):
        checked = asyncio.Event()

        async def answer(cluster, call):
            if call.HasField("record"):
                await checked.wait()
            return CallStoreResponse(upload="u")

        await rig.connect(answer)
        calls = [CallStoreRequest(uid=str(n), record=RunArchives(results="d")) for n in range(100)]
        calls.append(CallStoreRequest(uid="other", describe=DescribeRunFiles()))
        *sweep, other = [asyncio.create_task(rig.relay.call(call)) for call in calls]
        assert (await other).upload == "u"
        checked.set()
        await asyncio.gather(*sweep)

    play(scenario)
