"""One pool places 50,000 jobs beside a full pool, with 100,000 jobs queued there and with none"""

import statistics
import time
from pathlib import Path

from berth.replay.placement_watch import PlacementWatch
from berth_api.v1.job_pb2 import JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError

JOBS, BACKLOG = 50_000, 100_000
BACKLOG_USERS = 10
FULL_NODES = 100
REST_SECONDS = 3  # Taking the backlog in is not what is timed. Whatever it costs after this is.
TARGET_PERCENT = 10


def run(folder: Path, yardstick: float) -> list[Figure]:
    rates: dict[int, list[float]] = {0: [], BACKLOG: []}
    for turn, backlog in enumerate((0, BACKLOG, BACKLOG, 0)):  # In this order, a steady drift favours neither.
        rates[backlog].append(_placement_rate(folder / f"turn-{turn}", backlog))
    alone, beside = map(statistics.mean, rates.values())
    return [
        Figure("placements, none queued in the full pool", alone, "per s"),
        Figure(f"placements, {BACKLOG:,} queued there", beside, "per s"),
        Figure("  slower by", 100 * (1 - beside / alone), "%", decimals=1, under=TARGET_PERCENT),
    ]


def _placement_rate(folder: Path, backlog: int) -> float:
    whole_node = JobSpec(
        template=JobTemplate(command=["work"], requests={"cpu": str(plain_fleet.NODE_CPUS)}, pool="full")
    )
    requests = plain_fleet.mixed_jobs(JOBS, "open")
    nodes = {"open": JOBS // plain_fleet.JOBS_PER_NODE, "full": FULL_NODES}
    with plain_fleet.mesh_of(folder, nodes) as mesh, PlacementWatch(mesh) as watch:
        fillers = plain_fleet.submit(mesh, [SubmitJobsRequest(jobs=[whole_node] * FULL_NODES)], "filler")
        plain_fleet.await_placements(watch, FULL_NODES)
        for number in range(BACKLOG_USERS):
            plain_fleet.submit(mesh, plain_fleet.mixed_jobs(backlog // BACKLOG_USERS, "full"), f"waiter-{number}")
        time.sleep(REST_SECONDS)
        started_at = time.perf_counter()
        timed = plain_fleet.submit(mesh, requests, "timed")
        seconds = plain_fleet.await_placements(watch, FULL_NODES + JOBS) - started_at
    started = [(str(start["job"]), start["node"].partition("-")[0]) for start in plain_fleet.starts_in(folder)]
    if sorted(started) != sorted([(job, "full") for job in fillers] + [(job, "open") for job in timed]):
        raise WrongResultError("the clusters did not start just the jobs that had room, each once and in its pool")
    return JOBS / seconds
