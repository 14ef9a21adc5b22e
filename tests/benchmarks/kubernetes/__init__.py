"""The trace's 1,523 nodes and first 6,000 jobs on a real API server: kube-scheduler, Berth and the ceiling"""

from pathlib import Path

from tests.benchmarks.figures import Figure, UnavailableError
from tests.benchmarks.kubernetes.comparison import compare
from tests.support import traces
from tests.support.kubernetes.programs import CannotRunError
from tests.support.placement_checker import read_jobs, read_nodes

RUNS = 1
JOBS = 6000


def run(folder: Path, yardstick: float) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    # No job of this list names a GPU model, so amounts are all that matters.
    jobs = list(read_jobs(traces.job_list("default")).items())[:JOBS]
    nodes = read_nodes(traces.NODES).items()
    try:
        return compare(folder, {name: node.capacity for name, node in nodes}, {name: job.needs for name, job in jobs})
    except CannotRunError as reason:
        raise UnavailableError(str(reason)) from None
