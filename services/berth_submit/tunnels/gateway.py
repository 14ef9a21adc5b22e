"""The port at which services reach joined agents, by HTTP CONNECT. It only carries bytes: the agent checks callers."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from berth_api.v1.tunnel_pb2 import KeepLaneResponse
from berth_core.errors import UnavailableError
from berth_runtime.rpc import pipes
from berth_runtime.rpc.addresses import dialable, is_loopback
from berth_runtime.rpc.discovery import Members
from berth_runtime.rpc.tunnels import target

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128  # On one lane, with those that wait for their tickets to be used.
_MAX_UNROUTED = 512  # Connections that have yet to say where they go.
_REQUEST_SECONDS = 5.0
_TICKET_SECONDS = 10.0
_WILDCARDS = ("0.0.0.0", "::")


@dataclass(eq=False)
class Lane:
    cluster: str
    kind: int
    outbox: asyncio.Queue[KeepLaneResponse] = field(default_factory=lambda: asyncio.Queue(MAX_CONNECTIONS))
    connections: set["Connection"] = field(default_factory=set)


@dataclass(eq=False)
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    taken: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def carry(self, receive: Callable[[], Awaitable[bytes]], send: Callable[[bytes], Awaitable[object]]) -> None:
        self.taken.set()
        try:
            if not self.writer.is_closing():
                self.writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await pipes.join(self.reader, self.writer, receive, send)
        finally:
            self.end()

    def end(self) -> None:
        self.writer.transport.abort()
        self.taken.set()
        self.ended.set()


class Gateway:
    def __init__(self, listen: str | None, samplers: Members[str]) -> None:
        self._listen = listen
        self._samplers = samplers
        self._opening = asyncio.Lock()
        self._server: asyncio.Server | None = None
        self._address = self._problem = ""
        self._lanes: dict[str, Lane] = {}  # By target.
        self._tickets: dict[str, Connection] = {}
        self._unrouted: dict[asyncio.StreamWriter, None] = {}  # Oldest first.

    async def open(self) -> str:
        """Return the address for other services. The port is closed until this is first called."""
        async with self._opening:
            if not self._address:
                try:
                    await self._bind()
                except OSError as error:
                    problem = (
                        f"this Submit cannot open its gateway on {self._listen or 'a free port'}: "
                        f"{error.strerror or error}. Give it another address in services.gatewayListen."
                    )
                    if problem != self._problem:
                        log.error("%s", problem)
                    self._problem = problem
                    raise UnavailableError(problem) from None
        return self._address

    async def _bind(self) -> None:
        host, _, port = (self._listen or ":0").rpartition(":")
        host = host.strip("[]")
        told = self._own_host() if not host or host in _WILDCARDS else host
        # A listener on "::" takes no IPv4, so a wildcard is that of the family which the others are told.
        bound = _WILDCARDS[":" in told] if host in _WILDCARDS else told
        self._server = await asyncio.start_server(self._accept, bound, int(port), limit=pipes.READER_LIMIT)
        self._address = f"{f'[{told}]' if ':' in told else told}:{self._server.sockets[0].getsockname()[1]}"
        log.info("the gateway to joined clusters is at %s", self._address)

    def _own_host(self) -> str:
        if not self._samplers.now:
            raise OSError("services.sampler leads to no address")
        host, _, port = min(map(dialable, self._samplers.now), key=is_loopback).rpartition(":")
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host.strip("[]"), int(port)))  # It picks a route, and sends nothing.
            return str(probe.getsockname()[0])

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in list(self._unrouted):
            writer.transport.abort()

    @contextlib.contextmanager
    def leading_to(self, lane: Lane) -> Iterator[None]:
        """Lead connections to this lane for the length of the block, and then end them."""
        name = target(lane.cluster, lane.kind)
        self._lanes[name] = lane
        try:
            yield
        finally:
            if self._lanes.get(name) is lane:
                del self._lanes[name]
            for connection in lane.connections:
                connection.end()

    def redeem(self, ticket: str) -> Connection | None:
        return self._tickets.pop(ticket, None)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            lane = self._lanes.get(await self._read_target(reader, writer))
            if lane and len(lane.connections) < MAX_CONNECTIONS and not lane.outbox.full():
                await self._offer(lane, Connection(reader, writer))
            if not writer.is_closing():
                writer.write(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")

    async def _read_target(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str:
        if len(self._unrouted) >= _MAX_UNROUTED:  # A service asks at once, so the oldest is the least likely to be one.
            self._unrouted.pop(oldest := next(iter(self._unrouted)))
            oldest.transport.abort()
        self._unrouted[writer] = None
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                method, name, _ = (await reader.readuntil(b"\r\n\r\n")).split(b" ", 2)
            return name.decode() if method == b"CONNECT" else ""
        except (OSError, EOFError, ValueError, asyncio.LimitOverrunError):
            return ""
        finally:
            self._unrouted.pop(writer, None)

    async def _offer(self, lane: Lane, connection: Connection) -> None:
        ticket = secrets.token_urlsafe(32)
        self._tickets[ticket] = connection
        lane.connections.add(connection)
        lane.outbox.put_nowait(KeepLaneResponse(ticket=ticket))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICKET_SECONDS):
                    await connection.taken.wait()
            if self.redeem(ticket) is None:
                await connection.ended.wait()
        finally:
            lane.connections.discard(connection)
