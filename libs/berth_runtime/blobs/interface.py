"""What the store asks of the place that holds its bytes."""

import re
from collections.abc import Iterable
from typing import Protocol

from berth_core.errors import NotFoundError, RefusedError

_KEY = re.compile(r"[\w-][\w.-]{0,199}(/[\w-][\w.-]{0,199})*", re.ASCII)


class StoreFullError(RefusedError):
    def __init__(self, cause: str) -> None:
        super().__init__("STORE_FULL", f"the store is full: {cause}. Ask an administrator to make room")


class Blobs(Protocol):
    """Every method is safe to repeat, and raises UnavailableError if the place cannot be used.

    A key is a relative path of letters, digits, ".", "_" and "-", of which no part starts with ".". It names the same
    file in a folder and in a bucket, so that common tools can copy one to the other. No key is the folder of another.
    """

    place: str  # For people. It holds no credential.

    async def put(self, key: str, data: bytes) -> None:
        """The blob is durable when this returns, and nobody ever reads part of it. Raises StoreFullError."""

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """Return fewer bytes than `length` if the blob ends sooner. Raises NotFoundError."""

    async def delete(self, keys: Iterable[str]) -> None:
        """A key that names nothing is passed over."""


def checked(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise ValueError(f"{key!r} is not a key")
    return key


def missing(key: str) -> NotFoundError:
    return NotFoundError("NOT_IN_STORE", f'the store has lost "{key}". Ask an administrator to run "berth doctor"')
