"""Users take turns at costly work, so that however much one asks for, another waits for one piece of it at most."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# Whose public call this task serves. It is empty in Berth's own work.
served_user: ContextVar[str] = ContextVar("served_user", default="")


async def finish(work: asyncio.Future[Any]) -> None:
    """Wait for work that cannot be taken back, however often this task is cancelled. Its result is dropped."""
    while not work.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([work])
    if not work.cancelled():
        work.exception()


class Turns:
    """Each user has one turn at a time, and then goes behind the other users who wait."""

    def __init__(self, name: str, users_at_once: int) -> None:
        self._places = asyncio.Semaphore(users_at_once)
        self._lines: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._threads = ThreadPoolExecutor(users_at_once, name)

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        """Wait for the served user's turn. A task that has a turn must not ask the same object for another."""
        async with self._lines.setdefault(served_user.get(), asyncio.Lock()), self._places:
            yield

    async def in_thread(self, work: Callable[[], T], stop: Callable[[], None]) -> T:
        """Take a turn, and run `work` off the event loop. If the caller leaves, `stop` asks the work to end.

        The turn lasts until the work has ended, so that a user gains nothing by calling and hanging up.
        """
        async with self.take():
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                stop()
                await finish(running)
                raise

    def close(self) -> None:
        self._threads.shutdown(wait=False)
