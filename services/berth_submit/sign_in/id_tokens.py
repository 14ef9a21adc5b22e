"""Checks an ID token, and tells which person it stands for."""

import hashlib
import re
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

import grpc
import jwt
from jwt.types import Options

from berth_runtime.config.sign_in import Oidc
from berth_runtime.errors import CallError
from berth_submit.sign_in.provider import ALGORITHMS, Provider, quoted

AGAIN = 'Sign in again with "berth login".'
BY_SUBJECT = "sub:"

_SKEW_SECONDS = 60  # By which the provider's clock may be ahead.
_LATEST = 253_402_300_799  # The end of the year 9999, and of what a timestamp holds.
_MAX_NAME = 255
_OTHER_TYPES = ("at+jwt", "logout+jwt")  # Signed by the same keys, and handed to other parties.
_SIGNATURES = jwt.PyJWS(options={"verify_signature": True, "enforce_minimum_key_length": True})
# The expiry is left to `require_unexpired`, which each call passes.
_CLAIMS: Options = {
    "verify_signature": False,
    "verify_iss": True,
    "verify_aud": True,
    "verify_nbf": True,
    "require": ["iss", "aud", "sub", "exp"],
}
_MALFORMED = "its iss, aud, sub, exp or nbf is missing or malformed. Check the provider's settings for this client."


class Person(NamedTuple):
    name: str  # From the naming claim, or sub:SUBJECT if that is missing or unverified.
    subject: str
    own_user: str  # A user's name that only this issuer and subject lead to.
    groups: frozenset[str]
    expires_at: float
    doubts: str  # What the token lacks that might have put them in a team, and the remedy.
    session: str  # What a refresh keeps and a new sign-in changes, if the provider sends such a claim.


async def verify(token: str, provider: Provider) -> Person:
    """What is wrong whoever signed it is refused first, and so costs the provider no fetch."""
    try:
        parts = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise _refused(f"it is damaged, or is no ID token. {AGAIN}") from None
    header = parts["header"]
    algorithm = str(header.get("alg"))
    if algorithm.lower() == "none" or not parts["signature"]:
        raise _refused(f"it is unsigned. {AGAIN}")
    if algorithm not in ALGORITHMS:
        raise _refused(f"its algorithm is {quoted(algorithm)}. Have the provider use one of {', '.join(ALGORITHMS)}.")
    if str(header.get("typ")).lower().removeprefix("application/") in _OTHER_TYPES or "events" in parts["payload"]:
        raise _refused(f"it is an access token or a notice of logout, and no ID token. {AGAIN}")
    _check_claims(token, parts["payload"], provider.settings)
    person = _person(parts["payload"], provider.settings)
    require_unexpired(person)
    if not _is_signed(token, header, provider):
        await provider.renew()
        if not _is_signed(token, header, provider):
            raise _refused(f"its signature is not from a key that the provider publishes. {AGAIN}")
    return person


def require_unexpired(person: Person) -> None:
    if (late := time.time() - person.expires_at) >= 0:
        message = f"the ID token was refused: it expired {late:,.0f} s ago. {AGAIN}"
        raise CallError(grpc.StatusCode.UNAUTHENTICATED, "SIGN_IN_EXPIRED", message)


def _is_signed(token: str, header: dict[str, Any], provider: Provider) -> bool:
    for key in provider.keys:
        if key.suits(header):
            with suppress(jwt.PyJWTError):
                _SIGNATURES.decode(token, key.public, [header["alg"]])
                return True
    return False


def _check_claims(token: str, claims: dict[str, Any], settings: Oidc) -> None:
    issuer, client = settings.issuer, settings.client_id
    try:
        jwt.decode(token, options=_CLAIMS, issuer=issuer, audience=client, leeway=_SKEW_SECONDS)
    except jwt.InvalidIssuerError:
        raise _refused(f'its issuer is {quoted(claims["iss"])}, and this mesh trusts "{issuer}". {AGAIN}') from None
    except jwt.InvalidAudienceError:
        raise _refused(f'its audience is {quoted(claims["aud"])}, and this mesh is "{client}". {AGAIN}') from None
    except jwt.ImmatureSignatureError:
        raise _refused("it is not valid yet. Check the clocks of the provider and of Submit.") from None
    except (jwt.PyJWTError, TypeError, OverflowError):
        raise _refused(_MALFORMED) from None
    if claims.get("azp", client) != client:
        raise _refused(f'it was issued to the client {quoted(claims["azp"])}, and not to "{client}". {AGAIN}')
    if not (_is_name(claims["sub"]) and isinstance(claims["exp"], int | float) and 0 <= claims["exp"] <= _LATEST):
        raise _refused(_MALFORMED)


def _person(claims: dict[str, Any], settings: Oidc) -> Person:
    subject = claims["sub"]
    name, doubt_on_name = _name(claims, settings.name_claim)
    groups, doubt_on_groups = _groups(claims, settings.groups_claim)
    name = name or BY_SUBJECT + subject
    readable = re.sub(r"^(?=[.@+-])|[^A-Za-z0-9._@+-]", "_", name)[:100]
    own_user = f"{readable}+{hashlib.sha256(f'{settings.issuer} {subject}'.encode()).hexdigest()[:12]}"
    session = str(claims.get("auth_time") or claims.get("sid") or "")
    return Person(name, subject, own_user, groups, float(claims["exp"]), doubt_on_name + doubt_on_groups, session)


def _name(claims: dict[str, Any], claim: str) -> tuple[str, str]:
    name = claims.get(claim)
    if not isinstance(name, str) or not _is_name(name) or name.startswith(BY_SUBJECT):
        return "", f' The token has no usable claim "{claim}": check oidc.nameClaim and oidc.scopes.'
    if claim == "email" and claims.get("email_verified") not in (True, "true"):
        return "", " The token does not say that the email address is verified, so it does not count: verify it."
    return name, ""


def _groups(claims: dict[str, Any], claim: str) -> tuple[frozenset[str], str]:
    listed, elsewhere = claims.get(claim), claims.get("_claim_names")
    if isinstance(listed, str | list):
        names = [listed] if isinstance(listed, str) else listed
        return frozenset(sys.intern(str(each)) for each in names if isinstance(each, str | int)), ""
    if claims.get("hasgroups") or (isinstance(elsewhere, dict) and claim in elsewhere):
        return frozenset(), (
            " The provider left the groups out, since there are too many: "
            "have it send only those that are assigned to this application."
        )
    return frozenset(), f' The token has no claim "{claim}": check oidc.groupsClaim, oidc.scopes and the provider.'


def _is_name(value: object) -> bool:
    """It goes into the ledger, logs and terminals."""
    return isinstance(value, str) and 0 < len(value) <= _MAX_NAME and value.isprintable()


def _refused(problem: str) -> CallError:
    return CallError(grpc.StatusCode.UNAUTHENTICATED, "SIGN_IN_REFUSED", f"the ID token was refused: {problem}")
