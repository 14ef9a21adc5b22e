"""How much one agent, or whoever passes for it, can make Submit hold and do."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from berth_core.errors import UnavailableError
from berth_runtime.tasks import Pace

MAX_OPENING = 4
_OPENING_SECONDS = 10.0


class Allowance:
    """A pace for each key. A refusal takes nothing from it."""

    def __init__(self, what: str, seconds: float, burst: int) -> None:
        self._what = what
        self._paces: dict[object, Pace] = defaultdict(lambda: Pace(seconds, burst))

    def take(self, key: object) -> None:
        now, pace = time.monotonic(), self._paces[key]
        if pace.wait_at(now):
            raise UnavailableError(f"this cluster {self._what} too often. Check that only one agent serves it.")
        pace.book(now)


class Openings:
    """The calls whose first message has yet to come.

    A new one pushes out the oldest with the same bearer, or anyone who has seen a certificate could keep its agent out.
    """

    def __init__(self) -> None:
        self._waiting: dict[bytes, list[asyncio.Timeout]] = {}

    @contextlib.asynccontextmanager
    async def place(self, bearer: bytes) -> AsyncIterator[None]:
        waiting = self._waiting.setdefault(bearer, [])
        if len(waiting) >= MAX_OPENING and not (oldest := waiting.pop(0)).expired():
            oldest.reschedule(0)
        try:
            async with asyncio.timeout(_OPENING_SECONDS) as own:
                waiting.append(own)
                try:
                    yield
                finally:
                    if own in waiting:
                        waiting.remove(own)
                    if not waiting and self._waiting.get(bearer) is waiting:
                        del self._waiting[bearer]
        except TimeoutError:
            raise UnavailableError("the call's first message did not come in time. Check the network.") from None
