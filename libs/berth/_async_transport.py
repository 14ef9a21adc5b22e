"""The asyncio twin of `berth._transport`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from berth._dialling import dial, stub_type
from berth._endpoint import Endpoint
from berth._errors import BerthError
from berth._retry import CALL_SECONDS, Contact, Operation
from berth._transport import Transport

T = TypeVar("T")


class AsyncTransport:
    def __init__(self, contact: Contact) -> None:
        self._contact = contact
        self._blocking = Transport(contact)
        self._channels: list[grpc.aio.Channel] = []
        self._stubs: dict[tuple[Endpoint, type], Any] = {}
        self._refreshing = asyncio.Lock()  # So that many calls take one of the loop's threads.

    async def close(self) -> None:
        self._blocking.close()
        while self._channels:
            await self._channels.pop().close(None)

    async def call(self, method: str, request: Any, *, deadline: float | None = None) -> Any:
        operation = Operation(self._contact, deadline, request_id=getattr(request, "request_id", ""))

        async def attempt() -> Any:
            await self._refresh()
            return await self._invoke(operation, method, request, CALL_SECONDS)

        return await self._repeat(operation, attempt)

    async def pages(self, method: str, request: Any, *, deadline: float | None = None) -> AsyncIterator[Any]:
        while True:
            page = await self.call(method, request, deadline=deadline)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def stream(self, method: str, request: Any, *, deadline: float | None = None) -> AsyncGenerator[Any, None]:
        """Yield responses until the server ends the stream, keeping `request.cursor` current."""
        operation = Operation(self._contact, deadline, stream=True)
        call: Any = None

        async def read() -> Any:
            nonlocal call
            if call is None:
                await self._refresh()
                call = self._invoke(operation, method, request, None)
            try:
                return await call.read()
            except grpc.RpcError:
                call = None
                raise

        try:
            while (response := await self._repeat(operation, read)) is not grpc.aio.EOF:
                request.cursor = response.cursor or request.cursor
                yield response
        finally:
            if call is not None:
                call.cancel()

    async def converse(
        self, method: str, first: Any, rest: Iterator[Any], *, deadline: float | None = None
    ) -> AsyncGenerator[Any, None]:
        """Yield the responses of a call that streams both ways. It is never repeated.

        gRPC's asyncio calls lose their status if a write meets it, so this is a blocking call with a thread of its own.
        """
        if self._contact.locator.session:
            from berth._sign_in.identity import WhoAmIRequest

            await self.call("WhoAmI", WhoAmIRequest(), deadline=deadline)
        operation, call, reader = Operation(self._contact, deadline), None, ThreadPoolExecutor(1)
        try:
            call = self._blocking.begin(operation, method, first, rest)
            while (response := await asyncio.wrap_future(reader.submit(next, call, None))) is not None:
                yield response
        except grpc.RpcError as error:
            self._contact.is_transient(error)  # So that the next call looks for the mesh again.
            raise operation.failure(error) from None
        finally:
            if call is not None:
                call.cancel()
            reader.shutdown(wait=False)

    async def _refresh(self) -> None:
        if (session := self._contact.locator.session) and session.is_due():
            async with self._refreshing:
                if session.is_due():
                    await asyncio.to_thread(session.refresh)

    def _invoke(self, operation: Operation, method: str, request: Any, longest: float | None) -> Any:
        endpoint = operation.begin_attempt()
        key = (endpoint, stub_type(request))
        if key not in self._stubs:
            channel = dial(endpoint, grpc.aio.insecure_channel, grpc.aio.secure_channel)
            self._channels.append(channel)
            self._stubs[key] = key[1](channel)
        rpc = getattr(self._stubs[key], method)
        return rpc(request, metadata=endpoint.metadata, timeout=operation.timeout(longest))

    async def _repeat(self, operation: Operation, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            try:
                result = await attempt()
            except (grpc.RpcError, BerthError) as error:
                if not operation.should_repeat(error):
                    raise
                import tenacity

                result = await tenacity.AsyncRetrying(**operation.retry_settings())(attempt)
        except (grpc.RpcError, BerthError) as error:
            raise operation.failure(error) from None
        operation.answered()
        return result
