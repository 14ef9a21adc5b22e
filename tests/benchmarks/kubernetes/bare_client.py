"""Posts ready-made requests over kept connections and ignores what the replies say, so it costs next to nothing."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import uvloop

from tests.benchmarks.figures import WrongResultError
from tests.support.kubernetes.api import Api

IN_FLIGHT = 64

Chain = Sequence[bytes]  # Requests that go one after another.


def encode_post(api: Api, path: str, body: dict) -> bytes:
    content = json.dumps(body, separators=(",", ":"))
    return (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {api.token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}"
    ).encode()


@contextmanager
def connected(api: Api) -> Iterator[Callable[[Sequence[Chain]], None]]:
    """Yield a function that sends. The handshakes come first, so that they are not timed."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        links = [runner.run(asyncio.open_connection("127.0.0.1", api.port, ssl=api.tls)) for _ in range(IN_FLIGHT)]

        async def send(waiting: Iterator[Chain]) -> None:
            await asyncio.gather(*(_work(*link, waiting) for link in links))

        try:
            yield lambda chains: runner.run(send(iter(chains)))
        finally:
            for _, writer in links:
                writer.transport.abort()


async def _work(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, waiting: Iterator[Chain]) -> None:
    for chain in waiting:
        for request in chain:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await _read_body(reader, head)
            if not head.startswith(b"HTTP/1.1 201"):
                raise WrongResultError(f"the API server refused the bare client: {body.decode()}")


async def _read_body(reader: asyncio.StreamReader, head: bytes) -> bytes:
    _, has_length, rest = head.partition(b"\r\nContent-Length: ")
    if has_length:
        return await reader.readexactly(int(rest.partition(b"\r\n")[0]))
    # Chunked. JSON holds no raw line break, so this can only be the last chunk.
    return await reader.readuntil(b"\r\n0\r\n\r\n")
