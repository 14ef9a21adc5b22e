"""A TCP relay on loopback that delivers everything a fixed time late, as a long cable does."""

import asyncio
import threading
from contextlib import suppress


class LongLink:
    """`round_trip`, in seconds, may be changed while it is in use."""

    def __init__(self, target, round_trip):
        self.round_trip = round_trip
        self._target = target.rsplit(":", 1)
        self._listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._listening.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    async def _run(self):
        self._loop, self._closed = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self._listening.set()
        await self._closed.wait()
        server.close()

    async def _serve(self, from_caller, to_caller):
        writers = [to_caller]
        with suppress(OSError, asyncio.CancelledError):
            from_target, to_target = await asyncio.open_connection(*self._target)
            writers.append(to_target)
            await asyncio.gather(self._carry(from_caller, to_target), self._carry(from_target, to_caller))
        for writer in writers:
            writer.transport.abort()

    async def _carry(self, reader, writer):
        under_way = asyncio.Queue()

        async def take():
            while True:
                data = b""
                with suppress(OSError):
                    data = await reader.read(2**18)
                under_way.put_nowait((self._loop.time() + self.round_trip / 2, data))
                if not data:
                    return

        async def deliver():
            while not writer.is_closing():
                due, data = await under_way.get()
                await asyncio.sleep(due - self._loop.time())
                if not data:
                    writer.close()
                elif not writer.is_closing():
                    writer.write(data)

        await asyncio.gather(take(), deliver())
