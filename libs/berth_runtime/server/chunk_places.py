"""Bounds the chunks of files that a service holds at once, however many callers there are."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

_SHARED = 4
_SINGLE = 6


class ChunkPlaces:
    """Anyone may fill the shared places. Of the others a user gets one, so a few slow senders hold nobody up."""

    def __init__(self) -> None:
        self._shared = asyncio.Semaphore(_SHARED)
        self._single = asyncio.Semaphore(_SINGLE)
        self._windows: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._lines: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, user: str) -> AsyncIterator[None]:
        async with self._windows.setdefault(user, asyncio.Semaphore(_SHARED)):
            if self._shared.locked():
                async with self._lines.setdefault(user, asyncio.Lock()), self._single:
                    yield
            else:
                async with self._shared:
                    yield
