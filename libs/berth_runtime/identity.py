"""Who is calling."""

import hmac
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple

import grpc

from berth_runtime.failures import CallError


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


def require_admin(doing: str) -> Caller:
    """Return the caller, or refuse the call if they are no administrator."""
    found = caller.get()
    if not found.admin:
        message = f"only an administrator may {doing}. Ask one, or use an administrator's token."
        raise CallError(grpc.StatusCode.PERMISSION_DENIED, "NOT_AN_ADMINISTRATOR", message)
    return found
