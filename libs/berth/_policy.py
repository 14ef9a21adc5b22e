"""What both clients do about a call that fails: whether to repeat it, for how long, and what to raise."""

import time
from typing import Any

import grpc
from grpc import StatusCode

from berth._endpoint import Endpoint, Locator
from berth._errors import BerthError, InvalidRequestError, NotFoundError, SubmitUnknownError, UnavailableError

RETRY_SECONDS = 60.0
CALL_SECONDS = 120.0
# An address that has never answered is more likely wrong than restarting.
_FIRST_CONTACT_SECONDS = 5.0
# Longer than any attempt to connect. A stream that stayed open this long was in contact, even if it was silent.
_STEADY_SECONDS = 25.0

_TRANSIENT = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)  # A server that stops cancels its calls.
_ERRORS: dict[StatusCode, type[BerthError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidRequestError,
    StatusCode.ALREADY_EXISTS: InvalidRequestError,
    StatusCode.FAILED_PRECONDITION: InvalidRequestError,
    StatusCode.OUT_OF_RANGE: InvalidRequestError,
    StatusCode.NOT_FOUND: NotFoundError,
    StatusCode.UNAVAILABLE: UnavailableError,
    StatusCode.CANCELLED: UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: UnavailableError,
}
_UNSETTLED = (*_TRANSIENT, StatusCode.DEADLINE_EXCEEDED, StatusCode.UNKNOWN, StatusCode.INTERNAL)


class Contact:
    """What a client knows of its mesh."""

    def __init__(self, locator: Locator, retry_seconds: float) -> None:
        self.locator = locator
        self.retry_seconds = retry_seconds
        self.has_answered = False
        self.closed = False
        self._endpoint: Endpoint | None = None

    def endpoint(self) -> Endpoint:
        if self.closed:
            raise BerthError("the client is closed", "CLIENT_CLOSED")
        endpoint = self._endpoint = self._endpoint or self.locator.find()
        return endpoint

    def is_transient(self, error: BaseException) -> bool:
        if isinstance(error, grpc.RpcError):
            if error.code() not in _TRANSIENT or self.closed:
                return False
            self._endpoint = None  # A local mesh may come back on another port.
            return True
        return isinstance(error, UnavailableError) and (self.has_answered or self.locator.is_supervised())


class Operation:
    """One call and its repeats. `deadline` is the caller's own limit, on the monotonic clock."""

    def __init__(self, contact: Contact, deadline: float | None, *, request_id: str = "", stream: bool = False) -> None:
        self._contact = contact
        self._deadline = deadline
        self._request_id = request_id
        self._stream = stream
        self._address = ""
        self._in_doubt = False
        self._attempt_start = 0.0
        self._outage_start: float | None = None

    def begin_attempt(self) -> Endpoint:
        self._attempt_start = time.monotonic()
        endpoint = self._contact.endpoint()
        self._address = endpoint.address
        return endpoint

    def timeout(self, longest: float | None) -> float | None:
        if self._deadline is None:
            return longest
        left = max(0.0, self._deadline - time.monotonic())
        return left if longest is None else min(left, longest)

    def answered(self) -> None:
        self._contact.has_answered = True
        self._outage_start = None

    def should_repeat(self, error: BaseException) -> bool:
        now = time.monotonic()
        if self._outage_start is None or (self._stream and now - self._attempt_start > _STEADY_SECONDS):
            self._outage_start = now
        if isinstance(error, grpc.RpcError) and error.code() in _UNSETTLED:
            self._in_doubt = True
        return self._contact.is_transient(error)

    def retry_settings(self) -> dict[str, Any]:
        import tenacity  # Slow to import, and most calls succeed at once.

        return {
            "retry": tenacity.retry_if_exception(self.should_repeat),
            "wait": tenacity.wait_random_exponential(multiplier=0.05, max=1),
            "stop": self._is_out_of_time,
            "reraise": True,
        }

    def failure(self, error: grpc.RpcError | BerthError) -> BerthError:
        failure = error if isinstance(error, BerthError) else self._translate(error)
        if self._request_id and self._in_doubt and not isinstance(failure, InvalidRequestError):
            return SubmitUnknownError(
                f"{failure}\nThe jobs may or may not have been submitted. "
                f"Repeat with the request id {self._request_id}, and no job can be created twice.",
                failure.reason,
                self._request_id,
            )
        return failure

    def _is_out_of_time(self, _: object) -> bool:
        contact = self._contact
        seconds = contact.retry_seconds
        if contact.locator.fixed_address and not contact.has_answered:
            seconds = min(seconds, _FIRST_CONTACT_SECONDS)
        return self.timeout(None) == 0 or time.monotonic() - (self._outage_start or 0) >= seconds

    def _translate(self, error: grpc.RpcError) -> BerthError:
        code, reason = error.code(), _reason(error)
        kind, message = _ERRORS.get(code, BerthError), error.details() or code.name
        if kind is UnavailableError and not reason:
            message = f'Berth at {self._address} did not answer. Is it running? "berth up" starts it. ({message})'
        return kind(message, reason or code.name)


def _reason(error: grpc.RpcError) -> str:
    from google.rpc import error_details_pb2, status_pb2

    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == "grpc-status-details-bin":
            info = error_details_pb2.ErrorInfo()
            if any(detail.Unpack(info) for detail in status_pb2.Status.FromString(value).details):
                return str(info.reason)
    return ""
