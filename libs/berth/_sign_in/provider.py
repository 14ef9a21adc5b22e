"""Calls to the OIDC provider. They block."""

import dataclasses
import http.client
import json
import ssl
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlencode, urlsplit

import jwt

from berth._errors import AccessDeniedError, UnavailableError
from berth._sign_in.kept import SignIn

_CALL_SECONDS = 10
_MOST_BYTES = 2**20
_EARLY_SECONDS = 60  # How long before its end a token is refreshed, unless that is over a third of its life.
_AT_FAULT = {"invalid_client": "oidc.clientId and oidc.publicClientSecret", "invalid_scope": "oidc.scopes"}


class RefusalError(AccessDeniedError):
    """The provider's own verdict. `code` is OAuth's name for it."""

    def __init__(self, reply: dict[str, Any]) -> None:
        self.code = str(reply["error"])
        words = f" ({reply['error_description']})" if reply.get("error_description") else ""
        remedy = f". Ask the mesh's operator to check {keys}" if (keys := _AT_FAULT.get(self.code)) else ""
        super().__init__(f"the provider refused: {self.code}{words}"[:500] + remedy, "SIGN_IN_REFUSED")


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One could lead away from https."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def discover(sign_in: SignIn) -> dict[str, str]:
    """Return the provider's endpoints, by their names in its document."""
    require_protected(sign_in.issuer)
    document = _call(sign_in, f"{sign_in.issuer.rstrip('/')}/.well-known/openid-configuration", None)
    if document.get("issuer") != sign_in.issuer or not document.get("token_endpoint"):
        raise unusable(f"{sign_in.issuer} does not describe itself as an OIDC provider with that issuer")
    names = [f"{use}_endpoint" for use in ("authorization", "device_authorization", "token", "revocation")]
    return {name: require_protected(str(document[name])) for name in names if document.get(name)}


def require_protected(url: str) -> str:
    from berth_runtime.config.sign_in import is_protected  # Slow to import, and a refresh does without it.

    try:
        if is_protected(url):
            return url
    except ValueError:
        pass
    raise unusable(f'the provider has the address "{url}", which is neither https nor on loopback')


def unusable(problem: str) -> AccessDeniedError:
    return AccessDeniedError(f"{problem}. Ask the mesh's operator to check its oidc settings.", "BAD_PROVIDER")


def post(sign_in: SignIn, url: str, **form: str) -> dict[str, Any]:
    secret = {"client_secret": sign_in.client_secret} if sign_in.client_secret else {}
    return _call(sign_in, url, urlencode(form | secret | {"client_id": sign_in.client_id}).encode())


def with_tokens(sign_in: SignIn, reply: dict[str, Any], nonce: str | None = None) -> SignIn:
    """Take what the token endpoint gave. It came straight from there, so the signature is left to Submit."""
    checks: Any = {"verify_signature": False, "verify_iss": True, "verify_aud": True}
    token = str(reply.get("id_token") or "")
    if not token:
        raise unusable("the provider gave no ID token")
    try:
        claims = jwt.decode(token, options=checks, issuer=sign_in.issuer, audience=sign_in.client_id)
        life = float(claims["exp"]) - float(claims["iat"])
    except (jwt.InvalidTokenError, KeyError, TypeError, ValueError) as error:
        raise unusable(f"the provider's ID token is not valid ({error})") from None
    if nonce is not None and claims.get("nonce") != nonce:
        raise unusable("the provider's ID token is for another sign-in")
    end = time.time() + life
    return dataclasses.replace(
        with_refresh_token(sign_in, reply),
        subject=str(claims.get("sub")),
        id_token=token,
        expires_at=end,
        refresh_at=end - min(_EARLY_SECONDS, life / 3),
    )


def with_refresh_token(sign_in: SignIn, reply: dict[str, Any]) -> SignIn:
    return dataclasses.replace(sign_in, refresh_token=str(reply.get("refresh_token") or sign_in.refresh_token))


def _call(sign_in: SignIn, url: str, body: bytes | None) -> dict[str, Any]:
    try:
        if urlsplit(url).scheme == "https":
            context = ssl.create_default_context(cadata=sign_in.provider_ca_pem or None)
            route: urllib.request.BaseHandler = urllib.request.HTTPSHandler(context=context)
        else:
            route = urllib.request.ProxyHandler({})  # Plain text must stay on loopback.
        request = urllib.request.Request(url, body, {"Accept": "application/json", "User-Agent": "berth"})
        try:
            response = urllib.request.build_opener(route, _NoRedirects).open(request, timeout=_CALL_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            status, content = response.status, response.read(_MOST_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise _out_of_reach(url, str(getattr(error, "reason", error))) from None
    try:
        reply = dict(json.loads(content))
    except (ValueError, TypeError):
        reply = {}
    is_busy = status >= 500 or (status == 429 and reply.get("error") != "slow_down")
    if reply.get("error") and not is_busy and reply["error"] not in ("temporarily_unavailable", "server_error"):
        raise RefusalError(reply)
    if status >= 300 or reply.get("error"):
        raise _out_of_reach(url, f"status {status}")
    return reply


def _out_of_reach(url: str, cause: str) -> UnavailableError:
    return UnavailableError(
        f"the sign-in provider did not answer at {url} ({cause}). Try again.", "PROVIDER_UNAVAILABLE"
    )
