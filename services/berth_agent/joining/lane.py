"""One lane, for as long as its connection lasts."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from berth_agent.joining.membership import Identity
from berth_api.v1 import tunnel_pb2 as pb
from berth_api.v1.tunnel_pb2_grpc import TunnelServiceStub
from berth_core.errors import UnavailableError
from berth_runtime.rpc import pipes
from berth_runtime.rpc.channel_options import HEARTBEAT_SECONDS, bearing
from berth_runtime.rpc.issuing import certificate_digest
from berth_runtime.tasks import Background

ANSWER_SECONDS = 20.0

Connect = Callable[[], Awaitable[tuple[asyncio.StreamReader, asyncio.StreamWriter]]]


class OpenLane:
    def __init__(self, channel: grpc.aio.Channel, hello: pb.LaneHello, identity: Identity, connect: Connect) -> None:
        """`hello` lacks its signature. `connect` reaches the agent's own server."""
        self._stub = TunnelServiceStub(channel)
        self._hello = hello
        self._identity = identity
        self._connect = connect
        self._call: Any = self._stub.KeepLane(metadata=bearing(certificate_digest(identity.chain).hex()))
        self._challenge = b""
        self._certificates = asyncio.Queue[bytes]()
        self._welcomed = asyncio.Event()
        self._writing = asyncio.Lock()

    async def greet(self) -> pb.LaneWelcome:
        async with asyncio.timeout(ANSWER_SECONDS):
            self._challenge = (await self._read()).challenge
            await self._write(pb.KeepLaneRequest(hello=self._signed(self._identity)))
            answer = await self._read()
        if not answer.HasField("welcome"):
            raise UnavailableError("it sent no welcome")
        return answer.welcome

    async def listen(self, on_welcome: Callable[[pb.LaneWelcome], None]) -> None:
        """Carry the services' connections, until the lane ends with an error."""
        carrying = Background()
        if self._hello.lane == pb.LANE_BULK:
            carrying.start(self._beat())
        try:
            while True:
                message = await self._read()
                if message.HasField("ticket"):
                    carrying.start(self._carry(message.ticket))
                elif message.HasField("welcome"):
                    self._welcomed.set()
                    on_welcome(message.welcome)
                elif message.HasField("certificate"):
                    self._certificates.put_nowait(message.certificate)
        finally:
            self._welcomed.set()
            await carrying.finish(0)

    async def ask_for_certificate(self, public_key: bytes) -> bytes:
        async with asyncio.timeout(ANSWER_SECONDS):
            await self._write(pb.KeepLaneRequest(renewal_key=public_key))
            return await self._certificates.get()

    async def show(self, identity: Identity) -> None:
        """Move the lane to a new certificate, with no cut. The placement lane's move drops the old one."""
        hello = self._signed(identity)
        hello.certificate_digest = certificate_digest(identity.chain)
        self._welcomed.clear()
        async with asyncio.timeout(ANSWER_SECONDS):
            await self._write(pb.KeepLaneRequest(hello=hello))
            await self._welcomed.wait()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._write(pb.KeepLaneRequest())

    def _signed(self, identity: Identity) -> pb.LaneHello:
        hello = pb.LaneHello(signature=identity.sign(self._challenge))
        hello.MergeFrom(self._hello)
        return hello

    async def _read(self) -> pb.KeepLaneResponse:
        message = await self._call.read()
        if not isinstance(message, pb.KeepLaneResponse):
            raise UnavailableError("it closed the lane")
        return message

    async def _write(self, message: pb.KeepLaneRequest) -> None:
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):  # The next read tells why.
            async with self._writing:
                await self._call.write(message)

    async def _carry(self, ticket: str) -> None:
        call: Any = self._stub.Carry(metadata=bearing(ticket))

        async def receive() -> bytes:
            message = await call.read()
            return b"" if message is grpc.aio.EOF else bytes(message.data)

        try:
            # The service sees its connection close, and makes another.
            with contextlib.suppress(OSError, asyncio.InvalidStateError, grpc.aio.AioRpcError):
                reader, writer = await self._connect()
                await pipes.join(reader, writer, receive, lambda data: call.write(pb.CarryRequest(data=data)))
                # Cancelling at once could lose the last bytes, which may be a call's answer.
                async with asyncio.timeout(ANSWER_SECONDS):
                    await call.done_writing()
                    await call.code()
        finally:
            call.cancel()
