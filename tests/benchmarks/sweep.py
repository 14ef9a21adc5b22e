"""A Job of 100,000 completions on 1,000 simulated nodes in 4 clusters, beside as many separate jobs"""

import json
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh
from berth_api.v1.job_pb2 import JOB_STATE_CANCELLED, JOB_STATE_QUEUED, JobFilter, JobSpec, JobTemplate, Manifest
from berth_api.v1.submit_pb2 import CancelJobsRequest, GetJobRequest, SubmitJobsRequest
from berth_submit.intake.validation import MAX_JOBS
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.plain_fleet import JOBS_PER_NODE, NODE_CPUS, mesh_of, starts_in

SIZE = 100_000
SMALL_PARALLELISM = 20
TARGET_CALLS = 5000


def run(folder: Path, yardstick: float) -> list[Figure]:
    figures = []
    for parallelism in (SMALL_PARALLELISM, SIZE):
        with _mesh(folder / f"waiting-{parallelism}") as mesh:
            for action, seconds in _submit_and_cancel(mesh, parallelism).items():
                name = f"{action}, parallelism {parallelism:,}"
                figures.append(Figure(name, seconds * 1000, "ms", decimals=1))
                figures.append(Figure("  against the yardstick", seconds * yardstick, "calls", under=TARGET_CALLS))
    job = JobSpec(name="sweep", template=JobTemplate(command=["true"], requests={"cpu": "1"}))
    batches = [SubmitJobsRequest(jobs=[job] * min(MAX_JOBS, SIZE - first)) for first in range(0, SIZE, MAX_JOBS)]
    separate = _placement_rate(folder / "separate", batches, [-1] * SIZE)
    grouped = _placement_rate(folder / "group", [_sweep(SIZE, cpus=1)], list(range(SIZE)))
    return [
        *figures,
        Figure("placements of separate jobs", separate, "per s"),
        Figure("placements of members", grouped, "per s"),
        Figure("  against separate jobs", grouped / separate, "times", decimals=2, at_least=1.0),
    ]


def _mesh(folder: Path) -> AbstractContextManager[PrivateMesh]:
    return mesh_of(folder, {"default": SIZE // JOBS_PER_NODE})


def _sweep(parallelism: int, cpus: int) -> SubmitJobsRequest:
    container = {"name": "main", "command": ["true"], "resources": {"requests": {"cpu": cpus}}}
    template = {"spec": {"restartPolicy": "Never", "containers": [container]}}
    spec = {"completions": SIZE, "parallelism": parallelism, "completionMode": "Indexed", "template": template}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "sweep"}, "spec": spec}
    return SubmitJobsRequest(manifests=[Manifest(filename="sweep.json", content=json.dumps(job).encode())])


def _submit_and_cancel(mesh: PrivateMesh, parallelism: int) -> dict[str, float]:
    """Time each until a reader sees its effect on every member. The members fit no node, so they all wait."""
    request = _sweep(parallelism, cpus=NODE_CPUS + 1)
    started_at = time.perf_counter()
    (group,) = mesh.api.SubmitJobs(request, metadata=mesh.credential, timeout=CALL_SECONDS).ids
    _await_all(mesh, group, JOB_STATE_QUEUED)
    submitted_at = time.perf_counter()
    cancel = CancelJobsRequest(filter=JobFilter(ids=[group]))
    count = mesh.api.CancelJobs(cancel, metadata=mesh.credential, timeout=CALL_SECONDS).count
    _await_all(mesh, group, JOB_STATE_CANCELLED)
    cancelled_at = time.perf_counter()
    if count != SIZE:
        raise WrongResultError(f"the cancel reported {count:,} of {SIZE:,} members")
    return {"submit": submitted_at - started_at, "cancel": cancelled_at - submitted_at}


def _await_all(mesh: PrivateMesh, group: str, state: int) -> None:
    deadline = time.monotonic() + CALL_SECONDS
    while True:
        job = mesh.api.GetJob(GetJobRequest(id=group), metadata=mesh.credential, timeout=CALL_SECONDS).job
        counts = {each.state: each.count for each in job.group.counts}
        if job.state == state and counts == {state: SIZE}:
            return
        if time.monotonic() > deadline:
            raise WrongResultError(f"not every member reached state {state}; the counts by state are {counts}")


def _placement_rate(folder: Path, requests: Sequence[SubmitJobsRequest], indexes: list[int]) -> float:
    """Time from the first submission to the last placement, then check what the clusters really started."""
    with _mesh(folder) as mesh, PlacementWatch(mesh) as watch:
        started_at = time.perf_counter()
        replies = [mesh.api.SubmitJobs(request, metadata=mesh.credential, timeout=CALL_SECONDS) for request in requests]
        # A group's own change of state is no placement.
        groups = set(replies[0].ids) if requests[0].manifests else set()
        placed = 0
        while placed - len(groups & watch.placed) < SIZE:
            if (latest := watch.wait_for_more(placed, CALL_SECONDS)) == placed:
                raise WrongResultError(f"placing stopped after {placed:,} of {SIZE:,} jobs")
            placed = latest
    starts = starts_in(folder)
    if {str(start["job"]) for start in starts} != watch.placed - groups:
        raise WrongResultError("the clusters did not start the jobs that were timed")
    if sorted(start.get("index", -1) for start in starts) != indexes:
        raise WrongResultError("the clusters did not start each job once, with its own index")
    return SIZE / (watch.last_placed_at - started_at)
