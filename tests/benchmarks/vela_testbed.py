"""Vela's testbed: 11,200 jobs on 20,000 nodes in 10 clusters, with Cp 50 and 400 bp"""

from pathlib import Path

from tests.benchmarks.checked_replay import checked_replay
from tests.benchmarks.figures import Figure
from tests.support import testbed


def run(folder: Path, yardstick: float) -> list[Figure]:
    nodes, jobs = testbed.write_nodes(folder / "nodes.csv"), testbed.write_jobs(folder / "jobs.csv")
    config = testbed.write_settings(folder / "settings.json")
    return checked_replay(folder, yardstick, nodes, jobs, len(testbed.CLUSTERS), config)
