"""Who is calling."""

import hmac
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple

import grpc

from berth_core.errors import InputError
from berth_runtime.errors import CallError

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._@+-]{0,127}")


class Caller(NamedTuple):
    user: str
    admin: bool = False
    token: str = ""  # As histories record it: its name, or ADMINISTRATOR/NAME when one acts for the user.


# Returns whose token this is, or None if it is nobody's.
Authenticator = Callable[[str], Awaitable[Caller | None]]

caller: ContextVar[Caller] = ContextVar("caller")


def one_token(expected: str, owner: Caller) -> Authenticator:
    async def authenticate(token: str) -> Caller | None:
        return owner if token and hmac.compare_digest(token.encode(), expected.encode()) else None

    return authenticate


def checked_name(name: str, whose: str) -> str:
    """The errors do not quote the name, which may be a secret pasted in the wrong place."""
    if not _NAME.fullmatch(name):
        raise InputError(f"{whose} name takes 1 to 128 letters, digits and ._@+- and cannot start with one of .@+-")
    if name.startswith("berth_") and len(name) > 40:
        raise InputError(f'that looks like a secret, not {whose} name. "berth token list" shows the names.')
    return name


def act_for(user: str) -> None:
    """Let the rest of the call have a user's identity and rights."""
    if user != caller.get().user or caller.get().admin:
        administrator = require_admin("act for another user")
        caller.set(Caller(checked_name(user, "a user's"), token=f"{administrator.user}/{administrator.token}"))


def require_admin(doing: str) -> Caller:
    """Return the caller, or refuse the call if they are no administrator."""
    found = caller.get()
    if not found.admin:
        message = f"only an administrator may {doing}. Ask one, or use an administrator's token."
        raise CallError(grpc.StatusCode.PERMISSION_DENIED, "NOT_AN_ADMINISTRATOR", message)
    return found
