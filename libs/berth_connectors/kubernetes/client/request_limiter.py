"""Bounds the requests in flight, and lets the urgent ones go first."""

import asyncio
from collections import deque


class RequestLimiter:
    def __init__(self, count: int) -> None:
        self._free = count
        self._urgent: deque[asyncio.Future[None]] = deque()
        self._patient: deque[asyncio.Future[None]] = deque()

    async def take(self, *, urgent: bool) -> None:
        if self._free:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._patient).append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back()
            raise

    def give_back(self) -> None:
        while waiting := self._urgent or self._patient:
            if not (turn := waiting.popleft()).done():
                turn.set_result(None)
                return
        self._free += 1
