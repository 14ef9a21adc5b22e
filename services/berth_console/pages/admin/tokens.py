"""Users' tokens."""

import time
from collections.abc import Mapping
from typing import Any

from berth_api.v1 import token_pb2 as pb
from berth_console.api import RefusalError
from berth_console.pages.admin.forms import PAGE_SIZE, Field, Form, Outcome, Typed, change, query_of
from berth_console.routing import Done, page
from berth_console.visit import Visit


@page("/admin/tokens", "admin/tokens.html")
async def tokens(visit: Visit) -> Mapping[str, Any]:
    query = query_of(visit)
    request = pb.ListTokensRequest(user=query["user"], page_size=PAGE_SIZE, page_token=query["page"])
    found, error = pb.ListTokensResponse(), ""
    try:
        found = await visit.api.call(request)
    except RefusalError as refusal:
        if refusal.status != 400:
            raise
        error = str(refusal)
    shown = [(each, _state(each)) for each in found.tokens]
    return {"tokens": shown, "following": found.next_page_token, "user": query["user"], "error": error}


@change("/admin/tokens/create")
async def create(visit: Visit, query: Typed) -> Form:
    async def run(typed: Typed) -> Outcome:
        request = pb.CreateTokenRequest(
            user=typed["user"],
            name=typed["name"],
            admin=bool(typed["admin"]),
            lifetime_seconds=typed.seconds("lifetime"),
            reason=typed["reason"],
        )
        made = await visit.api.call(request)
        advice = "It goes in BERTH_TOKEN, and also signs in to the console."
        return Outcome(f'The token "{made.token.name}" of {made.token.user}', made.secret, advice)

    fields = [
        Field("user", "User", "Whom the token identifies.", value=query["user"], required=True, cue="^a user's name"),
        Field(
            "name",
            "Name",
            "What jobs' histories call it. It is never reused.",
            value="default",
            required=True,
            cue="^a token's name|has or had a token",
        ),
        Field("lifetime", "Lifetime", "Such as 90d. Without one, it never expires.", cue="token must last"),
        Field("admin", "Give it an administrator's rights", type="checkbox"),
    ]
    return Form("Create a token", "Its secret is shown once.", "Create the token", "/admin/tokens", run, fields)


@change("/admin/tokens/revoke")
async def revoke(visit: Visit, query: Typed) -> Form:
    user, name = query["user"] or visit.me.user, query["name"]
    what = f'the token "{name}" of {user}'

    async def run(typed: Typed) -> Done:
        await visit.api.call(pb.RevokeTokenRequest(user=user, name=name, reason=typed["reason"]))
        return Done("/admin/tokens", f"Revoked {what}.")

    explanation = "This ends the token and its open streams for good. Its jobs go on."
    if (user, name) == (visit.me.user, visit.me.token):
        explanation += " You are signed in with it, and will be signed out."
    return Form(f"Revoke {what}", explanation, "Revoke the token", "/admin/tokens", run, danger=True)


def _state(token: pb.Token) -> str:
    if token.revoke_time.seconds:
        return "revoked"
    return "expired" if 0 < token.expire_time.seconds <= time.time() else "valid"
