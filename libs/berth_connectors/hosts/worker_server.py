"""Where workers dial in. It has a port and tokens of its own, and serves only what a host needs."""

import asyncio
import contextlib
import logging
import random
import secrets
from collections.abc import AsyncIterator

import grpc

from berth_api.v1 import offers_pb2 as pb
from berth_api.v1.host_agent_pb2 import RedeemHostInvitationRequest, RedeemHostInvitationResponse
from berth_api.v1.host_agent_pb2_grpc import add_HostJoinServiceServicer_to_server
from berth_api.v1.offers_pb2_grpc import add_OfferServiceServicer_to_server
from berth_api.v1.run_exec_pb2_grpc import add_HostExecServiceServicer_to_server
from berth_api.v1.store_relay_pb2 import CallStoreRequest, CallStoreResponse, MeetGangRequest, MeetGangResponse
from berth_api.v1.store_relay_pb2_grpc import add_HostStoreServiceServicer_to_server
from berth_connectors.durable import write_atomically
from berth_connectors.hosts.connector import HostsConnector
from berth_connectors.hosts.files import ADDRESS_FILE, TOKEN_FILE, read_token
from berth_core.errors import InputError, UnavailableError
from berth_runtime.port_ranges import WORKER_LISTEN_PORTS
from berth_runtime.rpc.addresses import dialable
from berth_runtime.rpc.channel_options import SERVER_OPTIONS
from berth_runtime.server.interceptor import Context, Interceptor
from berth_runtime.tasks import until_first_ends

log = logging.getLogger(__name__)

_OPTIONS = list((dict(SERVER_OPTIONS) | {"grpc.max_receive_message_length": 32 * 2**20}).items())


class _OfferServicer:
    def __init__(self, connector: HostsConnector) -> None:
        self._connector = connector

    async def Join(self, requests: AsyncIterator[pb.JoinRequest], context: Context) -> None:
        messages = aiter(requests)
        first = await anext(messages, None)
        if first is None or not first.HasField("hello"):
            raise InputError("the stream must begin with a hello")
        self._connector.credentials.require_host(first.hello.name)
        link = self._connector.greet(first.hello)

        async def listen() -> None:
            if (inventory := await anext(messages, None)) is not None:
                await self._connector.take_inventory(link, first.hello, inventory)
                async for update in messages:
                    await self._connector.apply_update(link, update)

        async def speak() -> None:
            while True:
                await context.write(await link.orders.get())

        async def until_dropped() -> None:
            await link.closed.wait()
            raise UnavailableError(f"the agent has dropped this connection: {link.close_reason}")

        try:
            await until_first_ends(listen(), speak(), until_dropped())
        finally:
            self._connector.drop(link, "its connection has ended")


class _JoinServicer:
    def __init__(self, connector: HostsConnector) -> None:
        self._connector = connector

    async def RedeemHostInvitation(
        self, request: RedeemHostInvitationRequest, context: Context
    ) -> RedeemHostInvitationResponse:
        if name := self._connector.credentials.redeem(request.credential):
            log.info('the host "%s" has used its join token', name)
            await self._connector.shut_out(name, "its name has a new credential")
        await self._connector.save()  # The call that this repeats may have failed to.
        return RedeemHostInvitationResponse()


class _StoreServicer:
    def __init__(self, connector: HostsConnector) -> None:
        self._connector = connector

    async def CallStore(self, request: CallStoreRequest, context: Context) -> CallStoreResponse:
        """The ledger judges whether the run is this cluster's, since a host may store files after it is forgotten."""
        self._connector.credentials.require_run(request.uid)
        try:
            answer = await self._connector.store_route(request)
        except UnavailableError as error:
            return CallStoreResponse(problem=str(error))
        self._connector.credentials.require_run(request.uid)  # It may have been revoked meanwhile.
        return answer

    async def MeetGang(self, request: MeetGangRequest, context: Context) -> MeetGangResponse:
        self._connector.credentials.require_run(request.uid)
        return MeetGangResponse(missing_count=await self._connector.muster.meet(request.uid))


@contextlib.asynccontextmanager
async def admitting_workers(connector: HostsConnector, tls: grpc.ServerCredentials | None) -> AsyncIterator[None]:
    """Serve the workers of an open connector for the length of the block."""
    draining = asyncio.Event()
    if connector.settings.allow_worker_token:
        connector.credentials.share(worker_token(connector))
    interceptor = Interceptor(connector.credentials.authenticate, draining)
    server = grpc.aio.server(options=_OPTIONS, interceptors=[interceptor])
    add_OfferServiceServicer_to_server(_OfferServicer(connector), server)  # type: ignore[arg-type]
    add_HostStoreServiceServicer_to_server(_StoreServicer(connector), server)  # type: ignore[arg-type]
    add_HostJoinServiceServicer_to_server(_JoinServicer(connector), server)  # type: ignore[arg-type]
    add_HostExecServiceServicer_to_server(connector.execs, server)  # type: ignore[arg-type]
    address = _bind(server, connector, tls)
    await server.start()
    write_atomically(connector.state_dir / ADDRESS_FILE, f"{dialable(address)}\n".encode())
    log.info("workers can join on %s", address)
    try:
        yield
    finally:
        draining.set()
        await server.stop(1)


def worker_token(connector: HostsConnector) -> str:
    if named := connector.settings.worker_token_file:
        return read_token(named)
    file = connector.state_dir / TOKEN_FILE
    if not file.exists():
        write_atomically(file, f"{secrets.token_urlsafe(32)}\n".encode(), private=True)
    return read_token(file)


def _bind(server: grpc.aio.Server, connector: HostsConnector, tls: grpc.ServerCredentials | None) -> str:
    """With no address configured, keep to the loopback port used before, which workers may have been told."""
    if configured := connector.settings.worker_listen:
        choices = [configured]
    else:
        choices = [f"127.0.0.1:{port}" for port in random.sample(WORKER_LISTEN_PORTS, 50)]
        with contextlib.suppress(OSError, ValueError):
            last_port = int((connector.state_dir / ADDRESS_FILE).read_text().rpartition(":")[2])
            choices.insert(0, f"127.0.0.1:{last_port}")
    for address in choices:
        with contextlib.suppress(RuntimeError):
            server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            return address
    raise InputError(f"cannot listen for workers on {choices[0]}. Stop what is using it, or change workerListen.")
