"""What stands before every call: it checks the credential, and turns errors into statuses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from berth_core.errors import (
    AlreadyExistsError,
    InputError,
    NotFoundError,
    OutOfRangeError,
    RefusedError,
    UnavailableError,
)
from berth_runtime.disk import is_disk_full
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import Authenticator, act_for, caller, choose_team
from berth_runtime.server.rate_limits import RateLimiter
from berth_runtime.tasks import until_first_ends
from berth_runtime.turns import request_bytes, served_user

log = logging.getLogger(__name__)

# A servicer's methods are all coroutines: one that streams calls `write` on this.
Context = grpc.aio.ServicerContext[Any, Any]
_Method = Callable[[Any, Context], Coroutine[Any, Any, Any]]
_RECHECK_SECONDS = 1.0
_REFUSALS = {
    NotFoundError: grpc.StatusCode.NOT_FOUND,
    AlreadyExistsError: grpc.StatusCode.ALREADY_EXISTS,
    OutOfRangeError: grpc.StatusCode.OUT_OF_RANGE,
    RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
}
_FAULT = "Berth met a fault of its own. The service's log has it."
_DISK_FULL = "the service's disk is full. Free some space on it."
_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

M = TypeVar("M", bound=Callable[..., Any])
_FOR_ANYONE: set[object] = set()


def for_anyone(method: M) -> M:
    """Let a method be called with no token. Its request is never read, so a stranger cannot make the server hold it."""
    _FOR_ANYONE.add(method)
    return method


class Interceptor(grpc.aio.ServerInterceptor):
    def __init__(
        self,
        authenticate: Authenticator,
        draining: asyncio.Event,
        limiter: RateLimiter | None = None,
        guarding_themselves: tuple[str, ...] = (),
    ) -> None:
        self._guarding_themselves = guarding_themselves  # How the names of their methods begin.
        self._authenticate = authenticate
        self._draining = draining
        self._limiter = limiter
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
        behaviour, parse = getattr(handler, kind), handler.request_deserializer
        if getattr(behaviour, "__func__", None) in _FOR_ANYONE:
            return grpc.stream_unary_rpc_method_handler(behaviour, None, handler.response_serializer)
        identifies = not method.startswith(self._guarding_themselves)
        answer = self._answering(behaviour, handler.response_streaming, identifies)
        if not identifies:
            kind, parse = kind.replace("unary_", "stream_"), None
        elif self._limiter is not None:
            is_chunk = behaviour.__name__ in self._limiter.chunk_calls
            answer = _through(self._limiter, answer, parse, handler.response_streaming, is_chunk)
            # gRPC reads a single request before the handler runs, but a stream of them only when asked.
            # And only a stream's handler learns when its reply has left.
            kind, parse = "stream_stream" if is_chunk else kind.replace("unary_", "stream_"), None
        self._handlers[method] = getattr(grpc, f"{kind}_rpc_method_handler")(
            self._guard(answer, behaviour.__name__, identifies), parse, handler.response_serializer
        )
        return self._handlers[method]

    def _answering(self, method: _Method, streams: bool, identifies: bool) -> _Method:
        async def stream(request: Any, context: Context) -> None:
            watchers = [self._until_refused(context)] if self._limiter and identifies else []
            await until_first_ends(method(request, context), self._until_draining(), *watchers)

        return stream if streams else method

    async def _until_draining(self) -> None:
        await self._draining.wait()
        raise UnavailableError("this copy of the service is stopping")

    async def _until_refused(self, context: Context) -> None:
        opened = caller.get()
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            if opened.sign_in:
                opened.sign_in.recheck(opened)
            else:
                await self._identify(context)

    def _guard(self, method: _Method, name: str, identifies: bool) -> _Method:
        async def guarded(request: Any, context: Context) -> Any:
            try:
                if identifies:
                    await self._identify(context)
                return await method(request, context)
            except CallError as error:
                failure = error
            except RefusedError as error:
                code = next(code for kind, code in _REFUSALS.items() if isinstance(error, kind))
                failure = CallError(code, error.reason, str(error))
            except InputError as error:
                failure = CallError(grpc.StatusCode.INVALID_ARGUMENT, "INVALID_INPUT", str(error))
            except UnavailableError as error:
                failure = CallError(grpc.StatusCode.UNAVAILABLE, "UNAVAILABLE", str(error))
            except Exception as error:
                if context.done():
                    return None  # The caller has gone, which makes reads and writes fail.
                log.exception("%s failed", name)
                failure = CallError(grpc.StatusCode.INTERNAL, "INTERNAL", _DISK_FULL if is_disk_full(error) else _FAULT)
            status = failure.status()
            return await context.abort(status.code, status.details, tuple(status.trailing_metadata))

        return guarded

    async def _identify(self, context: Context) -> None:
        scheme, _, token = header(context, "authorization").partition(" ")
        found = await self._authenticate(token.strip()) if scheme.lower() == "bearer" else None
        if found is None:
            problem = "its token is unknown here, revoked or expired" if scheme else "it has no token"
            raise CallError(
                grpc.StatusCode.UNAUTHENTICATED,
                "UNAUTHENTICATED",
                f'the call was refused: {problem}. Set BERTH_TOKEN, or send "authorization: Bearer TOKEN".',
            )
        caller.set(found)
        if self._limiter and (team := header(context, "berth-team")):
            choose_team(team)
        if self._limiter and (user := header(context, "berth-as")):
            act_for(user, header(context, "berth-reason-bin"))


def _through(
    limiter: RateLimiter, method: _Method, parse: Callable[[bytes], Any], streams: bool, is_chunk: bool
) -> _Method:
    async def gated(_: Any, context: Context) -> Any:
        def answer(data: bytes) -> Awaitable[Any]:
            try:
                request = parse(data)
            except DecodeError:
                raise InputError("the request is not a message of this call's type. Check the client.") from None
            request_bytes.set(len(data))
            return method(request, context)

        served_user.set(user := caller.get().limited_as)
        if is_chunk:
            return await limiter.admit_chunk(user, context.read, answer, context.write)
        return await limiter.admit(user, streams, context.read, answer)

    return gated


def header(context: Context, name: str) -> str:
    metadata: Any = context.invocation_metadata() or ()
    found = next((value for key, value in metadata if key == name), "")
    return found.decode(errors="replace") if isinstance(found, bytes) else str(found)
