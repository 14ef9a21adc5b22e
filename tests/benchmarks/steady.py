"""Jobs that run for a second arrive at random, at half the rate that the mesh can sustain"""

import functools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np

from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh
from berth_api.v1.job_pb2 import JOB_STATE_PLACED, JOB_STATE_RUNNING, JOB_STATE_SUCCEEDED, JobFilter, JobSpec
from berth_api.v1.submit_pb2 import SubmitJobsRequest, WatchJobsRequest
from berth_submit.intake.validation import MAX_JOBS
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError

NODES = 500
JOB_SECONDS = 1
FLOOD_JOBS, FLOOD_REQUEST_JOBS = 80_000, 1000
STEADY_SECONDS = 15
TICK_SECONDS = 0.01  # The client sends what has come due this often. A job's wait for the tick counts.
SEED = 1
TARGET_CALLS = 500


class Progress:
    """When each job was first heard to have a node, by time.perf_counter, and how many have finished."""

    def __init__(self) -> None:
        self.placed_at: dict[str, float] = {}
        self.finished = 0

    def await_finished(self, count: int) -> None:
        seen, since = self.finished, time.monotonic()
        while self.finished < count:
            time.sleep(0.05)
            if self.finished > seen:
                seen, since = self.finished, time.monotonic()
            elif time.monotonic() - since > CALL_SECONDS:
                raise WrongResultError(f"only {seen:,} of {count:,} jobs finished")


def run(folder: Path, yardstick: float) -> list[Figure]:
    folder /= "state"
    jobs = plain_fleet.mixed_jobs(MAX_JOBS)[0].jobs[:]
    for job in jobs:
        job.template.annotations["simulated.berth/duration"] = str(JOB_SECONDS)
    with plain_fleet.mesh_of(folder, {"main": NODES}) as mesh, _following(mesh) as progress:
        flood = [SubmitJobsRequest(jobs=jobs[:FLOOD_REQUEST_JOBS])] * (FLOOD_JOBS // FLOOD_REQUEST_JOBS)
        started_at = time.perf_counter()
        flooded = plain_fleet.submit(mesh, flood, "flood")
        progress.await_finished(len(flooded))
        top_rate = len(flooded) / (max(progress.placed_at.values()) - started_at)
        ids, due_at = _send_steadily(mesh, jobs, top_rate / 2)
        progress.await_finished(len(flooded) + len(ids))
    plain_fleet.check_starts(folder, flooded + ids)
    waits = np.array([progress.placed_at[job_id] for job_id in ids]) - due_at
    median, high, longest = np.percentile(waits, [50, 99, 100])
    return [
        Figure("top rate, with jobs finishing", top_rate, "per s"),
        Figure("arrivals", len(ids) / STEADY_SECONDS, "per s"),
        Figure("due to placed, median", median * 1000, "ms", decimals=1),
        Figure("due to placed, longest", longest * 1000, "ms", decimals=1),
        Figure("due to placed, 99th percentile", high * 1000, "ms", decimals=1),
        Figure("  against the yardstick", high * yardstick, "calls", under=TARGET_CALLS),
    ]


def _send_steadily(mesh: PrivateMesh, jobs: Sequence[JobSpec], rate: float) -> tuple[list[str], np.ndarray]:
    """Send without waiting for answers, so that a slow mesh does not slow its own arrivals."""
    offsets = np.random.default_rng(SEED).uniform(0, STEADY_SECONDS, int(rate * STEADY_SECONDS))
    due_at = np.sort(offsets) + time.perf_counter()
    request_of = functools.cache(lambda count: SubmitJobsRequest(jobs=jobs[:count]))
    calls, sent = [], 0
    while sent < len(due_at):
        time.sleep(TICK_SECONDS - time.perf_counter() % TICK_SECONDS)
        if count := min(int(due_at.searchsorted(time.perf_counter())) - sent, len(jobs)):
            request = request_of(count)
            calls.append(mesh.api.SubmitJobs.future(request, metadata=mesh.credential, timeout=CALL_SECONDS))
            sent += count
    return [job_id for call in calls for job_id in call.result().ids], due_at


@contextmanager
def _following(mesh: PrivateMesh) -> Iterator[Progress]:
    progress = Progress()
    wanted = JobFilter(states=[JOB_STATE_PLACED, JOB_STATE_RUNNING, JOB_STATE_SUCCEEDED])
    stream = mesh.api.WatchJobs(WatchJobsRequest(filter=wanted), metadata=mesh.credential)
    next(stream)  # From the first response on, no event is missed.

    def follow() -> None:
        with suppress(grpc.RpcError):  # Jobs are then seen not to finish.
            for response in stream:
                now = time.perf_counter()
                for event in response.events:
                    progress.placed_at.setdefault(event.job_id, now)
                    progress.finished += event.state == JOB_STATE_SUCCEEDED

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        stream.cancel()
        thread.join()
