"""What both clients do about a call that fails: whether to repeat it, for how long, and what to raise."""

import dataclasses
import random
import time
from contextvars import ContextVar
from typing import Any

import grpc
from grpc import StatusCode

from berth._dialling import handshake_advice
from berth._endpoint import Endpoint, Locator
from berth._errors import (
    AccessDeniedError,
    BerthError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    SubmitUnknownError,
    UnavailableError,
)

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
    StatusCode.UNAUTHENTICATED: AccessDeniedError,
    StatusCode.PERMISSION_DENIED: AccessDeniedError,
    StatusCode.UNAVAILABLE: UnavailableError,
    StatusCode.CANCELLED: UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: UnavailableError,
}
_UNSETTLED = (*_TRANSIENT, StatusCode.DEADLINE_EXCEEDED, StatusCode.UNKNOWN, StatusCode.INTERNAL)

# The command line's --as, for every client that a command makes.
acting_for: ContextVar[str | None] = ContextVar("acting_for", default=None)
acting_because: ContextVar[str] = ContextVar("acting_because", default="")
_MAX_REASON_LENGTH = 1000  # Checked here too, since gRPC refuses long metadata with no useful word.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ActingEndpoint(Endpoint):
    user: str
    reason: str

    @property
    def metadata(self) -> tuple[tuple[str, Any], ...]:
        why = [("berth-reason-bin", self.reason.encode(errors="replace"))] if self.reason else []
        return (*super().metadata, ("berth-as", self.user), *why)


class Contact:
    """What a client knows of its mesh."""

    def __init__(self, locator: Locator, retry_seconds: float, as_user: str | None = None, reason: str = "") -> None:
        user = self._as_user = acting_for.get() if as_user is None else as_user
        if user is not None and not (user.strip() and user.isascii() and user.isprintable()):
            raise InvalidRequestError("the user to act for has no valid name; write it in plain ASCII", "BAD_USER")
        self._reason = reason or acting_because.get()
        if self._reason and user is None:
            message = "this reason says why you act for another user; name one (--as, as_user), or leave it out"
            raise InvalidRequestError(message, "INVALID_ARGUMENT")
        if len(self._reason) > _MAX_REASON_LENGTH:
            message = f"the reason must be at most {_MAX_REASON_LENGTH:,} characters; shorten it"
            raise InvalidRequestError(message, "INVALID_ARGUMENT")
        self.locator = locator
        self.retry_seconds = retry_seconds
        self.has_answered = False
        self.closed = False
        self._endpoint: Endpoint | None = None

    def endpoint(self) -> Endpoint:
        if self.closed:
            raise BerthError("the client is closed", "CLIENT_CLOSED")
        endpoint = self._endpoint = self._endpoint or self._find()
        if (session := self.locator.session) and (token := session.sign_in.id_token) != endpoint.token:
            return dataclasses.replace(endpoint, token=token)
        return endpoint

    def _find(self) -> Endpoint:
        found = self.locator.find()
        if self._as_user is None:
            return found
        values = {field.name: getattr(found, field.name) for field in dataclasses.fields(found) if field.init}
        return _ActingEndpoint(**values, user=self._as_user, reason=self._reason)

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
        self._endpoint: Endpoint | None = None
        self._in_doubt = False
        self._attempt_start = 0.0
        self._outage_start: float | None = None
        self._pushback: grpc.RpcError | None = None
        self._not_before = 0.0
        self._was_refused = False
        self._needs_new_token = False

    def begin_attempt(self) -> Endpoint:
        if self._pushback is not None and time.monotonic() < self._not_before:
            raise self._pushback  # The first repeat comes with no pause, and this sends it round to wait.
        self._attempt_start = time.monotonic()
        endpoint = self._contact.endpoint()
        self._address, self._endpoint = endpoint.address, endpoint
        return endpoint

    def timeout(self, longest: float | None) -> float | None:
        if self._deadline is None:
            return longest
        left = max(0.0, self._deadline - time.monotonic())
        return left if longest is None else min(left, longest)

    def answered(self) -> None:
        self._contact.has_answered = True
        self._outage_start = None
        self._was_refused = False

    def should_repeat(self, error: BaseException) -> bool:
        self._needs_new_token = self._may_refresh(error)
        if self._needs_new_token:
            self._outage_start = None
            return True
        now = time.monotonic()
        if self._outage_start is None or (self._stream and now - self._attempt_start > _STEADY_SECONDS):
            self._outage_start = now
        if isinstance(error, grpc.RpcError) and error.code() in _UNSETTLED:
            self._in_doubt = True
            self._contact.locator.pass_over(self._address)
        if error is self._pushback:
            return True
        if isinstance(error, grpc.RpcError) and error.code() is StatusCode.RESOURCE_EXHAUSTED:
            _, hint = details_of(error)
            if hint is None or self._contact.closed:
                return False
            self._contact.has_answered = True
            # Clients that were refused together should not return together.
            self._pushback, self._not_before = error, now + hint * random.uniform(1, 1.25)
            return True
        return self._contact.is_transient(error)

    def _may_refresh(self, error: BaseException) -> bool:
        """An ID token that is refused is replaced once, and again only if the new one has served for a while."""
        session = self._contact.locator.session
        is_refusal = isinstance(error, grpc.RpcError) and error.code() is StatusCode.UNAUTHENTICATED
        if not (session and is_refusal and self._endpoint):
            return False
        self._contact.has_answered = True
        if self._was_refused and not (self._stream and time.monotonic() - self._attempt_start > _STEADY_SECONDS):
            return False
        self._was_refused = True
        session.note_refusal(self._endpoint.token)
        return True

    def retry_settings(self) -> dict[str, Any]:
        import tenacity  # Slow to import, and most calls succeed at once.

        backoff = tenacity.wait_random_exponential(multiplier=0.05, max=1)
        return {
            "retry": tenacity.retry_if_exception(self.should_repeat),
            "wait": lambda state: max(backoff(state), self._pause()),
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

    def _pause(self) -> float:
        return max(0.0, self._not_before - time.monotonic())

    def _is_out_of_time(self, _: object) -> bool:
        contact = self._contact
        seconds = contact.retry_seconds
        if contact.locator.fixed_address and not contact.has_answered:
            seconds = min(seconds, _FIRST_CONTACT_SECONDS)
        left, pause = self.timeout(None), self._pause()
        if self._needs_new_token:
            return left == 0
        return (left is not None and left <= pause) or time.monotonic() + pause - (self._outage_start or 0) >= seconds

    def _translate(self, error: grpc.RpcError) -> BerthError:
        code, (reason, hint) = error.code(), details_of(error)
        kind, message = _ERRORS.get(code, BerthError), error.details() or code.name
        if code is StatusCode.RESOURCE_EXHAUSTED:
            if not reason and "larger than max" in message:  # gRPC's own refusal.
                message = f"the message is too large ({message}). A request takes up to 16 MiB; send it in parts."
                return InvalidRequestError(message, "TOO_LARGE")
            return OverloadedError(message, reason or code.name, hint)
        if code is StatusCode.UNIMPLEMENTED and message.startswith("Method not found"):
            message = f"Berth at {self._address} is too old for this call; upgrade it ({message})"
        if (
            code is StatusCode.UNAUTHENTICATED
            and (session := self._contact.locator.session)
            and "berth login" not in message
        ):
            return session.file.sign_in_again(message.rstrip("."), reason or code.name)
        if '["berth/hold"]: Berth has no such setting' in message:
            return kind("this server is too old for jobs that wait for others or are held; upgrade it", "NEEDS_UPGRADE")
        if kind is UnavailableError and not reason:
            if self._endpoint and (advice := handshake_advice(self._endpoint, message)):
                return kind(f"cannot connect to Berth at {self._address}: {advice}", "HANDSHAKE_FAILED")
            remedy = 'Is it running? "berth up" starts it.'
            if self._contact.locator.session:
                remedy = 'You are signed in there. If it has moved, run "berth login ADDRESS" or "berth logout".'
            message = f"Berth at {self._address} did not answer. {remedy} ({message})"
        return kind(message, reason or code.name)


def details_of(error: grpc.RpcError) -> tuple[str, float | None]:
    """Return an error's reason, and the seconds to wait if it has a retry hint."""
    from google.rpc import error_details_pb2, status_pb2

    info, retry, hint = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo(), None
    trailers: Any = error.trailing_metadata() or ()
    for key, value in trailers:
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                if not detail.Unpack(info) and detail.Unpack(retry):
                    hint = retry.retry_delay.ToNanoseconds() / 1e9
    return str(info.reason), hint
