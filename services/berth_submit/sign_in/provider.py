"""The provider's signing keys. They are fetched in the background, so only a token with an unknown key ever waits."""

import asyncio
import json
import logging
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
import jwt

from berth_core.errors import InputError, UnavailableError
from berth_runtime.config.sign_in import Oidc, is_protected
from berth_runtime.doctor.report import Check, bounded, fine
from berth_runtime.errors import OverloadError, describe
from berth_runtime.tasks import wait_for_event

log = logging.getLogger(__name__)

# With the type of key that each takes. None is symmetric, or a public key could serve as its secret.
ALGORITHMS = {
    **{f"{family}{bits}": "RSA" for family in ("RS", "PS") for bits in (256, 384, 512)},
    **{f"ES{bits}": "EC" for bits in (256, 384, 512)},
    "EdDSA": "OKP",
}

_RENEW_SECONDS = 300.0  # So long a withdrawn key may go on working.
_RETRY_SECONDS = 15.0
_REST_SECONDS = 2.0  # Between two fetches, however many unknown keys are asked for.
_FETCH_SECONDS = 8.0
_MAX_WAITING = 256
_MAX_DOCUMENT_BYTES = 2**20
_MAX_KEYS = 100
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


class Key(NamedTuple):
    published: dict[str, Any]
    public: Any

    def suits(self, header: dict[str, Any]) -> bool:
        algorithm, published = header["alg"], self.published
        return (
            header.get("kid") in (None, published.get("kid"))
            and published.get("kty") == ALGORITHMS[algorithm]
            and published.get("alg", algorithm) == algorithm
        )


class Provider:
    def __init__(self, settings: Oidc) -> None:
        self.settings = settings
        self.authorities = _read_authorities(settings)
        self.keys: tuple[Key, ...] = ()  # Another object only when they have changed.
        self._problem = ""  # Why the last fetch failed.
        self._tried_at = float("-inf")  # When it began.
        self._wanted, self._tried = asyncio.Event(), asyncio.Event()
        self._waiting = 0

    async def run(self) -> None:
        await wait_for_event(self._wanted, None)
        while True:
            began = time.monotonic()
            try:
                keys, self._problem = await self._fetch(), ""
                if [key.published for key in keys] != [key.published for key in self.keys]:
                    self.keys = keys
            except UnavailableError as error:
                if str(error) != self._problem:
                    log.warning("%s The %d key(s) that are known stay in use.", error, len(self.keys))
                self._problem = str(error)
            self._tried_at = began
            self._tried.set()
            self._tried = asyncio.Event()
            await asyncio.sleep(_REST_SECONDS)
            await wait_for_event(self._wanted, _RETRY_SECONDS if self._problem else _RENEW_SECONDS)

    async def renew(self) -> None:
        """Wait for the keys as the provider has them now."""
        if self._waiting >= _MAX_WAITING:
            raise OverloadError("TOO_MANY_CALLS", "too many tokens wait to be checked. Try again shortly.", 1.0)
        asked = time.monotonic()
        self._waiting += 1
        try:
            while self._tried_at < asked:
                self._wanted.set()
                await self._tried.wait()
        finally:
            self._waiting -= 1
        if self._problem:
            raise UnavailableError(f"the ID token cannot be checked yet: {self._problem}")

    async def check(self) -> list[Check]:
        async def fetch() -> list[Check]:
            if not (keys := await self._fetch()):
                raise UnavailableError("the provider publishes no asymmetric signing key. Give it one, such as RS256.")
            return [fine("sign-in", f"{self.settings.issuer} publishes {len(keys)} signing key(s)")]

        return await bounded("sign-in", fetch(), f"Check that Submit can reach {self.settings.issuer}.")

    async def _fetch(self) -> tuple[Key, ...]:
        issuer = self.settings.issuer
        trust = ssl.create_default_context(cadata=self.authorities) if self.authorities else True
        try:
            async with (
                asyncio.timeout(_FETCH_SECONDS),
                # A proxy from the environment could change what comes over plain HTTP.
                aiohttp.ClientSession(
                    connector=aiohttp.TCPConnector(ssl=trust), trust_env=issuer.startswith("https:")
                ) as session,
            ):
                document = await _get(session, f"{issuer.rstrip('/')}/.well-known/openid-configuration")
                if document.get("issuer") != issuer:
                    raise ValueError(f"it calls itself {quoted(document.get('issuer'))}, and not that")
                if not is_protected(address := str(document.get("jwks_uri"))):
                    raise ValueError(f"its jwks_uri, {quoted(address)}, is not an https address")
                if not isinstance(published := (await _get(session, address)).get("keys"), list):
                    raise ValueError(f"{quoted(address)} has no list of keys")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = f"no answer in {_FETCH_SECONDS:g} s" if isinstance(error, TimeoutError) else describe(error)
            key = "oidc.ca" if isinstance(error, aiohttp.ClientSSLError) else "oidc.issuer"
            raise UnavailableError(
                f"Submit cannot get the keys of the provider {issuer}: {cause}. Check the provider, and {key}."
            ) from None
        return tuple(_signing_keys(published[:_MAX_KEYS]))


def quoted(value: object) -> str:
    """Make a stranger's words fit for a message."""
    return json.dumps(value)[:200]


async def _get(session: aiohttp.ClientSession, address: str) -> dict[str, Any]:
    async with session.get(address, allow_redirects=False) as response:  # A redirect could lead away from https.
        if response.status != 200:
            raise ValueError(f"{quoted(address)} answers with status {response.status}")
        content = bytearray()
        async for piece in response.content.iter_any():
            content += piece
            if len(content) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"{quoted(address)} is larger than 1 MiB")
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(content), dict):
            return document
    raise ValueError(f"{quoted(address)} is not a JSON object")


def _signing_keys(published: list[Any]) -> Iterator[Key]:
    """Providers also list keys for other uses, and of kinds that PyJWT lacks."""
    for each in published:
        if isinstance(each, dict) and each.get("kty") in ALGORITHMS.values() and each.get("use", "sig") == "sig":
            with suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
                yield Key(each, jwt.PyJWK(each).key)


def _read_authorities(settings: Oidc) -> str:
    """Anyone may ask for these, so all else that the file holds, such as a key, is left behind."""
    if settings.ca is None:
        return ""
    try:
        certificates = "".join(f"{each}\n" for each in _CERTIFICATE.findall(settings.ca.read_text("latin-1")))
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError):
        raise InputError(f"oidc.ca: {settings.ca} holds no readable certificate. Name a PEM file.") from None
    except OSError as error:
        raise InputError(f"oidc.ca: cannot read {settings.ca}: {error.strerror}. Name a PEM file.") from None
    return certificates
