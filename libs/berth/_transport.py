"""Blocking calls, pages and streams that carry on across a restart of the server."""

import copy
import itertools
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import grpc

from berth._dialling import dial, stub_type
from berth._endpoint import Endpoint
from berth._errors import BerthError
from berth._retry import CALL_SECONDS, Contact, Operation

T = TypeVar("T")


class Transport:
    def __init__(self, contact: Contact) -> None:
        self.contact = contact
        self._channels: list[grpc.Channel] = []
        self._interrupted: list[grpc.Channel] = []
        self._stubs: dict[tuple[Endpoint, type], Any] = {}

    def another(self) -> "Transport":
        """Return a connection to the same mesh, as the same user, that is closed on its own."""
        return Transport(copy.copy(self.contact))

    def close(self) -> None:
        self.contact.closed = True
        while self._channels:
            self._channels.pop().close()
        while self._interrupted:
            threading.Thread(target=self._interrupted.pop().close, daemon=True).start()  # It may never return.

    def call(self, method: str, request: Any, *, deadline: float | None = None) -> Any:
        operation = Operation(self.contact, deadline, request_id=getattr(request, "request_id", ""))
        with self._interruptible():
            return self._repeat(operation, lambda: self._invoke(operation, method, request, CALL_SECONDS))

    def pages(self, method: str, request: Any, *, deadline: float | None = None) -> Iterator[Any]:
        while True:
            page = self.call(method, request, deadline=deadline)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def stream(self, method: str, request: Any, *, deadline: float | None = None) -> Generator[Any, None, None]:
        """Yield responses until the server ends the stream, keeping `request.cursor` current."""
        operation = Operation(self.contact, deadline, stream=True)
        call: Any = None

        def read() -> Any:
            nonlocal call
            if call is None:
                call = self._invoke(operation, method, request, None)
            try:
                return next(call, None)
            except grpc.RpcError:
                call = None
                raise

        with self._interruptible():
            try:
                while (response := self._repeat(operation, read)) is not None:
                    request.cursor = response.cursor or request.cursor
                    yield response
            finally:
                if call is not None:
                    call.cancel()

    def converse(
        self, method: str, first: Any, rest: Iterator[Any], *, deadline: float | None = None
    ) -> Generator[Any, None, None]:
        """Yield the responses of a call that streams both ways. It is never repeated. Another thread reads `rest`."""
        if self.contact.locator.session:  # So a call that can be repeated finds out whether the token still serves.
            from berth._sign_in.identity import WhoAmIRequest

            self.call("WhoAmI", WhoAmIRequest(), deadline=deadline)
        operation, call = Operation(self.contact, deadline), None
        with self._interruptible():
            try:
                call = self.begin(operation, method, first, rest)
                yield from call
            except grpc.RpcError as error:
                self.contact.is_transient(error)  # So that the next call looks for the mesh again.
                raise operation.failure(error) from None
            finally:
                if call is not None:
                    call.cancel()

    def begin(self, operation: Operation, method: str, first: Any, rest: Iterator[Any]) -> Any:
        return self._invoke(operation, method, first, None, itertools.chain([first], rest))

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """What a signal's handler raises can leave one of gRPC's locks held for good, so later calls dial anew."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit, RuntimeError) as error:
            # If it lands just as a wait has let go of its lock, the failed release hides it.
            cause = error.__context__ if isinstance(error, RuntimeError) else error
            if not isinstance(cause, KeyboardInterrupt | SystemExit):
                raise
            self._interrupted += self._channels
            self._channels, self._stubs = [], {}
            raise cause from None

    def _invoke(self, operation: Operation, method: str, request: Any, longest: float | None, whole: Any = None) -> Any:
        if (session := self.contact.locator.session) and session.is_due():
            session.refresh()
        endpoint = operation.begin_attempt()
        key = (endpoint, stub_type(request))
        if (stub := self._stubs.get(key)) is None:
            channel = dial(endpoint, grpc.insecure_channel, grpc.secure_channel)
            self._channels.append(channel)
            stub = self._stubs[key] = key[1](channel)
        rpc = getattr(stub, method)
        return rpc(whole or request, metadata=endpoint.metadata, timeout=operation.timeout(longest))

    def _repeat(self, operation: Operation, attempt: Callable[[], T]) -> T:
        try:
            try:
                result = attempt()
            except (grpc.RpcError, BerthError) as error:
                if not operation.should_repeat(error):
                    raise
                import tenacity

                result = tenacity.Retrying(**operation.retry_settings())(attempt)
        except (grpc.RpcError, BerthError) as error:
            raise operation.failure(error) from None
        operation.answered()
        return result
