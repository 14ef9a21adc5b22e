"""Calls to an agent on an open stream, between a real client and server."""

import asyncio
import contextlib

import grpc
import pytest

from berth_agent.exchange import serve_exchange
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1 import cluster_agent_pb2_grpc as pb_grpc
from berth_core.errors import UnavailableError
from berth_runtime.rpc.exchange import Exchange

PATIENCE = 60


class OldAgent(pb_grpc.ClusterAgentServiceServicer):
    """Its answers say which way they came."""

    def __init__(self):
        self.held, self.release = asyncio.Event(), asyncio.Event()

    async def Exchange(self, requests, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")

    async def Reserve(self, request, context):
        if request.pool == "broken":
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the cache is stale")
        if request.pool == "stalled":
            await self.release.wait()
        return pb.ReserveResponse(uids=["call", request.pool])


class Agent(OldAgent):
    async def Exchange(self, requests, context):
        await serve_exchange(requests, context, self.answer)

    async def answer(self, request):
        pool = request.reserve.pool
        if pool == "broken":
            raise UnavailableError("the cache is stale")
        if pool in ("slow", "stalled"):
            self.held.set()
            await self.release.wait()
        return pb.ExchangeResponse(reserve=pb.ReserveResponse(uids=["stream", pool]))


@contextlib.asynccontextmanager
async def connected(kind=Agent):
    server, agent = grpc.aio.server(), kind()
    pb_grpc.add_ClusterAgentServiceServicer_to_server(agent, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            exchange = Exchange(channel)

            async def ask(pool, timeout=PATIENCE):
                return tuple((await exchange.reserve(pb.ReserveRequest(pool=pool), timeout)).uids)

            async with asyncio.timeout(PATIENCE):
                while kind is Agent and await ask("first") != ("stream", "first"):
                    pass
            yield agent, ask
    finally:
        agent.release.set()
        await server.stop(None)


def test_a_slow_call_holds_up_no_other_and_each_gets_its_own_answer():
    async def scenario():
        async with connected() as (agent, ask):
            slow = asyncio.create_task(ask("slow"))
            await agent.held.wait()
            pools = list(map(str, range(20)))
            assert await asyncio.gather(*map(ask, pools)) == [("stream", pool) for pool in pools]
            agent.release.set()
            assert await slow == ("stream", "slow")

    asyncio.run(scenario())


def test_an_older_agent_is_asked_by_calls():
    async def scenario():
        async with connected(OldAgent) as (_, ask):
            assert {await ask("main") for _ in range(10)} == {("call", "main")}

    asyncio.run(scenario())


def test_a_failure_has_the_status_of_the_call_and_leaves_the_stream_open():
    async def scenario():
        async with connected() as (_, ask):
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await ask("broken")
            assert (caught.value.code(), caught.value.details()) == (grpc.StatusCode.UNAVAILABLE, "the cache is stale")
            assert await ask("main") == ("stream", "main")

    asyncio.run(scenario())


def test_a_call_that_is_not_answered_in_time_fails_and_the_rest_of_its_stream_is_asked_again():
    async def scenario():
        async with connected() as (agent, ask):
            other = asyncio.create_task(ask("slow"))
            await agent.held.wait()
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await ask("stalled", 0.05)
            assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
            assert await other == ("call", "slow")

    asyncio.run(scenario())


def test_a_call_whose_time_is_up_is_not_asked_again():
    async def scenario():
        async with connected() as (_, ask):
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await ask("slow", 0.01)  # As a call of its own, it would be answered at once.
            assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED

    for _ in range(30):
        asyncio.run(scenario())


def test_a_caller_that_leaves_loses_no_answer_of_another():
    async def scenario():
        async with connected() as (agent, ask):
            leaving, staying = asyncio.create_task(ask("slow")), asyncio.create_task(ask("slow"))
            await agent.held.wait()
            leaving.cancel()
            with pytest.raises(asyncio.CancelledError):
                await leaving
            agent.release.set()
            assert (await staying)[1] == "slow"

    asyncio.run(scenario())
