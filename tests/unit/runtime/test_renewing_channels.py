"""Channels and ports take new credentials while they are in use."""

import asyncio
import contextlib
import gc
import weakref

import grpc
import pytest
import uvloop

from berth_runtime.rpc.renewing import RenewingChannel


@contextlib.asynccontextmanager
async def serving(name):
    async def say(request, context):
        if request == b"never":
            await asyncio.Event().wait()
        return name + dict(context.invocation_metadata())["authorization"].encode()

    async def echo(requests, context):
        async for _ in requests:
            yield name

    methods = {"say": grpc.unary_unary_rpc_method_handler(say), "echo": grpc.stream_stream_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("t", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield server, f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


def renewing(*addresses):
    left, made = iter(addresses), weakref.WeakSet()

    def connect():
        made.add(channel := grpc.aio.insecure_channel(next(left)))
        return channel

    return RenewingChannel(connect, "t"), made


def test_a_connection_that_is_up_is_kept_until_it_is_lost():
    async def scenario():
        async with serving(b"old ") as (old, first), serving(b"new ") as (_, second):
            channel, made = renewing(first, second)
            say, stream = channel.unary_unary("/t/say"), channel.stream_stream("/t/echo")()
            assert await say(b"") == b"old Bearer t"
            channel.renew()
            channel.renew()
            await stream.write(b"")
            assert (await stream.read(), await say(b"")) == (b"old ", b"old Bearer t")
            await old.stop(None)
            while len(made) < 2 and channel.get_state() is grpc.ChannelConnectivity.READY:
                await asyncio.sleep(0.01)
            with contextlib.suppress(grpc.aio.AioRpcError):
                await say(b"", wait_for_ready=True)
            assert await say(b"") == b"new Bearer t"
            await channel.close()

    uvloop.run(asyncio.wait_for(scenario(), 30))


@pytest.mark.parametrize("is_up", [True, False])
def test_calls_left_on_a_replaced_channel_end_as_unavailable_and_the_channel_is_freed(is_up):
    async def read_all(stream):
        return [message async for message in stream]

    async def ends(channel):
        say, echo = channel.unary_unary("/t/say"), channel.stream_stream("/t/echo")
        steps = [say(b"never", wait_for_ready=True), echo(wait_for_ready=True).read()]
        steps += [read_all(echo(wait_for_ready=True)), *([] if is_up else [echo(wait_for_ready=True).write(b"")])]
        steps += [] if is_up else [echo(wait_for_ready=True).wait_for_connection()]
        tasks = [asyncio.ensure_future(step) for step in steps]
        stopped = asyncio.ensure_future(say(b"never", wait_for_ready=True))
        await (say(b"") if is_up else asyncio.sleep(0.01))
        channel.renew(now=True)
        stopped.cancel()
        errors = await asyncio.gather(*tasks, stopped, return_exceptions=True)
        assert stopped.cancelled()
        assert await say(b"") == b"new Bearer t"
        return {error.code() for error in errors[:-1]}

    async def scenario():
        async with serving(b"old ") as (_, first), serving(b"new ") as (_, second):
            channel, made = renewing(first if is_up else "unix:/dev/null", second)
            assert await ends(channel) == {grpc.StatusCode.UNAVAILABLE}
            while gc.collect() or len(made) > 1:
                await asyncio.sleep(0.01)
            await channel.close()

    uvloop.run(asyncio.wait_for(scenario(), 30))
