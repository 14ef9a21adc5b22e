"""Turns functions into pages, which stay live, and into actions. The guard shows the refusals that they raise."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from aiohttp import web

from berth_console import live
from berth_console.rendering import templates
from berth_console.visit import ADMIT, Visit

routes = web.RouteTableDef()

View = Callable[[Visit], Awaitable[Mapping[str, Any]]]
Act = Callable[[Visit, Any], Awaitable["Done | web.StreamResponse"]]


class Done(NamedTuple):
    """Where to go after an action, and what to say there."""

    location: str
    notice: str = ""


def render(visit: Visit, template: str, values: Mapping[str, Any], status: int = 200) -> web.Response:
    text = templates.get_template(template).render(values, me=visit.me, url=visit.request.rel_url)
    return web.Response(text=text, status=status, content_type="text/html")


def page(path: str, template: str) -> Callable[[View], View]:
    """Serve a template with a view's values. The same address streams new versions of the template's block `live`."""

    def add(view: View) -> View:
        async def draw_live(visit: Visit) -> str:
            found = templates.get_template(template)
            context = found.new_context({**await view(visit), "me": visit.me, "url": visit.request.rel_url})
            return "".join(found.blocks["live"](context))

        @routes.get(path)
        async def handle(request: web.Request) -> web.StreamResponse:
            if request.headers.get("Accept") == "text/event-stream":
                if "live" not in templates.get_template(template).blocks:
                    return web.Response(status=204)
                return await live.follow(request, draw_live)
            visit = await request.app[ADMIT](request)
            return render(visit, template, await view(visit))

        return view

    return add


def action(path: str) -> Callable[[Act], Act]:
    """Serve a form. The function gets its fields, and may render a confirmation, or the form with its errors."""

    def add(act: Act) -> Act:
        @routes.post(path)
        async def handle(request: web.Request) -> web.StreamResponse:
            result = await act(await request.app[ADMIT](request), await request.post())
            if not isinstance(result, Done):
                return result
            response = web.Response(status=303, headers={"Location": result.location})
            if result.notice:  # Not in the address, where a link could put words in the console's mouth.
                response.set_cookie("berth-notice", result.notice[:500].encode().hex(), max_age=30, samesite="Strict")
            return response

        return act

    return add
