"""The relay's faults are what they claim to be."""

import asyncio

from tests.faults.rig.fleet import until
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
