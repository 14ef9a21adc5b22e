"""The limits of an endpoint that users reach: how often they call, and how much it holds for them at once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from berth_core.errors import InputError, RefusedError, UnavailableError
from berth_runtime.config.schema import Limits
from berth_runtime.errors import CallError, OverloadError
from berth_runtime.server.chunk_places import ChunkPlaces
from berth_runtime.tasks import Pace

_BURST_SECONDS = 10.0
# One user may take half of each, which leaves room for the others.
_MAX_CALLS = 4096
_MAX_BYTES = 128 * 2**20
_MAX_RECEIVING = 16  # A request's size is known only once it is here.
# So that large requests do not pile up, a user's next waits while this many arrive, but not for a slow one.
_PROMPT_AT_ONCE, _PROMPT_SECONDS = 2, 1.0
_SMALL_BYTES = 16 * 1024  # The limit on calls bounds these, so large requests cannot crowd them out.
_MAX_STREAMS = 10_000
_MAX_CHUNK_CALLS = 256  # gRPC holds the first 64 KiB of each that waits.
_RECEIVE_SECONDS = 60.0
_SLOW_CHUNK_SECONDS = 2.0
_BUSY_SECONDS = 0.25
_STREAM_RETRY_SECONDS = 2.0
_FEW_USERS = 1024


@dataclass(slots=True)
class _Load:
    receiving: asyncio.Semaphore
    pace: Pace
    prompt: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PROMPT_AT_ONCE))
    calls: int = 0
    streams: int = 0
    size: int = 0
    chunk_calls: int = 0


def _drop_tracebacks(error: BaseException | None) -> None:
    """The frames themselves must not be cleared. Other tasks may share the error, and that would end them."""
    while error is not None:
        error.__traceback__, error = None, error.__context__


@contextlib.asynccontextmanager
async def _briefly(places: asyncio.Semaphore) -> AsyncIterator[None]:
    """Take a place, and give it back early if the block is slow."""
    await places.acquire()
    with contextlib.ExitStack() as held:
        held.callback(places.release)
        held.callback(asyncio.get_running_loop().call_later(_PROMPT_SECONDS, held.close).cancel)
        yield


async def _in_time(receive: Callable[[], Awaitable[Any]]) -> bytes:
    try:
        async with asyncio.timeout(_RECEIVE_SECONDS):
            request = await receive()
    except TimeoutError:
        raise UnavailableError(f"the request did not arrive within {_RECEIVE_SECONDS:g} s") from None
    if not isinstance(request, bytes):
        raise InputError("the call has no request. Send one message.")
    return request


async def _travelling(chunk: Awaitable[Any], if_slow: Callable[[], None]) -> Any:
    timer = asyncio.get_running_loop().call_later(_SLOW_CHUNK_SECONDS, if_slow)
    try:
        return await chunk
    finally:
        timer.cancel()


class RateLimiter:
    def __init__(self, limits: Limits, max_message_bytes: int, chunk_calls: Collection[str] = ()) -> None:
        """`chunk_calls` names the methods whose request or reply is a chunk of files."""
        self.chunk_calls = chunk_calls
        self._chunk_places = ChunkPlaces()
        self.server_options = {
            "grpc.max_receive_message_length": max_message_bytes,
            "grpc.max_metadata_size": 2**15,  # An ID token with 200 groups is past the default.
            "grpc.http2.bdp_probe": 0,  # Or gRPC widens its windows, and buffers requests that nobody has asked for.
        }
        self._limits = limits
        self._all = _Load(asyncio.Semaphore(_MAX_RECEIVING), Pace(0, 1))  # Only each user is paced.
        self._users: dict[str, _Load] = {}
        self._sweep_at = _FEW_USERS

    async def admit(
        self, user: str, stream: bool, receive: Callable[[], Awaitable[Any]], answer: Callable[[bytes], Awaitable[Any]]
    ) -> Any:
        """Receive a request and answer it, or raise OverloadError."""
        own = self._users.get(user) or self._add_user(user)
        self._check_room(user, own, stream)
        self._charge(user, own)
        size = 0
        self._hold(own, not stream, stream, 0)
        try:
            request = await self._receive(own, receive)
            is_full = own.size + len(request) > _MAX_BYTES // 2 or self._all.size + len(request) > _MAX_BYTES
            if is_full and len(request) > _SMALL_BYTES:
                del request
                message = "Berth holds as many bytes of requests as it may. Send fewer large ones at once."
                raise OverloadError("TOO_MANY_BYTES", message, _BUSY_SECONDS)
            size = len(request)
            self._hold(own, 0, 0, size)
            answering = answer(request)
            del request  # It has been parsed, and may wait long for its turn.
            return await answering
        except (asyncio.CancelledError, CallError, InputError, RefusedError, UnavailableError) as error:
            if size > _SMALL_BYTES:  # An error outlives its call until the next collection, and would keep the request.
                _drop_tracebacks(error)
            raise
        finally:
            self._hold(own, -(not stream), -stream, -size)

    async def admit_chunk(
        self,
        user: str,
        receive: Callable[[], Awaitable[Any]],
        answer: Callable[[bytes], Awaitable[Any]],
        send: Callable[[Any], Awaitable[None]],
    ) -> None:
        """Such a call has a place from before its request is read until its reply has left, and none of the others'."""
        own = self._users.get(user) or self._add_user(user)
        room = _MAX_CHUNK_CALLS - self._all.chunk_calls
        if own.chunk_calls >= room:  # The more a user has, the more is left for those who have fewer.
            message = "Berth is busy with as many chunks as it takes. Send fewer at once."
            raise OverloadError("TOO_MANY_CALLS", message, _BUSY_SECONDS)
        self._charge(user, own)
        own.chunk_calls += 1
        self._all.chunk_calls += 1
        try:
            async with self._chunk_places.take(user) as step_aside:
                reply = await answer(await _travelling(_in_time(receive), step_aside))
                async with asyncio.timeout(_RECEIVE_SECONDS):
                    await _travelling(send(reply), step_aside)
        except TimeoutError:
            raise UnavailableError(f"the reply was not taken within {_RECEIVE_SECONDS:g} s") from None
        except (asyncio.CancelledError, CallError, InputError, RefusedError, UnavailableError) as error:
            _drop_tracebacks(error)
            raise
        finally:
            own.chunk_calls -= 1
            self._all.chunk_calls -= 1

    async def _receive(self, own: _Load, receive: Callable[[], Awaitable[Any]]) -> bytes:
        async with own.receiving, _briefly(own.prompt), self._all.receiving:
            return await _in_time(receive)

    def _hold(self, own: _Load, calls: int, streams: int, size: int) -> None:
        for load in (own, self._all):
            load.calls += calls
            load.streams += streams
            load.size += size

    def _check_room(self, user: str, own: _Load, stream: bool) -> None:
        if not stream:
            if own.calls >= _MAX_CALLS // 2 or self._all.calls >= _MAX_CALLS:
                message = "Berth is busy with as many calls as it takes. Make fewer at once."
                raise OverloadError("TOO_MANY_CALLS", message, _BUSY_SECONDS)
        elif own.streams >= (limit := self._limits.streams_per_user):
            message = (
                f"{user} has {limit:,} watches and logs open, which is the limit. "
                "Close some, or have limits.streamsPerUser raised."
            )
            raise OverloadError("TOO_MANY_STREAMS", message, _STREAM_RETRY_SECONDS)
        elif self._all.streams >= max(_MAX_STREAMS, 2 * limit):
            message = "Berth has as many watches and logs open as it takes. Try again later."
            raise OverloadError("TOO_MANY_STREAMS", message, _STREAM_RETRY_SECONDS)

    def _charge(self, user: str, own: _Load) -> None:
        now, rate = time.monotonic(), self._limits.calls_per_second_per_user
        if early := own.pace.wait_at(now):
            message = (
                f"{user} makes more than {rate:g} calls a second. "
                "Put more jobs in each call, or have limits.callsPerSecondPerUser raised."
            )
            raise OverloadError("RATE_LIMITED", message, max(early, 0.01))
        own.pace.book(now)

    def _add_user(self, user: str) -> _Load:
        if len(self._users) >= self._sweep_at:
            now = time.monotonic()
            self._users = {
                name: load
                for name, load in self._users.items()
                if load.calls or load.streams or load.chunk_calls or not load.pace.is_rested(now)
            }
            self._sweep_at = max(_FEW_USERS, 2 * len(self._users))
        rate = self._limits.calls_per_second_per_user
        pace = Pace(1 / rate, 1 + rate * _BURST_SECONDS)
        return self._users.setdefault(user, _Load(asyncio.Semaphore(_MAX_RECEIVING // 2), pace))
