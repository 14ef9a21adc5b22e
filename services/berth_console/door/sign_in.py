"""Signing in by a token or by a link, and signing out."""

from aiohttp import web

from berth_api.v1.sign_in_pb2 import GetSignInRequest
from berth_console.api import RefusalError
from berth_console.door.guard import own_path, show
from berth_console.door.sessions import SESSIONS, go_to

_LONGEST_TOKEN = 8000

routes = web.RouteTableDef()


@routes.get("/")
async def home(_: web.Request) -> web.Response:
    return go_to("/jobs")


@routes.get("/sign-in")
async def ask(request: web.Request) -> web.Response:
    return await sign_in_page(request, request.query.get("next"))


async def sign_in_page(
    request: web.Request, wanted: object, status: int = 200, *, problem: str = "", token_error: str = ""
) -> web.Response:
    _, offer = await request.app[SESSIONS].submits.ask(GetSignInRequest())
    values = {"next": own_path(wanted), "issuer": offer.issuer, "problem": problem, "token_error": token_error}
    return show(request, "door/sign_in.html", status, **values)


@routes.post("/sign-in")
async def by_token(request: web.Request) -> web.Response:
    form, sessions = await request.post(), request.app[SESSIONS]
    token = str(form.get("token", "")).strip("\ufeff \t\r\n")
    try:
        credential = await sessions.check(token[:_LONGEST_TOKEN])
    except RefusalError as refusal:
        if refusal.status not in (401, 403):
            raise
        error = "Berth does not accept this token. Copy it again, or ask an administrator for a new one."
        return await sign_in_page(request, form.get("next"), 403, token_error=error)
    return sessions.begin(request, credential, own_path(form.get("next")))


@routes.post("/sign-in/link")
async def make_link(request: web.Request) -> web.Response:
    """For `berth console`, which sends the headers that it would send to Submit."""
    sessions, token = request.app[SESSIONS], request.headers.get("Authorization", "").removeprefix("Bearer ")
    try:
        credential = await sessions.check(token, request.headers.get("Berth-Team", ""))
    except RefusalError as refusal:
        return web.Response(status=refusal.status, text=str(refusal))
    return web.Response(text=sessions.links.add(credential["owner"], credential))


@routes.get("/sign-in/link", allow_head=False)
async def by_link(request: web.Request) -> web.Response:
    sessions = request.app[SESSIONS]
    if credential := sessions.links.take(request.query.get("code", "")):
        return sessions.begin(request, credential, "/jobs")
    if sessions.vault.read(sessions.handle(request)):
        return go_to("/jobs")
    problem = 'This link has been used, or has expired. Run "berth console" for another.'
    return await sign_in_page(request, None, 403, problem=problem)


@routes.post("/sign-out")
async def sign_out(request: web.Request) -> web.Response:
    sessions, response = request.app[SESSIONS], go_to("/sign-in")
    await sessions.end(request)
    sessions.set_cookie(request, response, "session", "", 0)
    return response
