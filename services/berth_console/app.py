"""The web application, and what guards every request."""

import importlib
import pkgutil
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from berth_console import pages
from berth_console.routing import routes

_MAX_FORM_BYTES = 2**20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def make_app() -> web.Application:
    """The caller sets `visit.ADMIT`."""
    for module in pkgutil.walk_packages(pages.__path__, f"{pages.__name__}."):
        importlib.import_module(module.name)
    app = web.Application(middlewares=[_same_origin], client_max_size=_MAX_FORM_BYTES)
    app.add_routes([*routes, web.static("/static", Path(__file__).with_name("static"))])
    app.on_response_prepare.append(_add_headers)
    return app


@web.middleware
async def _same_origin(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A cookie's SameSite is not enough, since another port of this host is the same site."""
    if request.method not in ("GET", "HEAD") and request.headers.get("Origin", "").partition("://")[2] != request.host:
        raise web.HTTPForbidden(text="This change did not come from the console's own pages, so it was refused.")
    return await handler(request)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/static/") else "no-store"
