"""Keeps pages up to date with server-sent events, at a bounded cost to the scheduler."""

import asyncio
import contextlib
import json
import time
import weakref
from collections.abc import Awaitable, Callable

from aiohttp import web

from berth_console.api import RefusalError
from berth_console.visit import ADMIT, Visit

_PAUSE_SECONDS = 1.5
_FIRST_PAUSE_SECONDS = 0.05  # The page may lack a slow part, or have been out of view.
_SHARE = 0.05  # Of the time goes to redrawing, over all open pages, unless that would leave one too stale.
_STALE_SECONDS, _MOST_STALE_SECONDS = 4.0, 60.0  # The first grows by a second for each open page.


class _Drawing:
    """The latest version of one address for one caller, which all their tabs share."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._html = ""
        self.due = 0.0

    async def latest(self, draw: Callable[[], Awaitable[str]]) -> str:
        async with self._lock:
            if (began := time.monotonic()) >= self.due:
                self._html = await draw()
                rest = (time.monotonic() - began) * len(_drawings) / _SHARE
                self.due = time.monotonic() + min(rest, _STALE_SECONDS + len(_drawings), _MOST_STALE_SECONDS)
            return self._html


_drawings = weakref.WeakValueDictionary[object, _Drawing]()


async def open_stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
    await response.prepare(request)
    return response


async def send(response: web.StreamResponse, event: str, data: object = None) -> None:
    await response.write(f"event: {event}\ndata: {json.dumps(data)}\n\n".encode())


async def follow(request: web.Request, draw: Callable[[Visit], Awaitable[str]]) -> web.StreamResponse:
    response, shown, due = await open_stream(request), "", time.monotonic() + _FIRST_PAUSE_SECONDS
    with contextlib.suppress(ConnectionError):
        while request.transport:  # A page that was left must not hold back those that are open.
            if (left := due - time.monotonic()) > 0:
                await asyncio.sleep(min(left, _PAUSE_SECONDS))
                continue
            due = time.monotonic() + _PAUSE_SECONDS
            try:
                visit = await request.app[ADMIT](request)
                drawing = _drawings.setdefault((visit.api.token, visit.api.team, request.path_qs), _Drawing())
                html = await drawing.latest(lambda: draw(visit))  # noqa: B023
            except RefusalError as refusal:
                await send(response, "signed-out" if refusal.status == 401 else "trouble", str(refusal))
                continue
            await send(response, "update", None if html == shown else html)
            shown, due = html, max(time.monotonic() + _PAUSE_SECONDS, drawing.due)
    return response
