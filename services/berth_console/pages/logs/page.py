"""A log's page, and the addresses from which it gets its lines."""

import contextlib
import re
import time
from typing import Any

from aiohttp import web

from berth import _results
from berth_api.v1.submit_pb2 import ReadLogsRequest
from berth_console.api import RefusalError
from berth_console.pages.job.overview import ending
from berth_console.pages.logs.following import CHECK_SECONDS, follow
from berth_console.pages.logs.reading import NO_LOG_OF_ITS_OWN, Log
from berth_console.pages.logs.rows import Place
from berth_console.pages.logs.search import MAX_CHARACTERS, Search
from berth_console.routing import page, routes
from berth_console.visit import ADMIT, Visit


@page("/jobs/{id}/log", "logs/page.html")
async def log_page(visit: Visit) -> dict[str, Any]:
    request, job, search = visit.request, await visit.job(), None
    run, text = _number(request, "run"), request.query.get("q", "")
    if len(text) > MAX_CHARACTERS or "\n" in text:
        raise RefusalError(400, f"search for up to {MAX_CHARACTERS} characters on one line")
    if text and not job.HasField("group") and not visit.is_update:
        search = Search(text, _place(request, "from") or Place(run or 1, 0), _number(request, "line") or 1)
        async with contextlib.aclosing(Log(visit.api, job.id, run).pieces(search.place)) as pieces:
            await search.read(pieces)
    shown = {"shown_run": run or "", "shown_place": _place(request, "at") or ""}
    return {"job": job, "ending": ending(_results.job(job)), "search": search, **shown}


@routes.get("/jobs/{id}/log/stream", allow_head=False)
async def stream(request: web.Request) -> web.StreamResponse:
    try:
        run, start = _number(request, "run"), _place(request, "from")
    except RefusalError as refusal:
        return web.Response(status=refusal.status, text=str(refusal))
    return await follow(request, request.match_info["id"], run, start)


@routes.get("/jobs/{id}/log/rows")
async def rows(request: web.Request) -> web.Response:
    try:
        log = Log((await request.app[ADMIT](request)).api, request.match_info["id"], _number(request, "run"))
        if stop := _place(request, "before"):
            found, earlier = await log.before(stop)
            return web.json_response({"rows": found, "earlier": earlier and str(earlier)})
        found, more = await log.after(_place(request, "from") or Place(1, 0))
        return web.json_response({"rows": found, "more": more})
    except RefusalError as refusal:
        return web.json_response({"problem": str(refusal)}, status=refusal.status)


@routes.get("/jobs/{id}/log/download", allow_head=False)
async def download(request: web.Request) -> web.StreamResponse:
    visit, response = await request.app[ADMIT](request), web.StreamResponse()
    try:
        job, run, checked = await visit.job(), _number(request, "run"), time.monotonic()
        if job.HasField("group"):
            raise RefusalError(400, NO_LOG_OF_ITS_OWN)
        response.content_type = "application/octet-stream"
        name = f"job-{job.id}-run-{run}" if run else f"job-{job.id}"
        response.headers["Content-Disposition"] = f'attachment; filename="{name}.log"'
        async with contextlib.aclosing(visit.api.stream(ReadLogsRequest(id=job.id, run=run))) as pieces:
            async for piece in pieces:
                if time.monotonic() > checked + CHECK_SECONDS:
                    await request.app[ADMIT](request)
                    checked = time.monotonic()
                await response.prepare(request)
                await response.write(piece.data)
    except RefusalError:
        if not response.prepared:
            raise
        if request.transport:
            request.transport.abort()  # So that the browser does not take a part for the whole.
    except ConnectionError:
        pass
    return response


def _number(request: web.Request, name: str) -> int | None:
    if (text := request.query.get(name)) and not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise RefusalError(400, f'"{name}" in the address must be a number from 1')
    return int(text) if text else None


def _place(request: web.Request, name: str) -> Place | None:
    text = request.query.get(name, "")
    if (place := Place.parse(text)) is None and text:
        raise RefusalError(400, f'"{name}" in the address is no place in a log; remove it')
    return place
