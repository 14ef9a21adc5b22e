"""Turns away requests for other hosts, and answers those that no page does."""

import re
from typing import Any
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler

from berth_console.api import RefusalError
from berth_console.door.sessions import SESSIONS, go_to
from berth_console.rendering import templates
from berth_runtime.rpc.addresses import is_loopback


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    sessions = request.app[SESSIONS]
    # Another site can make its name lead here, but cannot take a loopback name.
    host = _host_of(request.headers.get("Host", ""))
    if not (is_loopback(f"{host}:0") or (host and host == _host_of(sessions.url.partition("://")[2]))):
        raise web.HTTPMisdirectedRequest(
            text='This is not the console\'s name. Its operator sets that in "consoleUrl".'
        )
    try:
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            if request.path.startswith("/static/") or request.path == "/favicon.ico":
                raise
            me = (await sessions.admit(request)).me if sessions.handle(request) else None
            missing = RefusalError(error.status, "the console has no page at this address")
            return show(request, "refusal.html", error.status, refusal=missing, me=me)
    except RefusalError as refusal:
        if refusal.status != 401:
            return show(request, "refusal.html", refusal.status, refusal=refusal)
        # A form cannot be sent again by a redirect, so its sender goes back to the page that had it.
        came_from = request.headers.get("Referer", "").partition(f"://{request.host}")[2]
        return go_to("/sign-in?" + urlencode({"next": request.raw_path if request.method == "GET" else came_from}))


def show(request: web.Request, template: str, status: int = 200, **values: Any) -> web.Response:
    """Render a page for someone who may not have signed in."""
    text = templates.get_template(template).render({"me": None, "url": request.rel_url} | values)
    return web.Response(text=text, status=status, content_type="text/html")


def own_path(wanted: object) -> str:
    """Browsers take two slashes for another host, a backslash for a slash, and skip white space."""
    return str(wanted) if re.fullmatch(r"/(?![/\\]|sign-)[!-~]{1,1500}", str(wanted)) else "/jobs"


def _host_of(authority: str) -> str:
    return re.sub(r":[0-9]+$", "", authority.lower())
