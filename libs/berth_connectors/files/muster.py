"""Holds a gang's members until all have their files, since frameworks wait only minutes for a missing rank."""

import asyncio
import contextlib
from collections.abc import Callable

_LOOK_AGAIN_SECONDS = 2.0


class Muster:
    """It stores nothing: after a restart, the members that still wait ask again."""

    def __init__(self, unstarted: Callable[[str], set[str]]) -> None:
        """`unstarted` returns the live runs of a run's gang whose commands have not begun."""
        self._unstarted = unstarted
        self._ready: set[str] = set()
        self._waiting: dict[str, asyncio.Event] = {}

    async def meet(self, uid: str) -> int:
        """Note that a member is ready, wait a little for the rest, and return how many are missing."""
        members = self._unstarted(uid)
        self._ready.add(uid)
        if members <= self._ready:
            for member in members & self._waiting.keys():
                self._waiting[member].set()
            return 0
        complete = self._waiting[uid] = asyncio.Event()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(complete.wait(), _LOOK_AGAIN_SECONDS)
        return 0 if complete.is_set() else len(members - self._ready)

    def forget(self, uid: str) -> None:
        self._ready.discard(uid)
        self._waiting.pop(uid, None)
