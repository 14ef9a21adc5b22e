"""A gRPC server with health, reflection, credentials and Berth's errors."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from berth_api.v1.status_pb2_grpc import add_StatusServiceServicer_to_server
from berth_core.errors import InputError, UnavailableError
from berth_runtime.channel_options import SERVER_OPTIONS
from berth_runtime.failures import CallError
from berth_runtime.identity import Authenticator, caller
from berth_runtime.service import Service
from berth_runtime.status import StatusServicer, status_of
from berth_runtime.tasks import until_first_ends

log = logging.getLogger(__name__)

# A servicer's methods are all coroutines: one that streams calls `write` on this.
Context = grpc.aio.ServicerContext[Any, Any]
# A proto service's name, its generated function that adds a servicer to a server, and the servicer.
Offer = tuple[str, Callable[[Any, grpc.aio.Server], None], Any]
_DRAIN_SECONDS = 5.0
_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, authenticate: Authenticator, draining: asyncio.Event) -> None:
        self._authenticate = authenticate
        self._draining = draining
        self._handlers: dict[str, Any] = {}

    async def intercept_service(self, continuation: Any, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method
        if method in self._handlers:
            return self._handlers[method]
        handler = await continuation(handler_call_details)
        # Probes and tools have no credential, and neither health nor reflection tells a secret.
        if handler is None or method.startswith(("/grpc.health.", "/grpc.reflection.")):
            return handler
        kind = next(kind for kind in _KINDS if getattr(handler, kind))
        self._handlers[method] = getattr(grpc, f"{kind}_rpc_method_handler")(
            self._guard(getattr(handler, kind), handler.response_streaming),
            handler.request_deserializer,
            handler.response_serializer,
        )
        return self._handlers[method]

    async def _until_draining(self) -> None:
        await self._draining.wait()
        raise UnavailableError("this copy of the service is stopping")

    def _guard(
        self, method: Callable[[Any, Context], Coroutine[Any, Any, Any]], streams: bool
    ) -> Callable[[Any, Context], Awaitable[Any]]:
        async def guarded(request: Any, context: Context) -> Any:
            try:
                await self._identify(context)
                if streams:
                    return await until_first_ends(method(request, context), self._until_draining())
                return await method(request, context)
            except CallError as error:
                failure = error
            except InputError as error:
                failure = CallError(grpc.StatusCode.INVALID_ARGUMENT, "INVALID_INPUT", str(error))
            except UnavailableError as error:
                failure = CallError(grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE", str(error))
            except Exception:
                if context.done():
                    return None  # The caller has gone, which makes reads and writes fail.
                log.exception("%s failed", method.__name__)
                failure = CallError(
                    grpc.StatusCode.INTERNAL, "INTERNAL", "Berth met a fault of its own. The service's log has it."
                )
            status = failure.status()
            return await context.abort(status.code, status.details, tuple(status.trailing_metadata))

        return guarded

    async def _identify(self, context: Context) -> None:
        scheme, _, token = header(context, "authorization").partition(" ")
        found = await self._authenticate(token.strip()) if scheme.lower() == "bearer" else None
        if found is None:
            problem = "its token is not valid here" if scheme else "it has no token"
            raise CallError(
                grpc.StatusCode.UNAUTHENTICATED,
                "UNAUTHENTICATED",
                f'the call was refused: {problem}. Set BERTH_TOKEN, or send "authorization: Bearer TOKEN".',
            )
        caller.set(found)


def header(context: Context, name: str) -> str:
    metadata: Any = context.invocation_metadata() or ()
    return next((str(value) for key, value in metadata if key == name), "")


@contextlib.asynccontextmanager
async def serving(service: Service, offers: Sequence[Offer], authenticate: Authenticator) -> AsyncIterator[None]:
    """Serve for the length of the block, and then drain: end the streams, and let the other calls finish."""
    draining = asyncio.Event()
    server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[_Guard(authenticate, draining)])
    checker = health.aio.HealthServicer()
    names = []
    for name, register, servicer in (
        *offers,
        ("StatusService", add_StatusServiceServicer_to_server, StatusServicer(service)),
    ):
        names.append(f"berth.v1.{name}")
        register(servicer, server)
        await checker.set(names[-1], health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    try:
        server.add_insecure_port(service.listen)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {service.listen}. Stop what is using it, or choose another with --listen."
        ) from None
    await server.start()
    log.info("Berth %s serves %s on %s", status_of(service).version, offers[0][0], service.listen)
    try:
        yield
    finally:
        await checker.enter_graceful_shutdown()
        draining.set()
        await server.stop(_DRAIN_SECONDS)
