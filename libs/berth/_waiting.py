"""The bookkeeping of a wait for jobs to end."""

import time
from collections.abc import Callable, Sequence

from berth import _requests, _results
from berth._errors import BerthError, WaitTimeoutError
from berth._types import Job, JobState
from berth_api.v1 import submit_pb2

OnEnd = Callable[[str, JobState], object]

# Even with a timeout of 0, there must be time to ask whether the jobs have ended.
_FIRST_LOOK_SECONDS = 10.0
_FINAL = [state for state in JobState if state.is_final]


class Waiting:
    def __init__(self, timeout: float | None, on_end: OnEnd | None) -> None:
        now = time.monotonic()
        self.deadline = None if timeout is None else now + min(timeout, 1e9)
        self.first_look_deadline = self.deadline and max(self.deadline, now + _FIRST_LOOK_SECONDS)
        self._timeout = timeout
        self._on_end = on_end
        self._open: dict[str, None] = {}  # An ordered set.
        self._watched: set[str] = set()

    def begin(self, jobs: Sequence[Job]) -> None:
        self._open = dict.fromkeys(job.id for job in jobs)
        for job in jobs:
            self._note(job.id, job.state)

    @property
    def is_over(self) -> bool:
        return not self._open

    def next_watch(self) -> submit_pb2.WatchJobsRequest:
        """With no cursor, a watch begins with each job's present state, so nothing falls between two watches."""
        self._watched = set(list(self._open)[: _requests.MAX_IDS])
        return _requests.watch_jobs({"ids": self._watched, "states": _FINAL}, "")

    def take(self, response: submit_pb2.WatchJobsResponse) -> bool:
        """Return whether this watch has nothing more to wait for."""
        for event in _results.events(response, ""):
            self._note(event.job_id, event.state)
        return not self._watched

    def explain(self, error: BerthError) -> BerthError:
        if self.deadline is not None and (time.monotonic() >= self.deadline or error.reason == "DEADLINE_EXCEEDED"):
            first, others = next(iter(self._open)), len(self._open) - 1
            jobs = f"job {first} and {others:,} more have" if others else f"job {first} has"
            return WaitTimeoutError(f"{jobs} not ended after {self._timeout:g} s", "WAIT_TIMEOUT")
        return error

    def _note(self, job_id: str, state: JobState) -> None:
        if state.is_final and job_id in self._open:
            del self._open[job_id]
            self._watched.discard(job_id)
            if self._on_end:
                self._on_end(job_id, state)
