"""Runs the reading of requests so that it holds up neither the event loop nor another user."""

import itertools
import time
from typing import Generic, TypeVar

from berth_core.syntax.steps import Steps
from berth_runtime.turns import Turns, paced

T = TypeVar("T")

_INLINE_SECONDS = 0.002
_TURN_SECONDS = 0.02
_INLINE_BYTES = 64 * 1024
_SMALL_BYTES = 2**20


class Pacer:
    def __init__(self) -> None:
        self._thread = Turns("intake", 1)  # More threads would only share the GIL.
        # A request that is half read takes several times its size, so only a few are.
        self._small = Turns("small-requests", 16)
        self._large = Turns("large-requests", 4)

    async def run(self, steps: Steps[T], size: int, *, has_files: bool) -> T:
        """Do the steps for a request of `size` bytes. If the caller leaves, the rest of them are dropped."""
        work = _Work(steps)
        try:
            if size <= _INLINE_BYTES and not has_files:  # With aliases, even a small file can have a long step.
                work.advance(_INLINE_SECONDS)
            if not work.results:
                async with (self._small if size <= _SMALL_BYTES else self._large).take():
                    while not work.results:
                        await self._thread.in_thread(work.advance, work.stop)
        finally:
            steps.close()
        return work.results[0]


class _Work(Generic[T]):
    def __init__(self, steps: Steps[T]) -> None:
        self.steps = steps
        self.results: list[T] = []
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True

    def advance(self, seconds: float = _TURN_SECONDS) -> None:
        until = time.monotonic() + seconds
        try:
            for _ in paced(itertools.repeat(None)):
                next(self.steps)
                if self._is_stopped or time.monotonic() >= until:
                    return
        except StopIteration as end:
            self.results.append(end.value)
