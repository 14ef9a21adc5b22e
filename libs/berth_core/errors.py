SUPERSEDED = "a later agent has acted for this cluster; stop this one, or restart it to take over"


def other_ledger(cluster: str) -> str:
    return (
        "its agent holds runs of another ledger, and leaves them alone. Point the scheduler at that ledger again, "
        f'or run "berth clusters adopt {cluster}", which stops them'
    )


class InputError(ValueError):
    """Something that a person wrote cannot be used. The message names the cause and the remedy."""


class UnavailableError(Exception):
    """Something that Berth depends on did not answer. It is safe to try again."""


class RefusedError(Exception):
    """A sound request that what is stored does not allow. `reason` is a stable name for programs."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class NotFoundError(RefusedError):
    """What the request names does not exist."""


class AlreadyExistsError(RefusedError):
    """What the request would make exists."""


class OutOfRangeError(RefusedError):
    """The request starts at a position that is not kept."""
