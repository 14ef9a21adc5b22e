"""A TCP relay on loopback that can mistreat what passes through it."""

import asyncio
from contextlib import contextmanager, suppress

_DELAY_SECONDS = 0.3


class Relay:
    def __init__(self, name, target_port):
        self.name = name
        self.target_port = target_port
        self.harmed = 0  # Pieces of data held, delayed or dropped, and connections reset.
        self.links = set()
        self._mode = None
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._torn = set()
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.reset()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def reset(self):
        self.harmed += len(self.links)
        _cut(self.links)

    @contextmanager
    def impaired(self, mode):
        """A "black-hole" delivers everything late, as a healed partition does. Also: "delay" and "drop-replies"."""
        self._mode = mode
        if mode == "black-hole":
            self._flowing.clear()
        try:
            yield
        finally:
            self._mode = None
            self._flowing.set()
            _cut(self._torn)  # TCP never delivers a stream with a gap in it.
            self._torn.clear()

    async def _serve(self, from_caller, to_caller):
        try:
            from_target, to_target = await asyncio.open_connection("127.0.0.1", self.target_port)
        except OSError:
            to_caller.transport.abort()
            return
        link, task = (to_caller, to_target), asyncio.current_task()
        self.links.add(link)
        self._tasks.add(task)
        if not self._server.is_serving():
            _cut([link])
        try:
            await asyncio.gather(
                self._carry(link, from_caller, to_target, replies=False),
                self._carry(link, from_target, to_caller, replies=True),
            )
        finally:
            self.links.discard(link)
            self._tasks.discard(task)

    async def _carry(self, link, reader, writer, replies):
        with suppress(OSError):
            while (data := await reader.read(2**18)) and not writer.is_closing():
                if self._mode == "black-hole":
                    self.harmed += 1
                elif self._mode == "delay":
                    self.harmed += 1
                    await asyncio.sleep(_DELAY_SECONDS)
                elif self._mode == "drop-replies" and replies:
                    self.harmed += 1
                    self._torn.add(link)
                    continue
                await self._flowing.wait()
                if not writer.is_closing():
                    writer.write(data)
                    await writer.drain()
        await self._flowing.wait()  # A black hole hides a hang-up too.
        writer.close()


def _cut(links):
    for link in links:
        for writer in link:
            writer.transport.abort()
