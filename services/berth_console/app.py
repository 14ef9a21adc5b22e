"""The web application, and the headers of its every response."""

import importlib
import pkgutil
from pathlib import Path

from aiohttp import web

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
    """The caller sets `visit.ADMIT`, and adds the guard."""
    for module in pkgutil.walk_packages(pages.__path__, f"{pages.__name__}."):
        importlib.import_module(module.name)
    app = web.Application(client_max_size=_MAX_FORM_BYTES)
    app.add_routes([*routes, web.static("/static", Path(__file__).with_name("static"))])
    app.on_response_prepare.append(_add_headers)
    return app


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if request.path.startswith("/static/") else "no-store"
