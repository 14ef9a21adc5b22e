"""Lets a page open at once, and leaves its slow parts to the first live update."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from berth_console.visit import Visit

_PATIENCE_SECONDS = 0.3
T = TypeVar("T")


async def if_quick(visit: Visit, read: Callable[[], Awaitable[T]], *, large: bool = False) -> T | None:
    """Return None where the page should show its loading state. What is known to be `large` is not even tried."""
    if visit.is_update:
        return await read()
    try:
        return None if large else await asyncio.wait_for(read(), _PATIENCE_SECONDS)
    except TimeoutError:
        return None
