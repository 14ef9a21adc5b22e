"""A future that stands for one job."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import suppress
from typing import Any


class JobFuture(Future[Any]):
    """The caller and the watcher may both try to end it, and the first one wins."""

    def __init__(self, job_id: str, classes: Sequence[type], in_sweep: bool) -> None:
        super().__init__()
        self.job_id = job_id
        self.classes = classes
        self.needs_stop = True  # Its job has neither ended, nor been cancelled with its sweep.
        self._in_sweep = in_sweep
        self._starting = threading.RLock()
        self._started = False

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self.start()  # `wait` and `as_completed` learn of a cancel only from this.
        return cancelled

    def start(self) -> None:
        with self._starting:
            if not self._started:
                self._started = True
                self.set_running_or_notify_cancel()

    def finish(self, outcome: list[Any] | BaseException) -> None:
        self.start()
        with suppress(InvalidStateError):
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome if self._in_sweep else outcome[0])

    def abandon(self) -> None:
        """Unlike `cancel`, this also ends one that is running."""
        if not self.cancel():
            self.finish(CancelledError(f"job {self.job_id} was cancelled"))
