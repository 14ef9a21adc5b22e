"""What the client raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berth._types import Drain


class BerthError(Exception):
    """The message is for people and may change. `reason` is for programs and does not."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class InvalidRequestError(BerthError):
    """The request was refused as it stands, and nothing changed."""


class NotFoundError(BerthError):
    """There is no such job or cluster."""


class AccessDeniedError(BerthError):
    """The token is not valid, or its user may not do this."""


class OverloadedError(BerthError):
    """A limit was reached. The same call may succeed in `retry_after` seconds; if that is None, waiting won't help."""

    def __init__(self, message: str, reason: str = "", retry_after: float | None = None) -> None:
        super().__init__(message, reason)
        self.retry_after = retry_after


class UnavailableError(BerthError):
    """No mesh was found, or it did not answer in time."""


class SubmitUnknownError(UnavailableError):
    """The jobs may or may not be stored. Submitting them again with `request_id` cannot make a second copy."""

    def __init__(self, message: str, reason: str = "", request_id: str = "") -> None:
        super().__init__(message, reason)
        self.request_id = request_id


class ExecutorError(BerthError):
    """A call's job gave neither a value nor an exception of its own. `reason` says why."""

    def __init__(self, message: str, reason: str = "", job_id: str = "") -> None:
        super().__init__(message, reason)
        self.job_id = job_id


class DrainError(BerthError):
    """A node is cordoned, but not empty. `drain` says what is left, and `reason` is NOT_DRAINED or TIMED_OUT."""

    def __init__(self, message: str, reason: str = "", drain: "Drain | None" = None) -> None:
        super().__init__(message, reason)
        self.drain = drain


class WaitTimeoutError(BerthError, TimeoutError):
    """The time to wait ran out. The jobs carry on."""
