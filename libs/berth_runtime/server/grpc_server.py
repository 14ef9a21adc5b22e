"""A gRPC server with health, reflection, credentials and Berth's errors."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from berth_api.v1.status_pb2_grpc import add_StatusServiceServicer_to_server
from berth_core.errors import InputError
from berth_runtime.rpc.channel_options import FIXED_WINDOW, PATIENT_PINGS, SERVER_OPTIONS
from berth_runtime.rpc.identity import Authenticator
from berth_runtime.server.interceptor import Context as Context
from berth_runtime.server.interceptor import Interceptor
from berth_runtime.server.interceptor import header as header
from berth_runtime.server.rate_limits import RateLimiter
from berth_runtime.server.reflection import ReflectionPool
from berth_runtime.server.status import StatusServicer, status_of
from berth_runtime.service import Service

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 5.0
_PROBE_OPTIONS = list((dict(SERVER_OPTIONS) | {"grpc.max_receive_message_length": 1024}).items())


class ServiceRegistration(NamedTuple):
    name: str  # The proto service's, without its package.
    add_to_server: Callable[[Any, grpc.aio.Server], None]  # Generated from the proto.
    servicer: Any
    # It checks and limits its callers itself, and reads each request from the call's context, as bytes.
    guards_itself: bool = False


class _ByName:
    """Takes a server's place while services are added, so that it looks their methods up by name.

    For each call, gRPC goes over all the methods that were registered the other way.
    """

    def __init__(self, server: grpc.aio.Server) -> None:
        self.add_generic_rpc_handlers = server.add_generic_rpc_handlers

    def add_registered_method_handlers(self, *_: object) -> None:
        pass


@contextlib.asynccontextmanager
async def serving(
    service: Service,
    registrations: Sequence[ServiceRegistration],
    authenticate: Authenticator,
    *,
    limiter: RateLimiter | None = None,
) -> AsyncIterator[None]:
    """Serve for the length of the block, and then drain: end the streams, and let the other calls finish."""
    draining = asyncio.Event()
    options = dict(SERVER_OPTIONS) | (limiter.server_options if limiter else {})
    if service.listen.startswith("unix:"):  # A joined agent's, to which only its tunnel leads.
        options |= FIXED_WINDOW + PATIENT_PINGS
    unguarded = tuple(f"/berth.v1.{each.name}/" for each in registrations if each.guards_itself)
    interceptor = Interceptor(authenticate, draining, limiter, unguarded)
    server = grpc.aio.server(options=list(options.items()), interceptors=[interceptor])
    by_name = cast(grpc.aio.Server, _ByName(server))
    checker = health.aio.HealthServicer()
    names = []
    for name, register, servicer, _ in (
        *registrations,
        ServiceRegistration("StatusService", add_StatusServiceServicer_to_server, StatusServicer(service)),
    ):
        names.append(f"berth.v1.{name}")
        register(servicer, by_name)
        await checker.set(names[-1], health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, by_name)
    listed = [*names, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(listed, by_name, ReflectionPool())
    _bind(server, service.listen, service.tls.for_server() if service.tls else None, "--listen")
    async with answering_probes(service, checker):
        await server.start()
        first = names[0].removeprefix("berth.v1.")
        log.info("Berth %s serves %s on %s", status_of(service).version, first, service.listen)
        try:
            yield
        finally:
            await checker.enter_graceful_shutdown()
            draining.set()
            await server.stop(_DRAIN_SECONDS)


@contextlib.asynccontextmanager
async def answering_probes(service: Service, checker: Any = None) -> AsyncIterator[None]:
    """Answer health checks at the service's --health-listen, if it has one."""
    async with contextlib.AsyncExitStack() as stack:
        if service.health_listen:
            server = grpc.aio.server(options=_PROBE_OPTIONS)
            health_pb2_grpc.add_HealthServicer_to_server(checker or health.aio.HealthServicer(), server)
            _bind(server, service.health_listen, None, "--health-listen")
            await server.start()
            stack.push_async_callback(server.stop, None)
        yield


def _bind(server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None, option: str) -> None:
    try:
        if tls:
            server.add_secure_port(address, tls)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}. Stop what is using it, or choose another with {option}."
        ) from None
