"""Queues tasks and runs a matcher's rounds on a thread of its own."""

import math
import threading
from collections import ChainMap
from collections.abc import Callable, Iterable
from typing import Self

from berth._errors import InvalidRequestError
from berth.matcher._autoscaler import log
from berth.matcher._inputs import Offer, Task
from berth.matcher._matcher import Matcher, by_id, new_offers
from berth.matcher._results import Result
from berth.matcher._values import check_seconds


class SchedulingService:
    """Calls the assigner itself, and keeps unplaced tasks queued. Finishes still go to the matcher's `unassign`.

    Its methods are safe on any thread and in any callback. During a round they wait for its end.
    """

    def __init__(
        self,
        matcher: Matcher,
        on_result: Callable[[Result], object],
        *,
        poll_interval: float = 0.05,
        max_interval: float = 5.0,
    ) -> None:
        self._matcher = matcher
        self._on_result = on_result
        self._poll_interval = check_seconds("poll_interval", poll_interval)
        self._max_interval = check_seconds("max_interval", max_interval)
        self._lock = threading.Lock()
        self._tasks: dict[str, Task] = {}
        self._offers: dict[str, Offer] = {}
        self._changed = False
        self._last_round = -math.inf
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="berth-scheduling", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def queue_tasks(self, tasks: Iterable[Task]) -> None:
        """Put all of them at the end of the queue or, on InvalidRequestError, none."""
        tasks = list(tasks)
        with self._lock:
            self._check_open()
            self._tasks |= by_id(tasks, self._tasks)
            self._changed = True

    def remove_task(self, task_id: str) -> bool:
        """Take a task out of the queue. False says that it was not there: it may just have been assigned."""
        with self._lock:
            return self._tasks.pop(task_id, None) is not None

    def add_offers(self, offers: Iterable[Offer]) -> None:
        """Pass all of them to the next round or, on InvalidRequestError, none."""
        offers = list(offers)
        with self._lock:
            self._check_open()
            self._offers |= new_offers(offers, ChainMap(self._offers, self._matcher._held))
            self._changed = True

    def close(self) -> None:
        """Stop the rounds, and hand every offer that is still held to `on_reject`."""
        with self._lock:
            self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise InvalidRequestError("the service is closed; make a new one", "CLOSED")

    def _run(self) -> None:
        while not self._closed.wait(self._poll_interval):
            try:
                if (result := self._round_if_due()) is not None:
                    self._matcher._report_rejected(result.rejected)
                    self._on_result(result)
            except Exception:
                log.exception("a round or its on_result failed; the service carries on")
        self._matcher._report_rejected([*self._matcher._release_all(), *self._offers.values()])

    def _round_if_due(self) -> Result | None:
        with self._lock:
            now = self._matcher._clock()
            # A clock that was set back makes a round due, too.
            recent = 0 <= now - self._last_round < self._max_interval
            if recent and not self._changed and not self._matcher._has_news():
                return None
            result = self._matcher._round(self._tasks, list(self._offers.values()))
            self._offers, self._changed, self._last_round = {}, False, now
            for host, assignment in result.assignments.items():
                for assigned in assignment.tasks:
                    self._matcher.assign(self._tasks.pop(assigned.task.id), host)
            return result
