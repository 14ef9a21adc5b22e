"""64 jobs preempt among 200 running jobs and among 20,000; then 20 users compete for 20,000 CPUs under turnover"""

import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import berth
from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import PrivateMesh, private_mesh
from berth_api.v1.job_pb2 import JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support.mesh import wait_until

RUNS = 1
FEW, MANY = 200, 20_000  # Running jobs of one CPU, which fill the fleet.
NODE_CPUS = 25
PREEMPTING = 64
PREEMPTING_CPUS = (1, 3)  # With 3, the victims must share a node, so they lie far down the list.
REPEATS = 2
TARGET_RATIO = 2
# Jobs are spread, so that those of one node are far apart in their user's order.
SPREAD = {
    "samplingPlugins": {"score": [{"name": "ResourcesFit"}]},
    "pluginsConfig": [{"name": "ResourcesFit", "config": {"scoringMode": "LeastAllocated"}}],
}

USERS, EARLY_USERS = 20, 4
JOB_SECONDS = range(5, 41)
TURNOVER_SECONDS = 40
TARGET_PERCENT = 10


def run(folder: Path, yardstick: float) -> list[Figure]:
    few, many = (_preempting_seconds(folder / f"among-{running}", running) for running in (FEW, MANY))
    figures = []
    for cpus in PREEMPTING_CPUS:
        name = f"{PREEMPTING} {cpus}-CPU jobs"
        figures += [
            Figure(f"{name} among {FEW:,}", few[cpus], "s", decimals=2),
            Figure(f"{name} among {MANY:,}", many[cpus], "s", decimals=2),
            Figure(f"  ratio for {cpus}-CPU jobs", many[cpus] / few[cpus], "times", decimals=2, at_most=TARGET_RATIO),
        ]
    return [*figures, *_turnover(folder / "turnover")]


def _preempting_seconds(folder: Path, running: int) -> dict[int, float]:
    """Time from the submission to the last start. Rounds follow each other at once, so no wait is part of it."""
    seconds: dict[int, list[float]] = {cpus: [] for cpus in PREEMPTING_CPUS}
    with _fleet(folder, running, interval_seconds=0.01) as (mesh, client), PlacementWatch(mesh) as watch:
        client.set_limit("share", "hog", amounts={"cpu": running // 100})
        client.set_limit("share", "newcomer", amounts={"cpu": running})
        hogs = set(plain_fleet.submit(mesh, _requests([_job(1)] * running), "hog"))
        plain_fleet.await_placements(watch, running)
        evicted = 0
        for cpus in PREEMPTING_CPUS * REPEATS:
            _await_running(client, "hog", running)
            placed, began = len(watch.placed), time.perf_counter()
            urgent = plain_fleet.submit(mesh, _requests([_job(cpus)] * PREEMPTING), "newcomer")
            seconds[cpus].append(plain_fleet.await_placements(watch, placed + PREEMPTING) - began)
            _await_running(client, "newcomer", PREEMPTING)
            evicted += PREEMPTING * cpus
            if (stopped := len([job for job in _stopped_jobs(folder) if job in hogs])) != evicted:
                raise WrongResultError(f"{stopped:,} runs have been evicted, where {evicted:,} were needed")
            client.cancel(urgent)
            client.wait_many(urgent, timeout=60)
    return {cpus: statistics.median(times) for cpus, times in seconds.items()}


def _turnover(folder: Path) -> list[Figure]:
    """A few users fill the fleet, and then the others come. Everyone has jobs waiting to the end."""
    dice, weights = random.Random(0), [1 + number % 4 for number in range(USERS)]
    shares = {f"user-{number}": MANY * weight // sum(weights) for number, weight in enumerate(weights)}
    early = list(shares)[:EARLY_USERS]
    kinds = [_job(1, seconds) for seconds in JOB_SECONDS]
    requests = {
        user: _requests(dice.choices(kinds, k=share * (4 + (user in early) * USERS // EARLY_USERS)))
        for user, share in shares.items()
    }
    with _fleet(folder, MANY, interval_seconds=1) as (mesh, client):
        for user, share in shares.items():
            client.set_limit("share", user, amounts={"cpu": share})
        client.set_pool_state("default", "paused")
        for user in early:
            plain_fleet.submit(mesh, requests.pop(user), user)
        with PlacementWatch(mesh) as watch:
            client.set_pool_state("default", "active")
            plain_fleet.await_placements(watch, MANY)
        began = time.perf_counter()
        for user, theirs in requests.items():
            plain_fleet.submit(mesh, theirs, user)
        time.sleep(max(began + TURNOVER_SECONDS - time.perf_counter(), 0))
        usage = {report.user: report for report in client.usage_by_user()}
    if idle := [user for user in shares if not usage[user].queued]:
        raise WrongResultError(f"{idle[0]} ran out of jobs, so the split says nothing")
    furthest = max(abs(usage[user].running / share - 1) for user, share in shares.items())
    name = f"{USERS} users after {TURNOVER_SECONDS} s: furthest from their share"
    return [
        Figure(name, 100 * furthest, "%", decimals=1, at_most=TARGET_PERCENT),
        Figure("  running", sum(usage[user].running for user in shares), f"of {MANY:,}"),
        Figure("  evictions", len(_stopped_jobs(folder)), ""),
    ]


@contextmanager
def _fleet(folder: Path, cpus: int, interval_seconds: float) -> Iterator[tuple[PrivateMesh, berth.Client]]:
    folder.mkdir(mode=0o700)
    capacity, clusters = {"cpu": NODE_CPUS, "memory": "512Gi"}, []
    for number in range(plain_fleet.CLUSTERS):
        indexes = range(number, cpus // NODE_CPUS, plain_fleet.CLUSTERS)
        file = folder / f"nodes-{number}.json"
        file.write_text(json.dumps([{"name": f"node-{index}", "capacity": capacity} for index in indexes]))
        clusters.append({"name": f"sim-{number}", "connector": "simulated", "nodes": file})
    pool = {"name": "default", "preemption": {"intervalSeconds": interval_seconds}}
    with (
        private_mesh({"clusters": clusters, "pools": [pool], **SPREAD}, folder) as mesh,
        berth.Client(state_dir=folder) as client,
    ):
        yield mesh, client


def _job(cpus: int, seconds: int = 86_400) -> JobSpec:
    script = {"simulated.berth/duration": str(seconds)}
    return JobSpec(template=JobTemplate(command=["work"], requests={"cpu": str(cpus)}, annotations=script))


def _requests(jobs: list[JobSpec]) -> list[SubmitJobsRequest]:
    return [SubmitJobsRequest(jobs=jobs[first : first + 5000]) for first in range(0, len(jobs), 5000)]


def _await_running(client: berth.Client, user: str, count: int) -> None:
    try:
        wait_until(lambda: (usage := client.usage(user)).running == count and not usage.queued, interval=0.2)
        wait_until(lambda: not next(client.list(states=["committing", "placed"]), None), interval=0.2)
    except AssertionError:
        raise WrongResultError(f"{user} did not come to have {count:,} jobs running and none queued") from None


def _stopped_jobs(folder: Path) -> list[str]:
    """Check every start in the journals, with no code of Berth's. Return the job of each run that was stopped."""
    journals = sorted(folder.glob("clusters/*/journal*.jsonl"))
    lines = (line for journal in journals for line in journal.read_text().split("\n")[:-1])
    entries = [entry for entry in map(json.loads, lines) if entry["event"] in ("start", "end")]
    starts, stopped, used, completed = {}, {}, Counter[str](), set()
    for entry in entries:
        if entry["event"] == "start":
            used[entry["node"]] += entry["requests"]["cpu"]
            if starts.setdefault(entry["uid"], entry) is not entry:
                raise WrongResultError(f"a run of job {entry['job']} started twice")
            if used[entry["node"]] > NODE_CPUS * 1000:
                raise WrongResultError(f"job {entry['job']} overbooked {entry['node']}")
        elif start := starts.get(entry["uid"]):
            used[entry["node"]] -= start["requests"]["cpu"]
            start["end"] = entry["time"]
            if entry["reason"] != "completed":
                stopped[entry["uid"]] = str(start["job"])
    busy_until: dict[int, float] = {}
    for start in sorted(starts.values(), key=lambda each: each["time"]):
        if start["job"] in completed or start["time"] < busy_until.get(start["job"], 0):
            raise WrongResultError(f"job {start['job']} started again, though its last run had not been stopped")
        busy_until[start["job"]] = start.get("end", float("inf"))
        if start["uid"] not in stopped:
            completed.add(start["job"])
    return list(stopped.values())
