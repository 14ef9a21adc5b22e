"""100 joined clusters, of which ten are 100 ms away, against the same mesh with no delay"""

import contextlib
import re
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import berth
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.joined.fleet import START_SECONDS, Fleet, fleet
from tests.support.long_link import LongLink
from tests.support.mesh import wait_until
from tests.support.simulated import journal, simulated

RUNS = 1
CLUSTERS, FAR_CLUSTERS, NODES, NODE_CPUS = 100, 10, 20, 16
ROUND_TRIP = 0.1
LONE_JOBS, BURST_JOBS, BURSTS = 40, 2000, 3
REST_SECONDS, IDLE_SECONDS = 0.05, 10
DELAY_TARGET_MS = 25  # A job that waited for one round trip would be 100 ms late.

PLAIN = berth.JobSpec(["sleep", "86400"], requests={"cpu": 1})
OVERSEAS = berth.JobSpec(["sleep", "86400"], requests={"cpu": "10m"}, cluster_selector="site=far")


def run(folder: Path, yardstick: float) -> list[Figure]:
    sites = {f"cluster-{number}": "far" if number < FAR_CLUSTERS else "near" for number in range(CLUSTERS)}
    far = {name for name, site in sites.items() if site == "far"}
    with fleet(folder, {"defaultCluster": False}) as running, LongLink(running.mesh.address, ROUND_TRIP) as link:
        for name, site in sites.items():
            nodes = [(f"{name}-{number}", {"cpu": NODE_CPUS}) for number in range(NODES)]
            running.join(simulated(folder, name, nodes, labels={"site": site}), link.address if name in far else None)
        running.await_ready(CLUSTERS)
        jobs = _Jobs(running)
        jobs.await_verdict(far)
        figures = _idle(running)
        delayed = jobs.latencies()
        if strays := [job.id for job in jobs.client.list() if job.cluster in far and job.requests["cpu"] == 1000]:
            raise WrongResultError(f"job {strays[0]} went to a far cluster, though near ones had room")
        overseas = statistics.median(jobs.place(OVERSEAS) for _ in range(10))
        link.round_trip = 0
        jobs.await_verdict(set())
        level = jobs.latencies()
        link.round_trip = ROUND_TRIP
        back = _restart_submit(running) + jobs.place(PLAIN) + jobs.place(OVERSEAS)
        jobs.check(sites)
    for name, seconds in delayed.items():
        figures += [
            Figure(f"{name}, no delay", 1000 * level[name], "ms"),
            Figure(f"{name}, ten far", 1000 * seconds, "ms"),
        ]
        if name.startswith("lone"):
            figures.append(Figure(f"{name}, added", 1000 * (seconds - level[name]), "ms", under=DELAY_TARGET_MS))
    return [
        *figures,
        Figure("a job that selects a far cluster", 1000 * overseas, "ms"),
        Figure("all are back after Submit is killed", back, "s", decimals=1),
    ]


class _Jobs:
    def __init__(self, running: Fleet) -> None:
        self.client = running.mesh.client()
        self._mesh = running.mesh
        self._ids: list[str] = []

    def place(self, spec: berth.JobSpec, count: int = 1) -> float:
        """Return the seconds from submitting until all are seen to run."""
        began = time.perf_counter()
        ids = self.client.submit_many([spec] * count).ids
        self._ids += ids
        waiting = set(ids)
        for event in self.client.watch(ids=ids):
            if event.state == "running":
                waiting.discard(event.job_id)
                if not waiting:
                    break
        return time.perf_counter() - began

    def await_verdict(self, far: set[str]) -> None:
        """Wait until the Sampler has measured the links. It logs what it makes of them when it places a job."""

        def agrees() -> bool:
            self.place(OVERSEAS)
            verdicts = dict(re.findall(r"cluster (\S+) counts as (far|near)", self._mesh.log("sampler")))
            return {name for name, verdict in verdicts.items() if verdict == "far"} == far

        wait_until(agrees, START_SECONDS, interval=1)

    def latencies(self) -> dict[str, float]:
        found = {"lone job": self._lone()}
        with self._far_traffic():
            found["lone job beside far jobs"] = self._lone()
        found[f"burst of {BURST_JOBS:,}"] = statistics.median(self.place(PLAIN, BURST_JOBS) for _ in range(BURSTS))
        return found

    def _lone(self) -> float:
        return statistics.median(time.sleep(REST_SECONDS) or self.place(PLAIN) for _ in range(LONE_JOBS))

    @contextlib.contextmanager
    def _far_traffic(self) -> Iterator[None]:
        """Submit jobs for the far clusters so often that, with the delay, one is always on its way."""
        done = threading.Event()

        def submit() -> None:
            while not done.wait(2 * ROUND_TRIP):
                self._ids.append(self.client.submit(OVERSEAS))

        thread = threading.Thread(target=submit)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def check(self, sites: dict[str, str]) -> None:
        starts = sum(event == "start" for name in sites for event, _ in journal(self._mesh, name))
        if starts != len(self._ids):
            raise WrongResultError(f"the clusters started {starts:,} runs of {len(self._ids):,} jobs")
        if any(sites[job.cluster] != "far" for job in self.client.list() if job.requests["cpu"] < 1000):
            raise WrongResultError("a job that selects a far cluster ran in a near one")


def _idle(running: Fleet) -> list[Figure]:
    before = running.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    percent = {name: 100 * (used - before[name]) / IDLE_SECONDS for name, used in running.cpu_seconds().items()}
    memory = psutil.Process(running.mesh.pids()["submit"]).memory_info().rss / 2**20
    return [
        *(
            Figure(f"idle CPU, {name}", percent[name], "% of a core", decimals=1)
            for name in ("submit", "sampler", "commit", "agents")
        ),
        Figure("idle memory, submit", memory, "MiB"),
    ]


def _restart_submit(running: Fleet) -> float:
    began = time.perf_counter()
    running.mesh.kill("submit")
    running.await_ready(CLUSTERS)
    return time.perf_counter() - began
