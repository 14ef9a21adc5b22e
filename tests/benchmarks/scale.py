"""Vela's testbed, and then ten times its size: 112,000 jobs on 200,000 nodes"""

from pathlib import Path

from berth.replay.inputs import read_inputs
from tests.benchmarks.checked_replay import replay
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support import testbed

TIMES = 10
RATIO_TARGET = 0.7
KIB_PER_NODE_TARGET = 2.0


def run(folder: Path, yardstick: float) -> list[Figure]:
    small_rate, small_nodes, small_usage = _measure(folder / "testbed", 1)
    rate, nodes, usage = _measure(folder / "large", TIMES)
    before, after = _agent_peaks(small_usage), _agent_peaks(usage)
    more_nodes = (nodes - small_nodes) / len(after)
    growth = max(after[agent] - before[agent] for agent in after) * 1024 / more_nodes
    return [
        Figure("durable placements, testbed", small_rate, "per s"),
        Figure("durable placements, ten times the size", rate, "per s"),
        Figure("against the testbed", rate / small_rate, "times", decimals=2, at_least=RATIO_TARGET),
        Figure("most growth of an agent's memory", growth, "KiB a node", decimals=2, under=KIB_PER_NODE_TARGET),
        *(figure for figure in usage if figure.name.startswith("CPU")),
    ]


def _measure(folder: Path, times: int) -> tuple[float, int, list[Figure]]:
    """Return the rate, the number of nodes and what the processes used."""
    folder.mkdir()
    nodes = testbed.write_nodes(folder / "nodes.csv", times)
    jobs = testbed.write_jobs(folder / "jobs.csv", times * testbed.JOBS_THAT_FIT)
    plan = read_inputs(nodes, jobs, len(testbed.CLUSTERS), testbed.write_settings(folder / "settings.json"))
    outcome, usage = replay(folder, plan, nodes, jobs)
    if outcome.unplaced:
        raise WrongResultError(f"{outcome.unplaced:,} jobs were not placed, though all fit")
    return outcome.placements_per_second, len(plan.nodes), usage


def _agent_peaks(usage: list[Figure]) -> dict[str, float]:
    return {figure.name: figure.value for figure in usage if figure.name.startswith("peak memory, agent")}
