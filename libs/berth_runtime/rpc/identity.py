"""Who is calling."""

import hmac
import re
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import NamedTuple

import grpc

from berth_core.errors import InputError
from berth_runtime.errors import CallError

SIGN_IN_TOKEN = "sign-in"  # What histories call an ID token.

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._@+-]{0,127}")


class SignIn(NamedTuple):
    """What a caller with an ID token has beyond other callers."""

    teams: tuple[str, ...]
    limited_as: str  # A person has limits and turns of their own, so that one member cannot stall a team.
    recheck: Callable[["Caller"], None]  # Raises CallError if a stream that this caller opened must end.
    session: str = ""  # The same in all ID tokens of one sign-in. Empty if the provider does not tell.
    token_id: str = ""


class Caller(NamedTuple):
    user: str
    admin: bool = False
    token: str = ""  # As histories record it: its name, or ADMINISTRATOR/NAME when one acts for the user.
    person: str = ""  # Who signed in, also when they act for the user.
    expires_at: float | None = None
    sign_in: SignIn | None = None
    administrator: "Caller | None" = None  # Who acts for the user.
    reason: str = ""  # Why they do.

    @property
    def name(self) -> str:
        """Whom a record of an administrator's act names."""
        return self.person or self.user

    @property
    def limited_as(self) -> str:
        return self.sign_in.limited_as if self.sign_in else self.user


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


def act_for(user: str, reason: str = "") -> None:
    """Let the rest of the call have a user's identity and rights."""
    if user != caller.get().user or caller.get().admin:
        who, user = require_admin("act for another user"), checked_name(user, "a user's")
        sign_in = who.sign_in and who.sign_in._replace(limited_as=user)
        token = f"{who.name}/{who.token}"
        caller.set(who._replace(user=user, admin=False, token=token, sign_in=sign_in, administrator=who, reason=reason))


def choose_team(team: str) -> None:
    """Let the rest of a person's call be one of their teams'. Any other token has only its user."""
    who = caller.get()
    teams = who.sign_in.teams if who.sign_in else ()
    if team != who.user and team not in teams:
        ways = 'with BERTH_TEAM or "berth login --team"'
        remedy = f"Choose one of {', '.join(teams)} {ways}" if teams else "They have no teams: unset BERTH_TEAM"
        raise not_in_team(f'{who.name} is not in the team "{team[:128]}". {remedy}{", or use --as" * who.admin}.')
    caller.set(who._replace(user=team))


def not_in_team(message: str) -> CallError:
    return CallError(grpc.StatusCode.PERMISSION_DENIED, "NOT_IN_TEAM", message)


def require_admin(doing: str) -> Caller:
    """Return the caller, or refuse the call if they are no administrator."""
    found = caller.get()
    if not found.admin:
        message = f"only an administrator may {doing}. Ask one, or use an administrator's token."
        raise CallError(grpc.StatusCode.PERMISSION_DENIED, "NOT_AN_ADMINISTRATOR", message)
    return found
