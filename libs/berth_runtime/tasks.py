"""Long-lived and background work on the event loop."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import grpc
import tenacity

from berth_core.errors import UnavailableError
from berth_runtime.errors import describe

log = logging.getLogger(__name__)

_EXPECTED = (grpc.aio.AioRpcError, asyncio.InvalidStateError, UnavailableError)
_REPEAT_WARNING_SECONDS = 60


async def keep_running(what: str, work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` again whenever it ends or fails, after a short random pause."""
    last: tuple[str, float] = ("", 0.0)
    async for attempt in tenacity.AsyncRetrying(
        wait=tenacity.wait_random(0.05, 0.4), retry=tenacity.retry_if_exception_type(Exception)
    ):
        with attempt:
            try:
                await work()
                raise UnavailableError("it ended")
            except Exception as error:
                problem = describe(error)
                if problem != last[0] or time.monotonic() - last[1] > _REPEAT_WARNING_SECONDS:
                    last = problem, time.monotonic()
                    fault = None if isinstance(error, _EXPECTED) else error
                    log.warning("%s: %s; trying again", what, problem, exc_info=fault)
                raise


async def until_first_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Run all at once. When one ends, cancel the others, and raise what it raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    first = done.pop()
    if first.cancelled():  # gRPC reports a call that was cancelled elsewhere this way.
        raise UnavailableError("the call was cancelled")
    first.result()


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set or the time is up, and clear it."""
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
    event.clear()


class Pace:
    """Spaces out work whose cost is mostly fixed. A few turns may come at once, so only a steady flow is slowed."""

    def __init__(self, seconds: float, burst: float) -> None:
        self._seconds = seconds
        self._credit = (burst - 1) * seconds
        self._next = -math.inf

    def wait_at(self, now: float) -> float:
        """Return the seconds until the next turn, and leave it untaken."""
        return max(self._next - now, 0.0)

    def is_rested(self, now: float) -> bool:
        """Say whether a whole burst may come."""
        return self._next <= now - self._credit

    def book(self, now: float) -> float:
        """Take the next turn, and return the seconds until it begins."""
        turn = max(self._next, now - self._credit)
        self._next = turn + self._seconds
        return max(turn - now, 0.0)

    async def wait(self) -> None:
        if seconds := self.book(time.monotonic()):
            await asyncio.sleep(seconds)


class Background:
    """Tasks that must go on when the call that began them is cancelled."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def finish(self, seconds: float) -> None:
        """Let the tasks end, and cancel those that take too long."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._tasks:
                    await asyncio.wait(self._tasks)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            fault = None if isinstance(error, _EXPECTED) else error
            log.warning("background work failed: %s", describe(error), exc_info=fault)
