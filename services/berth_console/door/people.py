"""Signing in through the mesh's OIDC provider, and choosing a team."""

import dataclasses
from contextlib import suppress
from urllib.parse import urlencode

from aiohttp import web

from berth._sign_in.flows import Flow
from berth._sign_in.kept import SignIn
from berth._sign_in.provider import discover
from berth_api.v1.sign_in_pb2 import GetSignInRequest, WhoAmIRequest
from berth_console.api import RefusalError
from berth_console.door import provider
from berth_console.door.guard import own_path, show
from berth_console.door.sessions import SESSIONS, go_to
from berth_console.door.sign_in import sign_in_page

_ATTEMPT_SECONDS = 600
_CALLBACK = "/callback"  # That of `berth login`, so that one registration serves both on loopback.

routes = web.RouteTableDef()


@routes.get("/sign-in/provider")
async def leave(request: web.Request) -> web.Response:
    """The attempt is kept in a cookie, so that strangers cost the console no room."""
    sessions, wanted = request.app[SESSIONS], own_path(request.query.get("next"))
    try:
        flow, endpoint = await _flow(request)
    except RefusalError as refusal:
        return await sign_in_page(request, wanted, 502, problem=str(refusal))
    response = go_to(flow.page(endpoint, sessions.origin(request) + _CALLBACK))
    sessions.set_cookie(request, response, "attempt", f"{flow.verifier}.{wanted.encode().hex()}", _ATTEMPT_SECONDS)
    return response


@routes.get(_CALLBACK, allow_head=False)
async def come_back(request: web.Request) -> web.Response:
    sessions, answer, wanted = request.app[SESSIONS], dict(request.query), "/jobs"
    verifier, _, written = request.cookies.get(sessions.cookie(request, "attempt"), "").partition(".")
    with suppress(ValueError):
        wanted = own_path(bytes.fromhex(written).decode())
    try:
        flow, _ = await _flow(request, verifier)
        if not flow.is_ours(answer):
            raise RefusalError(403, "this sign-in took too long, or began in another tab or browser. Try again.")
        sign_in = await provider.call(flow.finish, answer, sessions.origin(request) + _CALLBACK)
        _, me = await sessions.submits.ask(WhoAmIRequest(signing_in=True), sign_in.id_token)
    except RefusalError as refusal:
        return await sign_in_page(request, wanted, 403, problem=str(refusal))
    location = "/sign-in/team?" + urlencode({"next": wanted}) if len(me.teams) > 1 else wanted
    response = sessions.begin(request, {"team": "", "owner": me.person} | provider.holding(sign_in), location)
    sessions.set_cookie(request, response, "attempt", "", 0)
    return response


@routes.get("/sign-in/team")
async def offer_teams(request: web.Request) -> web.Response:
    me, wanted = (await request.app[SESSIONS].admit(request)).me, own_path(request.query.get("next"))
    return show(request, "door/team.html", me=me, next=wanted) if me.teams else go_to(wanted)


@routes.post("/sign-in/team")
async def choose_team(request: web.Request) -> web.Response:
    sessions, form = request.app[SESSIONS], await request.post()
    if (team := str(form.get("team", ""))) not in (await sessions.admit(request)).me.teams:
        raise RefusalError(403, "you are not in that team")
    await sessions.move_to_team(request, team)
    return go_to(own_path(form.get("next")))


async def _flow(request: web.Request, verifier: str = "") -> tuple[Flow, str]:
    """Return an attempt, and the provider's page."""
    _, offer = await request.app[SESSIONS].submits.ask(GetSignInRequest())
    if not offer.issuer:
        raise RefusalError(404, "this mesh has no sign-in provider. Use a token.")
    client = {"issuer": offer.issuer, "client_id": offer.client_id, "client_secret": offer.client_secret}
    sign_in = SignIn("", provider_ca_pem=offer.ca_pem, **client)
    found = await provider.call(discover, sign_in)
    if "authorization_endpoint" not in found:
        raise RefusalError(502, "the provider has no page to sign in at. Ask the mesh's operator to check it.")
    sign_in = dataclasses.replace(
        sign_in, token_endpoint=found["token_endpoint"], revocation_endpoint=found.get("revocation_endpoint", "")
    )
    return Flow(sign_in, offer.scopes, lambda _: None, verifier), found["authorization_endpoint"]
