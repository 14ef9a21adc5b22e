"""Keeps a few chunks on their way at once, which hides the time of a round trip and bounds the memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 4


def overlapped(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on threads. Unlike an executor's, it takes an item only when there is room for it."""
    pending: deque[Future[R]] = deque()
    threads = ThreadPoolExecutor(_AT_ONCE, "chunks")
    try:
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > _AT_ONCE:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
