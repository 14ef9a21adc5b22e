"""What the client raises."""


class BerthError(Exception):
    """The message is for people and may change. `reason` is for programs and does not."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class InvalidRequestError(BerthError):
    """The request was refused as it stands, and nothing changed."""


class NotFoundError(BerthError):
    """There is no such job or cluster."""


class UnavailableError(BerthError):
    """No mesh was found, or it did not answer in time."""


class SubmitUnknownError(UnavailableError):
    """The jobs may or may not be stored. Submitting them again with `request_id` cannot make a second copy."""

    def __init__(self, message: str, reason: str = "", request_id: str = "") -> None:
        super().__init__(message, reason)
        self.request_id = request_id


class WaitTimeoutError(BerthError, TimeoutError):
    """The time to wait ran out. The jobs carry on."""
