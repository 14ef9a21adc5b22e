"""Follows placements on a thread of its own, so that each is timed on arrival whatever the replay is waiting for."""

import threading
import time
from typing import Self

import grpc

from berth.replay.errors import ReplayError
from berth.replay.private_mesh import PrivateMesh
from berth_api.v1.job_pb2 import JOB_STATE_PLACED, JOB_STATE_RUNNING, JobFilter
from berth_api.v1.submit_pb2 import WatchJobsRequest

# A job can go from committing straight to running.
ON_A_NODE = JobFilter(states=[JOB_STATE_PLACED, JOB_STATE_RUNNING])


class PlacementWatch:
    def __init__(self, mesh: PrivateMesh, wanted: JobFilter = ON_A_NODE) -> None:
        self.placed: set[str] = set()  # Job ids.
        self.last_placed_at = 0.0  # By time.perf_counter.
        self._changed = threading.Condition()
        self._failure: str | None = None
        self._stream = mesh.api.WatchJobs(WatchJobsRequest(filter=wanted), metadata=mesh.credential)
        self._thread = threading.Thread(target=self._follow, daemon=True)

    def __enter__(self) -> Self:
        next(self._stream)  # From the first response on, no event is missed.
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.cancel()
        self._thread.join()

    def wait_for_more(self, count: int, seconds: float) -> int:
        """Return how many jobs are placed, as soon as that is more than `count`, or after `seconds`."""
        with self._changed:
            self._changed.wait_for(lambda: len(self.placed) > count or self._failure is not None, seconds)
            if self._failure is not None:
                raise ReplayError(f"the replay lost contact with its mesh: {self._failure}")
            return len(self.placed)

    def _follow(self) -> None:
        failure = "the stream of events ended"
        try:
            for response in self._stream:
                with self._changed:
                    before = len(self.placed)
                    self.placed.update([event.job_id for event in response.events])
                    if len(self.placed) > before:
                        self.last_placed_at = time.perf_counter()
                        self._changed.notify_all()
        except grpc.RpcError as error:
            failure = str(error.details())
        with self._changed:
            self._failure = failure
            self._changed.notify_all()
