"""Runs a transfer for the asyncio client. It hashes and uses the disk throughout, so it belongs on a thread."""

import asyncio
import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

from berth._files.common import Call
from berth._retry import Contact
from berth._transport import Transport
from berth._types import Progress

T = TypeVar("T")


async def on_thread(contact: Contact, work: Callable[[Call, Progress], T], progress: Progress | None) -> T:
    """`progress` is called on the event loop. Once this is cancelled and has returned, nothing more is written."""
    loop, own = asyncio.get_running_loop(), copy.copy(contact)
    transport = Transport(own)

    def call(method: str, request: Any) -> Any:
        contact.endpoint()  # It raises once the client is closed.
        return transport.call(method, request)

    def report(done: int, total: int) -> None:
        own.endpoint()
        if progress:
            loop.call_soon_threadsafe(progress, done, total)

    thread = ThreadPoolExecutor(1, "transfer")
    result = loop.run_in_executor(thread, work, call, report)
    thread.shutdown(wait=False)
    try:
        with closing(transport):
            return await asyncio.shield(result)
    finally:
        await asyncio.gather(result, return_exceptions=True)
