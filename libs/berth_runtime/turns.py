"""Users take turns at costly work, so that however much one asks for, another waits for one piece of it at most."""

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# Whose public call this task serves. It is empty in Berth's own work.
served_user: ContextVar[str] = ContextVar("served_user", default="")
request_bytes: ContextVar[int] = ContextVar("request_bytes", default=0)  # The size of that call's request.


_BURST_SECONDS = 0.001
_SHORTEST_REST, _LONGEST_REST = 0.00002, 0.002


class _Pace(threading.local):
    is_for_users = False  # Whether this thread is one that users take turns at.
    other_cpu = 0.0  # That of Berth's own threads, at this one's last rest.


_pace = _Pace()
_users_cpu: dict[int, float] = {}  # By thread.


def paced(items: Iterable[T]) -> Iterator[T]:
    """Yield the items. On a thread that works for users, rest after each short burst and so leave the GIL to others.

    The event loop and the ledger's writer must otherwise wait for it after each call into gRPC or the database.
    """
    if not _pace.is_for_users:
        yield from items
        return
    rest_at = time.monotonic() + _BURST_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= rest_at:
            _rest()
            rest_at = time.monotonic() + _BURST_SECONDS


def _rest() -> None:
    """The more that Berth's own threads had to do since the last rest, the longer is this one."""
    _users_cpu[threading.get_ident()] = time.thread_time()
    before, _pace.other_cpu = _pace.other_cpu, time.process_time() - sum(_users_cpu.values())
    time.sleep(min(max(2 * (_pace.other_cpu - before), _SHORTEST_REST), _LONGEST_REST))


def _work_for_users() -> None:
    _pace.is_for_users = True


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
        self._threads = ThreadPoolExecutor(users_at_once, name, _work_for_users)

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
