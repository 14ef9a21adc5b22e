"""Sends a page the end of a log, and then what is added to it."""

import asyncio
import contextlib
import time

from aiohttp import web

from berth_console.api import RefusalError
from berth_console.live import open_stream, send
from berth_console.pages.logs.reading import Log
from berth_console.pages.logs.rows import Place, Splitter
from berth_console.visit import ADMIT

CHECK_SECONDS = 2.0
# Output that comes faster scrolls out of the page unseen. So the page goes to the end, and can ask for earlier lines.
_BYTES_A_SECOND = 512 * 1024
_BYTES_A_ROW = 100
_REST_SECONDS = 0.5


async def follow(request: web.Request, job_id: str, run: int | None, start: Place | None) -> web.StreamResponse:
    response = await open_stream(request)
    with contextlib.suppress(ConnectionError):
        follower = _Follower(request, response, start)
        while True:
            try:
                await follower.while_signed_in(job_id, run)
                await send(response, "end")
                break
            except RefusalError as refusal:
                if refusal.status < 429:
                    await send(response, "signed-out" if refusal.status == 401 else "refused", str(refusal))
                    break
                await send(response, "trouble", str(refusal))
                await asyncio.sleep(CHECK_SECONDS)
    return response


class _Follower:
    def __init__(self, request: web.Request, response: web.StreamResponse, start: Place | None) -> None:
        self._request = request
        self._response = response
        self._start = start

    async def while_signed_in(self, job_id: str, run: int | None) -> None:
        admit = self._request.app[ADMIT]
        copying = asyncio.create_task(self._copy(Log((await admit(self._request)).api, job_id, run)))
        try:
            while not (await asyncio.wait([copying], timeout=CHECK_SECONDS))[0]:
                await admit(self._request)
                await send(self._response, "alive")
            await copying
        finally:
            copying.cancel()
            await asyncio.gather(copying, return_exceptions=True)

    async def _copy(self, log: Log) -> None:
        while True:
            if self._start is None:
                rows, earlier = await log.before(end := await log.end())
                await send(self._response, "last", {"rows": rows, "earlier": earlier and str(earlier)})
                self._start = rows[-1].place if rows else end
            if await self._keeps_up(log, self._start):
                return
            self._start = None
            await asyncio.sleep(_REST_SECONDS)

    async def _keeps_up(self, log: Log, start: Place) -> bool:
        splitter, room, since = Splitter(), float(_BYTES_A_SECOND), time.monotonic()
        async with contextlib.aclosing(log.pieces(start, follow=True)) as pieces:
            async for piece in pieces:
                now = time.monotonic()
                room, since = min(room + (now - since) * _BYTES_A_SECOND, _BYTES_A_SECOND), now
                if (room := room - _BYTES_A_ROW * piece.data.count(b"\n")) < 0:
                    return False
                if rows := splitter.add(piece):
                    room -= min(sum(len(row.text) for row in rows), len(piece.data))
                    await send(self._response, "rows", rows)
                    self._start = rows[-1].place
        return True
