"""The relay's faults are what they claim to be."""

import asyncio
import random
from contextlib import AsyncExitStack
from types import SimpleNamespace

from tests.faults.rig.member import Member, until
from tests.faults.rig.nemesis import network
from tests.faults.rig.nemesis.turn import Turn
from tests.faults.rig.relay import Relay


def through_a_relay(scenario):
    """Run `scenario(relay, reader, writer, heard)` against an echo server."""
    heard = bytearray()

    async def echo(reader, writer):
        while data := await reader.read(100):
            heard.extend(data)
            writer.write(data)
        writer.close()

    async def main():
        server = await asyncio.start_server(echo, "127.0.0.1", 0)
        async with asyncio.timeout(30), server, Relay("echo", server.sockets[0].getsockname()[1]) as relay:
            reader, writer = await asyncio.open_connection("127.0.0.1", relay.port)
            assert await until(lambda: relay.links, 20)
            await scenario(relay, reader, writer, heard)
            writer.close()

    asyncio.run(main())


def test_a_black_hole_delivers_a_request_after_its_sender_has_gone():
    async def scenario(relay, reader, writer, heard):
        with relay.impaired("black-hole"):
            writer.write(b"late")
            writer.close()
            assert await until(lambda: relay.harmed, 20)
            assert heard == b""
        assert await until(lambda: heard == b"late", 20)

    through_a_relay(scenario)


def test_a_dropped_reply_never_arrives_although_its_request_did():
    async def scenario(relay, reader, writer, heard):
        with relay.impaired("drop-replies"):
            writer.write(b"done")
            assert await until(lambda: relay.harmed, 20)
        assert (heard, await reader.read()) == (b"done", b"")

    through_a_relay(scenario)


def test_a_reset_ends_the_connection():
    async def scenario(relay, reader, writer, heard):
        relay.reset()
        assert (await reader.read(), relay.harmed) == (b"", 1)

    through_a_relay(scenario)


def test_a_partition_holds_what_goes_to_some_peers_and_not_what_goes_to_the_rest():
    hub, *peers = (Member(name, "commit", 0) for name in ("hub", "a", "b", "c"))
    hub.listening, hub.process = True, SimpleNamespace(poll=lambda: None)
    fleet, heard = SimpleNamespace(members=[hub], relays={}), set()

    async def listen(reader, writer):
        heard.add((await reader.read(1)).decode())
        writer.close()

    async def main():
        server = await asyncio.start_server(listen, "127.0.0.1", 0)
        async with asyncio.timeout(30), server, AsyncExitStack() as stack:
            writers = {}
            for peer in peers:
                relay = await stack.enter_async_context(Relay(peer.name, server.sockets[0].getsockname()[1]))
                fleet.relays[hub, peer] = relay
                _, writers[peer.name] = await asyncio.open_connection("127.0.0.1", relay.port)
                assert await until(lambda relay=relay: relay.links, 20)
            fault = asyncio.create_task(network.KINDS["partition"].deal(Turn(fleet, None, random.Random(1), 60, set())))
            await asyncio.sleep(0)
            for name, writer in writers.items():
                writer.write(name.encode())
                writer.close()
            assert await until(lambda: len(heard) + sum(each.harmed for each in fleet.relays.values()) == 3, 20)
            assert 0 < len(heard) < 3
            fault.cancel()
            assert await until(lambda: heard == {"a", "b", "c"}, 20)

    asyncio.run(main())
