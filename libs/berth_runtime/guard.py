"""What stands before every call: it checks the credential, and turns errors into statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import grpc

from berth_core.errors import InputError, UnavailableError
from berth_runtime.failures import CallError
from berth_runtime.identity import Authenticator, caller
from berth_runtime.tasks import until_first_ends

log = logging.getLogger(__name__)

# A servicer's methods are all coroutines: one that streams calls `write` on this.
Context = grpc.aio.ServicerContext[Any, Any]
_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")


class Gate:
    """The limits of an endpoint that users reach."""

    max_message_bytes: int


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, authenticate: Authenticator, draining: asyncio.Event, gate: Gate | None = None) -> None:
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
