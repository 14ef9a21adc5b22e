"""Calls to the OIDC provider, on behalf of a session."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from berth._errors import AccessDeniedError, BerthError
from berth._sign_in import provider
from berth._sign_in.kept import SignIn
from berth_console.api import RefusalError

T = TypeVar("T")

_REST_SECONDS = 5  # After a refresh that got no answer.
_threads = ThreadPoolExecutor(8)  # Their own, so that a silent provider holds up nothing else.


async def call(work: Callable[..., T], *arguments: object) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)
    except BerthError as error:
        raise RefusalError(401 if isinstance(error, AccessDeniedError) else 503, str(error)) from None


def holding(sign_in: SignIn) -> dict[str, Any]:
    """Return a credential's fields for it."""
    return {"token": sign_in.id_token, "sign_in": dataclasses.asdict(sign_in)}


def sign_in_of(credential: dict[str, Any]) -> SignIn | None:
    """Return None unless the credential can be refreshed."""
    kept = credential.get("sign_in", {})
    return SignIn(**kept) if kept.get("refresh_token") else None


async def refresh(kept: SignIn) -> SignIn:
    def ask() -> SignIn:
        reply = provider.post(kept, kept.token_endpoint, grant_type="refresh_token", refresh_token=kept.refresh_token)
        return provider.with_tokens(kept, reply)

    try:
        return await call(ask)
    except RefusalError as refusal:
        if refusal.status == 401:
            raise
        return dataclasses.replace(kept, refresh_at=time.time() + _REST_SECONDS)


async def revoke(kept: SignIn) -> None:
    """The session has ended here, whatever the provider says."""
    form = {"token": kept.refresh_token, "token_type_hint": "refresh_token"}
    with suppress(RefusalError):
        if kept.revocation_endpoint:
            await call(lambda: provider.post(kept, kept.revocation_endpoint, **form))
