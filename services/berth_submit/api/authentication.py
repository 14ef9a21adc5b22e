"""Tells whose a token is, from a copy of the valid tokens that is renewed every second."""

import asyncio
import hashlib
import hmac
import re
import secrets
import time

import grpc

from berth_core.errors import UnavailableError
from berth_ledger import tokens
from berth_ledger.db.database import Ledger
from berth_runtime.errors import CallError, OverloadError
from berth_runtime.rpc.identity import Authenticator, Caller
from berth_runtime.tasks import wait_for_event

STATE_FOLDER_TOKEN = "state-folder"

_SECRET = re.compile(r"berth_[A-Za-z0-9_-]{43}")
_RENEW_SECONDS = 1.0
_REST_SECONDS = 0.05  # Between two reads, however many unknown tokens arrive.
_TRUSTED_SECONDS = 5.0  # An older copy may lack a revocation.
_MAX_WAITING = 256


def new_secret() -> str:
    return f"berth_{secrets.token_urlsafe(32)}"


def digest(secret: str) -> bytes:
    """A secret has 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


class Credentials:
    def __init__(
        self, ledger: Ledger, folder_secret: str, folder_owner: str, people: Authenticator | None = None
    ) -> None:
        """`people` takes the ID tokens."""
        self._people = people
        self._ledger = ledger
        self._folder_digest = digest(folder_secret)
        self._folder_owner = Caller(folder_owner, admin=True, token=STATE_FOLDER_TOKEN)
        self._valid: dict[bytes, tokens.Token] = {}
        self._read_at = float("-inf")  # When the read that gave the copy began.
        self._wanted, self._renewed = asyncio.Event(), asyncio.Event()
        self._waiting = 0

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            self._valid, self._read_at = await self._ledger.read(tokens.valid), began
            self._renewed.set()
            self._renewed = asyncio.Event()
            await asyncio.sleep(_REST_SECONDS)
            await wait_for_event(self._wanted, _RENEW_SECONDS)

    async def authenticate(self, secret: str) -> Caller | None:
        key = digest(secret)
        if secret and hmac.compare_digest(key, self._folder_digest):
            return self._folder_owner
        if secret.startswith("ey") and secret.count(".") == 2:  # A JWT.
            if self._people is None:
                message = (
                    "this mesh has no sign-in, so it takes no ID token. Use a token of Berth's, or configure oidc."
                )
                raise CallError(grpc.StatusCode.UNAUTHENTICATED, "SIGN_IN_REFUSED", message)
            return await self._people(secret)
        if not _SECRET.fullmatch(secret):
            return None
        if key not in self._valid or time.monotonic() - self._read_at > _TRUSTED_SECONDS:
            if self._waiting >= _MAX_WAITING:
                raise OverloadError("TOO_MANY_CALLS", "too many tokens wait to be checked. Try again shortly.", 1.0)
            await self.renew()  # Another Submit may just have made it.
        token = self._valid.get(key)
        if token is None or (token.expires_at is not None and token.expires_at <= time.time()):
            return None
        return Caller(token.owner, bool(token.admin), token.name, expires_at=token.expires_at)

    async def renew(self) -> None:
        """Wait for a copy that has every change made before now."""
        asked = time.monotonic()
        self._waiting += 1
        try:
            async with asyncio.timeout(_TRUSTED_SECONDS):
                while self._read_at < asked:
                    self._wanted.set()
                    await self._renewed.wait()
        except TimeoutError:
            raise UnavailableError("tokens cannot be checked while the ledger is out of reach") from None
        finally:
            self._waiting -= 1
