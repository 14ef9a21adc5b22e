"""Turns away requests for other hosts and changes from other sites, and shows every refusal."""

import re
from contextlib import suppress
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
        _check_origin(request)
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        if request.path.startswith("/static/") or request.path == "/favicon.ico":
            raise
        return await _refuse(request, RefusalError(error.status, "the console has no page at this address"))
    except web.HTTPRequestEntityTooLarge:
        problem = (
            f"a form may hold {request.client_max_size // 2**20} MiB. Go back and shorten it, or use the command line"
        )
        return await _refuse(request, RefusalError(413, problem))
    except RefusalError as refusal:
        return await _refuse(request, refusal)


def _check_origin(request: web.Request) -> None:
    """A cookie's SameSite is not enough, since another port or scheme of this host can be the same site."""
    sessions, origin = request.app[SESSIONS], request.headers.get("Origin", "")
    if request.method in ("GET", "HEAD") or origin in (sessions.origin(request), f"https://{request.host}"):
        return
    if origin and origin == sessions.url:
        problem = "the proxy before the console alters the Host header. Its operator must have it passed on unchanged"
        raise RefusalError(403, problem)
    raise RefusalError(403, "this change did not come from the console's own pages, so it was refused")


async def _refuse(request: web.Request, refusal: RefusalError) -> web.Response:
    if refusal.status == 401:
        # A form cannot be sent again by a redirect, so its sender goes back to the page that had it.
        came_from = request.headers.get("Referer", "").partition(f"://{request.host}")[2]
        return go_to("/sign-in?" + urlencode({"next": request.raw_path if request.method == "GET" else came_from}))
    me = None
    if refusal.status != 503 or refusal.reason:  # Otherwise Submit is silent, and would be waited for again.
        with suppress(RefusalError):
            me = (await request.app[SESSIONS].admit(request)).me
    return show(request, "refusal.html", refusal.status, refusal=refusal, me=me, is_form=request.method == "POST")


def show(request: web.Request, template: str, status: int = 200, **values: Any) -> web.Response:
    """Render a page for someone who may not have signed in."""
    text = templates.get_template(template).render({"me": None, "url": request.rel_url} | values)
    return web.Response(text=text, status=status, content_type="text/html")


def own_path(wanted: object) -> str:
    """Browsers take two slashes for another host, a backslash for a slash, and skip white space."""
    return str(wanted) if re.fullmatch(r"/(?![/\\]|sign-)[!-~]{1,1500}", str(wanted)) else "/jobs"


def _host_of(authority: str) -> str:
    return re.sub(r":[0-9]+$", "", authority.lower())
