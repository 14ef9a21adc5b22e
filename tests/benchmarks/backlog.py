"""A million jobs wait for room: memory, CPU while nothing happens, and the time that a new job takes"""

import json
import statistics
import time
from pathlib import Path

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh
from berth_api.v1.job_pb2 import JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_submit.intake.validation import MAX_JOBS
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.process_usage import cpu_seconds, peak_mib

RUNS = 1
BACKLOG, USERS, NODES = 1_000_000, 10, 500
FILLER_CPUS = 100  # Leaves room on every node for the new jobs, and none for those that wait.
WAITING_CPUS = (32, 48, 64, 96)
NEW_JOBS = 60
REST_SECONDS = 0.05
IDLE_SECONDS = 62  # Retention and the check of the limits come once a minute.
TARGET_MIB, TARGET_PERCENT, TARGET_RATIO = 500, 2, 2


def run(folder: Path, yardstick: float) -> list[Figure]:
    folder /= "state"
    every_service = {"services": {}}
    with plain_fleet.mesh_of(folder, {"main": NODES}, every_service) as mesh, PlacementWatch(mesh) as watch:
        pids = json.loads((folder / "pids.json").read_text())
        with_room = plain_fleet.submit(mesh, [SubmitJobsRequest(jobs=[_job(FILLER_CPUS)] * NODES)], "filler")
        plain_fleet.await_placements(watch, NODES)
        on_empty = _time_new_jobs(mesh, watch, with_room)
        intake_seconds = _queue_backlog(mesh)
        _time_new_job(mesh, watch, with_room)  # The queue takes jobs in order, so it now has all the others.
        idle = _idle_percents(pids)
        on_full = _time_new_jobs(mesh, watch, with_room)
        peaks = {name: peak_mib(pid) for name, pid in pids.items()}
        if json.loads((folder / "pids.json").read_text()) != pids:
            raise WrongResultError("a service died and was restarted")
    plain_fleet.check_starts(folder, with_room)
    return [
        Figure("jobs accepted", BACKLOG / intake_seconds, "per s"),
        *(Figure(f"peak memory, {name}", mib, "MiB", under=TARGET_MIB) for name, mib in peaks.items()),
        Figure("idle CPU, all processes", sum(idle.values()), "% of a core", decimals=2, under=TARGET_PERCENT),
        *(Figure(f"idle CPU, {name}", percent, "% of a core", decimals=2) for name, percent in idle.items()),
        Figure("submit to placed, empty queue", on_empty * 1000, "ms", decimals=1),
        Figure(f"submit to placed, {BACKLOG:,} queued", on_full * 1000, "ms", decimals=1),
        Figure("  ratio", on_full / on_empty, "times", decimals=2, at_most=TARGET_RATIO),
    ]


def _job(cpus: int) -> JobSpec:
    return JobSpec(template=JobTemplate(command=["work"], requests={"cpu": str(cpus), "memory": "1Gi"}))


def _queue_backlog(mesh: PrivateMesh) -> float:
    request = SubmitJobsRequest(jobs=[_job(cpus) for cpus in WAITING_CPUS] * (MAX_JOBS // len(WAITING_CPUS)))
    started_at = time.perf_counter()
    accepted = sum(len(plain_fleet.submit(mesh, [request], f"user-{n % USERS}")) for n in range(BACKLOG // MAX_JOBS))
    if accepted != BACKLOG:
        raise WrongResultError(f"{accepted:,} of {BACKLOG:,} jobs were accepted")
    return time.perf_counter() - started_at


def _idle_percents(pids: dict[str, int]) -> dict[str, float]:
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(IDLE_SECONDS)
    return {name: 100 * (cpu_seconds(pid) - before[name]) / IDLE_SECONDS for name, pid in pids.items()}


def _time_new_jobs(mesh: PrivateMesh, watch: PlacementWatch, ids: list[str]) -> float:
    return statistics.median(_time_new_job(mesh, watch, ids) for _ in range(NEW_JOBS))


def _time_new_job(mesh: PrivateMesh, watch: PlacementWatch, ids: list[str]) -> float:
    """Its user is one of those who wait, so it ranks behind nearly the whole queue. Its id is added to `ids`."""
    time.sleep(REST_SECONDS)
    started_at = time.perf_counter()
    ids += plain_fleet.submit(mesh, [SubmitJobsRequest(jobs=[_job(1)])], "user-0")
    if watch.wait_for_more(len(ids) - 1, CALL_SECONDS) < len(ids):
        raise WrongResultError(f"job {ids[-1]} was not placed within {CALL_SECONDS} s")
    return watch.last_placed_at - started_at
