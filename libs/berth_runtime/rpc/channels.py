"""Connections from one service to the others."""

import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar, cast

import grpc
import tenacity

from berth_core.errors import InputError, UnavailableError
from berth_runtime.errors import describe
from berth_runtime.rpc.addresses import dialable, require_loopback
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, FILE_OPTIONS, LOG_OPTIONS, SERVICE_NAME, expecting
from berth_runtime.rpc.renewing import RenewingChannel

log = logging.getLogger(__name__)

T = TypeVar("T")
NOWHERE = "unix:/dev/null"


class Channels:
    def __init__(self, token: str, tls: grpc.ChannelCredentials | None = None, *, loopback_only: bool = True) -> None:
        self._token = token
        self._tls = tls
        self._loopback_only = loopback_only
        self._by_address: dict[tuple[str, bool, bool], RenewingChannel] = {}
        self._open: list[RenewingChannel] = []

    def to(self, address: str, *, for_logs: bool = False, for_files: bool = False) -> grpc.aio.Channel:
        """An address always gives the same object, so a caller may keep its stubs by channel."""
        if (key := (address, for_logs, for_files)) not in self._by_address:
            options = LOG_OPTIONS if for_logs else FILE_OPTIONS if for_files else CLIENT_OPTIONS
            self._by_address[key] = self.open(lambda: self._connect(dialable(address), options), self._token)
        return cast(grpc.aio.Channel, self._by_address[key])

    def open(self, connect: Callable[[], grpc.aio.Channel], token: str, when_down: str = "") -> RenewingChannel:
        """Return a channel that connects in a way of the caller's own, and is renewed and closed with the rest."""
        channel = RenewingChannel(connect, token, when_down)
        self._open = [*(other for other in self._open if not other.is_closed), channel]
        return channel

    def use(self, tls: grpc.ChannelCredentials) -> None:
        """Make new connections with these credentials, and leave those that are up alone."""
        self._tls = tls
        for channel in self._open:
            channel.renew()

    def _connect(self, address: str, options: list[tuple[str, int]]) -> grpc.aio.Channel:
        if self._tls:
            return grpc.aio.secure_channel(address, self._tls, [*options, expecting(SERVICE_NAME)])
        try:
            if self._loopback_only:
                require_loopback(address, "not connecting")
        except InputError as error:
            # The address came after the start. It counts as out of contact, and the others carry on.
            log.error("%s", error)
            address = NOWHERE
        return grpc.aio.insecure_channel(address, options=options)

    async def close(self) -> None:
        for channel in self._open:
            await channel.close()

    async def ask_any(self, name: str, addresses: Sequence[str], call: Callable[[grpc.aio.Channel], Awaitable[T]]) -> T:
        """Make a call that changes nothing on the first copy of a service that answers."""
        problem = "it has no address"
        for address in random.sample(addresses, len(addresses)):
            try:
                return await call(self.to(address))
            except grpc.aio.AioRpcError as error:
                problem = describe(error)
        raise UnavailableError(f"the {name} service is out of contact ({problem})")


def _is_unavailable(error: BaseException) -> bool:
    return isinstance(error, grpc.aio.AioRpcError) and error.code() is grpc.StatusCode.UNAVAILABLE


async def with_retries(call: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Repeat a call that is safe to repeat, for as long as its service is unavailable, up to a deadline."""
    try:
        return await call()  # Nearly always enough, and spares setting up the retries.
    except grpc.aio.AioRpcError as error:
        if not _is_unavailable(error):
            raise
    async for attempt in tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(_is_unavailable),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=0.5),
        stop=tenacity.stop_before_delay(seconds),
        reraise=True,
    ):
        with attempt:
            return await call()
    raise AssertionError("tenacity ends by returning or by raising")
