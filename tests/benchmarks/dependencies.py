"""100,000 jobs that wait for one, one that waits for 100,000, and a chain of 1,000, on 1,000 simulated nodes"""

import contextlib
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import berth
from berth.replay.placement_watch import ON_A_NODE, PlacementWatch
from berth.replay.private_mesh import PrivateMesh
from berth_api.v1.job_pb2 import (
    DEPENDENCY_KIND_SUCCESS,
    JOB_STATE_SUCCEEDED,
    Dependency,
    JobFilter,
    JobSpec,
    JobTemplate,
)
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_connectors.simulated.script import DURATION
from berth_submit.intake.validation import MAX_JOBS
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError

RUNS = 1
SIZE, LINKS, LONE_JOBS = 100_000, 1000, 50
REST_SECONDS = 0.05
TARGET_SHARE, TARGET_TIMES = 0.5, 2
STARTED = JobFilter(states=[*ON_A_NODE.states, JOB_STATE_SUCCEEDED])  # A short run may be heard of only at its end.

Awaited = dict[str, Sequence[str]]  # For each job, those that it waits for.


def run(folder: Path, yardstick: float) -> list[Figure]:
    with _scene(folder / "plain") as scene:
        scene.submit([_job()] * SIZE)
        plain = SIZE / scene.place()
    with _scene(folder / "fan-out") as scene:
        first = scene.submit([_job(ends=True)])
        scene.submit([_job(after=first)] * SIZE)
        fan_out = SIZE / scene.place()
    with _scene(folder / "fan-in") as scene:
        scene.submit([_job(after=scene.submit([_job(ends=True)] * SIZE))])
        fan_in = SIZE / scene.place()
    with _scene(folder / "chain") as scene:
        names = [f"link-{number}" for number in range(LINKS)]
        pairs = itertools.pairwise(names)
        scene.submit([_job(names[0], ends=True), *(_job(name, [before], ends=True) for before, name in pairs)])
        link = scene.place() / LINKS
        lone = statistics.median(scene.place_one() for _ in range(LONE_JOBS))
    return [
        Figure("plain placement", plain, "per s"),
        Figure(f"{SIZE:,} that wait for one", fan_out, "per s"),
        Figure("  against plain placement", fan_out / plain, "times", decimals=2, at_least=TARGET_SHARE),
        Figure(f"one that waits for {SIZE:,}", fan_in, "per s"),
        Figure("  against plain placement", fan_in / plain, "times", decimals=2, at_least=TARGET_SHARE),
        Figure("a lone job, submit to placed", lone * 1000, "ms", decimals=1),
        Figure(f"each link of a chain of {LINKS:,}", link * 1000, "ms", decimals=1),
        Figure("  against a lone job", link / lone, "times", decimals=2, under=TARGET_TIMES),
    ]


def check(lines: Sequence[Mapping[str, Any]], awaited: Awaited) -> None:
    """By the clusters' journals, each job started once, and not before all that it waits for had succeeded."""
    starts = [(str(line["job"]), line["time"]) for line in lines if line["event"] == "start"]
    if sorted(job for job, _ in starts) != sorted(awaited):
        raise WrongResultError("the clusters did not start each job once")
    ends = {
        str(line["job"]): line["time"] for line in lines if line["event"] == "end" and line["reason"] == "completed"
    }
    for job, started_at in starts:
        for other in awaited[job]:
            if other not in ends or started_at < ends[other]:
                raise WrongResultError(f"job {job} started before job {other} had succeeded")


def _job(name: str = "", after: Sequence[str] = (), *, ends: bool = False) -> JobSpec:
    template = JobTemplate(command=["work"], requests={"cpu": "1"}, annotations={DURATION: "0"} if ends else {})
    dependencies = [Dependency(kind=DEPENDENCY_KIND_SUCCESS, jobs=after)] if after else []
    return JobSpec(name=name, template=template, dependencies=dependencies)


class _Scene:
    """Its pool is paused until all is submitted, so that no job ends before those that wait for it exist."""

    def __init__(self, mesh: PrivateMesh, client: berth.Client, watch: PlacementWatch) -> None:
        self._mesh, self._client, self._watch = mesh, client, watch
        self.awaited: Awaited = {}
        client.set_pool_state("default", "paused")

    def submit(self, jobs: Sequence[JobSpec]) -> list[str]:
        requests = [SubmitJobsRequest(jobs=jobs[first : first + MAX_JOBS]) for first in range(0, len(jobs), MAX_JOBS)]
        ids = plain_fleet.submit(self._mesh, requests, "user")
        by_name = {job.name: job_id for job, job_id in zip(jobs, ids, strict=True)}
        for job, job_id in zip(jobs, ids, strict=True):
            self.awaited[job_id] = [by_name.get(other, other) for each in job.dependencies for other in each.jobs]
        return ids

    def place(self) -> float:
        began = time.perf_counter()
        self._client.set_pool_state("default", "active")
        return plain_fleet.await_placements(self._watch, len(self.awaited)) - began

    def place_one(self) -> float:
        time.sleep(REST_SECONDS)
        began = time.perf_counter()
        self.submit([_job()])
        return plain_fleet.await_placements(self._watch, len(self.awaited)) - began


@contextlib.contextmanager
def _scene(folder: Path) -> Iterator[_Scene]:
    with (
        plain_fleet.mesh_of(folder, {"default": SIZE // plain_fleet.JOBS_PER_NODE}) as mesh,
        berth.Client(state_dir=folder) as client,
        PlacementWatch(mesh, STARTED) as watch,
    ):
        yield (scene := _Scene(mesh, client, watch))
    journals = (journal.read_text().split("\n")[:-1] for journal in folder.glob("clusters/*/journal*.jsonl"))
    check([json.loads(line) for lines in journals for line in lines], scene.awaited)
