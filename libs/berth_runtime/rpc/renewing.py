"""A channel that outlasts the gRPC channel underneath, whose credentials and route are fixed when it is made."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any

import grpc

from berth_runtime.rpc.channel_options import bearing

_READY = grpc.ChannelConnectivity.READY
_GRACE_SECONDS = 2.0  # For a call that was just connecting, or that a stopping server is finishing.


class _Link:
    def __init__(self, channel: grpc.aio.Channel, when_down: str) -> None:
        self.channel = channel
        self.when_down = when_down
        self.is_replaced = self.is_closed = False
        self.opening: set[asyncio.Future[None]] = set()

    async def close(self, grace: float | None) -> None:
        await self.channel.close(grace)
        self.is_closed = True
        for step in self.opening:
            step.cancel()


class _Call:
    """gRPC ends the calls of a channel that closes with a CancelledError, which would end the caller's task."""

    __slots__ = ("_call", "_is_open", "_link")

    def __init__(self, call: Any, link: _Link) -> None:
        self._call = call
        self._link = link
        self._is_open = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._guard(self._call).__await__()

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    def __anext__(self) -> Awaitable[Any]:
        return self._guard(anext(aiter(self._call)))  # A call has one iterator, however often it is asked.

    def read(self) -> Awaitable[Any]:
        return self._guard(self._call.read())

    def write(self, request: Any) -> Awaitable[None]:
        return self._guard(self._call.write(request) if self._is_open else self._open(self._call.write, request))

    def done_writing(self) -> Awaitable[None]:
        return self._guard(self._call.done_writing())

    def wait_for_connection(self) -> Awaitable[None]:
        return self._guard(self._open(self._call.wait_for_connection))

    async def _open(self, method: Callable[..., Awaitable[None]], *args: Any) -> None:
        """gRPC never wakes what waits for a stream to open when its channel closes."""
        if self._link.is_closed:
            raise asyncio.CancelledError
        self._link.opening.add(step := asyncio.ensure_future(method(*args)))
        step.add_done_callback(self._link.opening.discard)
        await step
        self._is_open = True

    async def _guard(self, step: Awaitable[Any]) -> Any:
        try:
            return await step
        except asyncio.CancelledError:
            if not self._link.is_replaced or ((task := asyncio.current_task()) and task.cancelling()):
                raise
        except grpc.aio.AioRpcError as error:
            if not (self._link.when_down and self._is_down(error)):
                raise
        none, problem = grpc.aio.Metadata(), self._link.when_down or "the connection was replaced"
        raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, none, none, problem, None)

    def _is_down(self, error: grpc.aio.AioRpcError) -> bool:
        """Berth's own refusals carry their reason in trailers, and a refused certificate is worth its own words."""
        is_bare = error.code() is grpc.StatusCode.UNAVAILABLE and not error.trailing_metadata()
        return is_bare and "certificate" not in (error.details() or "").lower()


class RenewingChannel:
    """Stubs made from it stay good. It adds the token to every call, where an interceptor would cost a task."""

    def __init__(self, connect: Callable[[], grpc.aio.Channel], token: str, when_down: str = "") -> None:
        """`when_down` takes the place of gRPC's words for a connection that has failed."""
        self._connect = connect
        self._metadata = bearing(token)
        self._link = _Link(connect(), when_down)
        self._waiting: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self.is_closed = False

    def __getattr__(self, kind: str) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Callable[..., _Call]:
            link, start = self._link, getattr(self._link.channel, kind)(*args, **kwargs)

            def call(*request: Any, metadata: Any = self._metadata, **options: Any) -> _Call:
                nonlocal link, start
                if link is not self._link:
                    link, start = self._link, getattr(self._link.channel, kind)(*args, **kwargs)
                return _Call(start(*request, metadata=metadata, **options), link)

            return call

        return method

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._link.channel.get_state(try_to_connect)

    def renew(self, *, now: bool = False) -> None:
        """Call `connect` again: at once, or else when there is no connection to lose.

        Calls that are left on the channel before end as UNAVAILABLE.
        """
        if self.is_closed:
            return
        if self._waiting:
            self._waiting.cancel()
        if now or self.get_state() is not _READY:
            self._replace(None if now else _GRACE_SECONDS)
        else:
            self._waiting = asyncio.create_task(self._replace_when_lost())

    async def _replace_when_lost(self) -> None:
        await self._link.channel.wait_for_state_change(_READY)
        self._replace(_GRACE_SECONDS)

    def _replace(self, grace: float | None) -> None:
        old, self._link = self._link, _Link(self._connect(), self._link.when_down)
        old.is_replaced = True
        closing = asyncio.create_task(old.close(grace))
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    async def close(self) -> None:
        self.is_closed = True
        if self._waiting:
            self._waiting.cancel()
        await asyncio.gather(self._link.channel.close(None), *self._closing)
