"""Alibaba's GPU trace: 8,152 jobs on 1,523 nodes in 4 clusters, with default settings"""

from pathlib import Path

from tests.benchmarks.checked_replay import checked_replay
from tests.benchmarks.figures import Figure, UnavailableError
from tests.support import traces


def run(folder: Path, yardstick: float) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    return checked_replay(folder, yardstick, traces.NODES, traces.job_list("default"), clusters=4)
