"""Runs long work on the agent's event loop without keeping reservations waiting."""

import asyncio
import time
from typing import TypeVar

from berth_core.syntax.steps import Steps

T = TypeVar("T")
_WORK_SECONDS = 0.05  # Most samples take less, and never pause.
_PAUSE_SECONDS = 0.002  # A call needs several turns of the loop, which a pause of 0 would not give it.


async def with_pauses(steps: Steps[T]) -> T:
    pause_at = time.monotonic() + _WORK_SECONDS
    try:
        while True:
            next(steps)
            if time.monotonic() > pause_at:
                await asyncio.sleep(_PAUSE_SECONDS)
                pause_at = time.monotonic() + _WORK_SECONDS
    except StopIteration as end:
        result: T = end.value
        return result
