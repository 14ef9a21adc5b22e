"""Who is calling."""

import hmac
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple


class Caller(NamedTuple):
    user: str
    admin: bool = False


# Returns whose token this is, or None if it is nobody's.
Authenticator = Callable[[str], Awaitable[Caller | None]]

caller: ContextVar[Caller] = ContextVar("caller")


def one_token(expected: str, owner: Caller) -> Authenticator:
    async def authenticate(token: str) -> Caller | None:
        return owner if token and hmac.compare_digest(token.encode(), expected.encode()) else None

    return authenticate
