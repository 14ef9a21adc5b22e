"""Vela's testbed with all ten agents joined through tunnels, against the same agents dialled directly"""

import time
from pathlib import Path

from berth.replay.job_list import read_jobs
from berth.replay.playback import Observer, play
from tests.benchmarks.checked_replay import check
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.joined.fleet import fleet
from tests.support import testbed

SHARE_TARGET = 0.7
REST_SECONDS = 2  # Start-up's last work is not timed.


def run(folder: Path, yardstick: float) -> list[Figure]:
    figures = []
    for label, tls in (("no TLS", False), ("TLS", True)):
        direct, direct_cpu = measure(folder / f"direct-{tls}", joined=False, tls=tls)
        joined, joined_cpu = measure(folder / f"joined-{tls}", joined=True, tls=tls)
        figures += [
            Figure(f"{label}: direct", direct, "placements per s"),
            Figure(f"{label}: through tunnels", joined, "placements per s"),
            Figure(f"{label}: share of the direct rate", joined / direct, "", decimals=2, at_least=SHARE_TARGET),
            Figure(f"{label}: CPU of all services, direct", direct_cpu, "s", decimals=2),
            Figure(f"{label}: CPU of all services, tunnels", joined_cpu, "s", decimals=2),
        ]
    return figures


def measure(folder: Path, *, joined: bool, tls: bool) -> tuple[float, float]:
    """Return the placements a second, and the CPU time that they took."""
    folder.mkdir()
    nodes, jobs = testbed.write_nodes(folder / "nodes.csv"), testbed.write_jobs(folder / "jobs.csv")
    workload = read_jobs(jobs.read_bytes(), jobs.name)
    clusters = [
        {"name": name, "connector": "simulated", "nodes": testbed.write_cluster(folder / f"{name}.csv", name)}
        for name in testbed.CLUSTERS
    ]
    with fleet(
        folder, testbed.SETTINGS | ({"defaultCluster": False} if joined else {"clusters": clusters}), tls=tls
    ) as running:
        for cluster in clusters if joined else ():
            running.join(cluster)
        running.await_ready(len(clusters))
        time.sleep(REST_SECONDS)
        before = sum(running.cpu_seconds().values())
        outcome = play(running.calls, workload, Observer())
        cpu = sum(running.cpu_seconds().values()) - before
        if outcome.unplaced:
            raise WrongResultError(f"{outcome.unplaced:,} jobs were not placed, though all fit")
        check(running.calls, outcome, nodes, jobs, folder / "placements.csv")
    return outcome.placements_per_second, cpu
