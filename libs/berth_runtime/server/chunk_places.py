"""Bounds the chunks of files that a service holds at once, however many callers there are."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable

_SHARED = 4
_SINGLE = 6
_SLOW = 24


class ChunkPlaces:
    """Anyone may fill the shared places. Of the others a user gets one, or one of those for slow links."""

    def __init__(self) -> None:
        self._shared = asyncio.Semaphore(_SHARED)
        self._single = asyncio.Semaphore(_SINGLE)
        self._slow: set[str] = set()
        self._windows: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._lines: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, user: str) -> AsyncIterator[Callable[[], None]]:
        """Yield what to call if the chunk is slow to travel, which leaves its place to the next user."""
        async with self._windows.setdefault(user, asyncio.Semaphore(_SHARED)):
            if not self._shared.locked():
                async with self._shared:
                    yield lambda: None
                return
            async with self._lines.setdefault(user, asyncio.Lock()):
                await self._single.acquire()
                with contextlib.ExitStack() as held:
                    held.callback(self._single.release)

                    def step_aside() -> None:
                        if user not in self._slow and len(self._slow) < _SLOW:
                            held.close()
                            self._slow.add(user)
                            held.callback(self._slow.remove, user)

                    yield step_aside
