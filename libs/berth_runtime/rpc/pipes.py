"""Carries the bytes of a socket over a stream of messages, as both ends of a tunnel do."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

MAX_FRAME_BYTES = 2**20
# The `limit` to open the socket with. A reader holds up to twice this while a send is under way, and that is one frame.
READER_LIMIT = MAX_FRAME_BYTES // 2
_FLUSH_SECONDS = 10.0


async def join(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    receive: Callable[[], Awaitable[bytes]],
    send: Callable[[bytes], Awaitable[object]],
) -> None:
    """Copy both ways until either side ends, then close the socket. `receive` gives b"" at the end of its stream.

    Neither way reads until its last write is taken, so a slow reader slows the writer at the far end. A broken socket
    is an end like any other; what else `receive` or `send` raises is passed on.
    """

    async def outward() -> None:
        while data := await reader.read(MAX_FRAME_BYTES):
            await send(data)

    async def inward() -> None:
        while data := await receive():
            if writer.is_closing():
                return
            writer.write(data)
            await writer.drain()
        if writer.transport.get_write_buffer_size():  # The last bytes may be a call's answer.
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), _FLUSH_SECONDS)

    ways = [asyncio.create_task(outward()), asyncio.create_task(inward())]
    try:
        done, _ = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        with contextlib.suppress(OSError):
            done.pop().result()
    finally:
        # Closing would wait for ever for a peer that has stopped reading.
        writer.transport.abort()
        for way in ways:
            way.cancel()
        await asyncio.gather(*ways, return_exceptions=True)
