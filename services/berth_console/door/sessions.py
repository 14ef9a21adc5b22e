"""Sessions. The browser's cookie holds the key to a credential that stays here."""

import asyncio
import secrets
import time
import weakref
from pathlib import Path
from typing import Any

from aiohttp import web

from berth_api.v1.sign_in_pb2 import WhoAmIRequest, WhoAmIResponse
from berth_console.api import RefusalError
from berth_console.door import provider
from berth_console.door.vault import Vault
from berth_console.submits import Submits
from berth_console.visit import Visit
from berth_runtime.state_dir import replace_text

_SESSION_SECONDS = 7 * 86_400
_LINK_SECONDS = 300


class Sessions:
    """A credential is a record with a `token`, a `team` and an `owner`, and a `sign_in` if it came by OIDC."""

    def __init__(self, folder: Path, submits: Submits, url: str) -> None:
        self.submits = submits
        self.url = url
        self.vault = Vault(folder / "sessions", _SESSION_SECONDS)
        self.links = Vault(folder / "links", _LINK_SECONDS)
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()
        # Cookies ignore ports, so the consoles of one host need different names.
        if not (name := folder / "name").exists():
            replace_text(name, secrets.token_hex(6))
        self._name = name.read_text().strip()

    def origin(self, request: web.Request) -> str:
        return f"{'https' if self._is_https(request) else 'http'}://{request.host}"

    def cookie(self, request: web.Request, use: str = "session") -> str:
        return f"{'__Host-' * self._is_https(request)}berth-{use}-{self._name}"

    def set_cookie(self, request: web.Request, reply: web.Response, use: str, value: str, seconds: int) -> None:
        """Lax, so that a link from elsewhere finds its reader signed in."""
        name, secure = self.cookie(request, use), self._is_https(request)
        reply.set_cookie(name, value, max_age=seconds, httponly=True, samesite="Lax", secure=secure)

    def handle(self, request: web.Request) -> str:
        return request.cookies.get(self.cookie(request), "")

    def begin(self, request: web.Request, credential: dict[str, Any], location: str) -> web.Response:
        self.vault.take(self.handle(request))
        response = go_to(location)
        self.set_cookie(request, response, "session", self.vault.add(credential["owner"], credential), _SESSION_SECONDS)
        return response

    async def check(self, token: str, team: str = "") -> dict[str, Any]:
        """Return the credential, if Submit accepts it."""
        me: WhoAmIResponse = (await self.submits.ask(WhoAmIRequest(), token, team))[1]
        return {"token": token, "team": team, "owner": me.person or me.user}

    async def admit(self, request: web.Request) -> Visit:
        credential: dict[str, Any] = {}
        try:
            credential = await self._fresh(handle := self.handle(request))
            return Visit(request, *await self.submits.ask(WhoAmIRequest(), credential["token"], credential["team"]))
        except RefusalError as refusal:
            if refusal.status not in (401, 403):
                raise
            # Submit's clock says when a token ends. One that can be refreshed gets there only if that has failed.
            if refusal.reason == "SIGN_IN_EXPIRED" and provider.sign_in_of(credential):
                raise RefusalError(503, "the sign-in provider does not answer") from None
            self.vault.take(handle)
            raise RefusalError(401, "your session has ended") from None

    async def move_to_team(self, request: web.Request, team: str) -> None:
        async with self._lock(handle := self.handle(request)):
            if credential := self.vault.read(handle):
                self.vault.replace(handle, credential | {"team": team})

    async def end(self, request: web.Request) -> None:
        async with self._lock(handle := self.handle(request)):
            if kept := provider.sign_in_of(self.vault.take(handle) or {}):
                await provider.revoke(kept)

    async def _fresh(self, handle: str) -> dict[str, Any]:
        async with self._lock(handle):
            if not (credential := self.vault.read(handle)):
                raise RefusalError(401, "you are not signed in")
            if (kept := provider.sign_in_of(credential)) and time.time() >= kept.refresh_at:
                credential |= provider.holding(await provider.refresh(kept))
                self.vault.replace(handle, credential)
        return credential

    def _lock(self, handle: str) -> asyncio.Lock:
        """A provider may end the whole sign-in if two tabs use one refresh token."""
        return self._locks.setdefault(handle, asyncio.Lock())

    def _is_https(self, request: web.Request) -> bool:
        return request.secure or self.url == f"https://{request.host.lower()}"


SESSIONS = web.AppKey("sessions", Sessions)


def go_to(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})
