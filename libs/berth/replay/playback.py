"""Submits a workload and follows it until each job is placed or has no room."""

import time
from collections.abc import Hashable
from dataclasses import dataclass

from berth.replay.errors import ReplayError
from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh
from berth.replay.workload import Workload
from berth_api.v1.submit_pb2 import WAIT_REASON_NO_CLUSTER, WAIT_REASON_NO_ROOM, ExplainJobRequest
from berth_core.model import GPU

# Asking the mesh whether it is done takes time from placing, so the replay asks only after a silence.
QUIET_SECONDS = 0.5
LONGEST_QUIET_SECONDS = 4.0
STALL_SECONDS = 120.0


class Observer:
    """Told how a replay is going. Override what is of interest."""

    def starting(self) -> None:
        """The clock is about to start."""

    def progressed(self, placed: int) -> None:
        """This many jobs are placed so far."""

    def paused(self) -> None:
        """Placing has stopped, perhaps for good, and the replay is about to find out."""


@dataclass(frozen=True)
class Outcome:
    placed: int
    unplaced: int
    conflicts: int
    seconds: float
    gpus_allocated: int
    gpus_total: int
    job_ids: list[str]  # In the workload's order.
    warnings: list[str]

    @property
    def placements_per_second(self) -> float:
        return self.placed / self.seconds if self.seconds else 0.0


def play(mesh: PrivateMesh, workload: Workload, observer: Observer) -> Outcome:
    job_ids: list[str] = []
    warnings: list[str] = []
    with PlacementWatch(mesh) as watch:
        observer.starting()
        started_at = time.perf_counter()
        for request in workload.requests():
            response = mesh.api.SubmitJobs(request, metadata=mesh.credential, timeout=CALL_SECONDS)
            job_ids += response.ids
            warnings += response.warnings
            observer.progressed(len(watch.placed))
        _await_end(mesh, watch, dict(zip(job_ids, workload.shapes, strict=True)), observer)
    clusters = mesh.clusters()
    return Outcome(
        placed=len(watch.placed),
        unplaced=len(job_ids) - len(watch.placed),
        conflicts=sum(cluster.conflict_count for cluster in clusters),
        seconds=watch.last_placed_at - started_at if watch.placed else 0.0,
        gpus_allocated=sum(cluster.used.get(GPU, 0) for cluster in clusters),
        gpus_total=sum(cluster.capacity.get(GPU, 0) for cluster in clusters),
        job_ids=job_ids,
        warnings=list(dict.fromkeys(warnings)),
    )


def _await_end(mesh: PrivateMesh, watch: PlacementWatch, shapes: dict[str, Hashable], observer: Observer) -> None:
    placed, quiet, moved_at = 0, QUIET_SECONDS, time.monotonic()
    while placed < len(shapes):
        if (latest := watch.wait_for_more(placed, quiet)) > placed:
            placed, moved_at = latest, time.monotonic()
            observer.progressed(placed)
            continue
        observer.paused()
        obstacle = _why_not_over(mesh, watch, shapes, placed)
        if len(watch.placed) == placed:
            if obstacle is None:
                return
            if time.monotonic() - moved_at > STALL_SECONDS:
                raise ReplayError(
                    f"the replay gave up after {placed:,} of {len(shapes):,} jobs: none was placed for "
                    f"{STALL_SECONDS:.0f} s, yet {obstacle}"
                )
        quiet = min(quiet * 2, LONGEST_QUIET_SECONDS)
    observer.paused()


def _why_not_over(mesh: PrivateMesh, watch: PlacementWatch, shapes: dict[str, Hashable], placed: int) -> str | None:
    # "No room" is final only if no reservation, which may yet be dropped, held room while the jobs were explained.
    return _clusters_busy(mesh, placed) or _job_with_hope(mesh, watch, shapes) or _clusters_busy(mesh, placed)


def _clusters_busy(mesh: PrivateMesh, placed: int) -> str | None:
    clusters = mesh.clusters()
    for cluster in clusters:
        if not cluster.ready:
            return f'cluster "{cluster.name}" is not ready: {cluster.message}'
        if cluster.reservation_count:
            return f'cluster "{cluster.name}" has {cluster.reservation_count:,} open reservations.'
    runs = sum(cluster.run_count for cluster in clusters)
    return None if runs == placed else f"the clusters hold {runs:,} runs."


def _job_with_hope(mesh: PrivateMesh, watch: PlacementWatch, shapes: dict[str, Hashable]) -> str | None:
    one_per_shape = {shape: job_id for job_id, shape in shapes.items() if job_id not in watch.placed}
    for job_id in one_per_shape.values():
        answer = mesh.api.ExplainJob(ExplainJobRequest(id=job_id), metadata=mesh.credential, timeout=CALL_SECONDS)
        if answer.reason not in (WAIT_REASON_NO_ROOM, WAIT_REASON_NO_CLUSTER):
            return f"job {job_id} is not short of room: {answer.summary}"
    return None
