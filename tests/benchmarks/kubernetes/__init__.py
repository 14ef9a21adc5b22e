"""The trace's 1,523 nodes and three lists of its jobs on a real API server: Berth against the ceiling"""

from dataclasses import replace
from pathlib import Path

from tests.benchmarks.figures import Figure, UnavailableError
from tests.benchmarks.kubernetes.comparison import compare
from tests.support import traces
from tests.support.kubernetes.programs import CannotRunError
from tests.support.placement_checker import read_jobs, read_nodes

RUNS = 1
# kube-scheduler slows down as the fleet fills, so one list would mislead. No job of these names a GPU model.
JOB_LISTS = (("default", 6000), ("default", 4000), ("cpu200", 4000))


def run(folder: Path, yardstick: float, peers: bool = False) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    nodes = {name: node.capacity for name, node in read_nodes(traces.NODES).items()}
    figures = []
    for name, count in JOB_LISTS:
        jobs = {job_name: job.needs for job_name, job in list(read_jobs(traces.job_list(name)).items())[:count]}
        try:
            found = compare(folder / f"{name}-{count}", nodes, jobs, peers)
        except CannotRunError as reason:
            raise UnavailableError(str(reason)) from None
        figures += [replace(figure, name=f"{name} {count:,}: {figure.name}") for figure in found]
    return figures
