"""What a timed replay measures, from the runs alone, so that it favours no policy."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from berth.replay.timed.history import LoggedJob
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU, Node

PERIODS = 100
SHORTEST_COUNTED_RUN = 10  # Seconds. Without a bound, the shortest jobs would decide the mean slowdown.
RESOURCE_NAMES = {CPU: "CPU", GPU: "GPU", MEMORY: "Memory"}


class Run(NamedTuple):
    job: LoggedJob
    start: float
    end: float
    places: Sequence[tuple[str, str]]  # Each member's cluster and node.
    requests: Mapping[str, int]  # Of each member.
    devices: Sequence[Sequence[int]] = ()  # With shared GPUs, each member's numbers on its node.

    def amount(self, resource: str) -> float:
        """Return what a member takes. A share counts as its part of a GPU."""
        return self.requests.get(resource, 0) + (self.requests.get(GPU_SHARE, 0) / WHOLE_GPU if resource == GPU else 0)


class Waits(NamedTuple):
    jobs: int
    mean_wait_seconds: float | None = None
    longest_wait_seconds: float | None = None
    mean_bounded_slowdown: float | None = None


class Figures(NamedTuple):
    overall: Waits
    by_size: dict[str, Waits]
    by_user: dict[str, Waits]
    utilisation: dict[str, float]  # From 0 to 1, between the first arrival and the last end.
    edges: list[float]  # Of the periods into which that time is divided.
    utilisation_by_period: dict[str, list[float]]


class Groups:
    """The sizes and users of a log, which are the same for every configuration."""

    def __init__(self, jobs: Sequence[LoggedJob]) -> None:
        self._by_gpus = any(job.needs.gpu_milli for job in jobs)
        self.first_arrival = jobs[0].arrival
        self.sizes = {top: self._label(top) for top in sorted(set(map(self.size_of, jobs)))}
        counts: dict[str, int] = defaultdict(int)
        for job in jobs:
            counts[job.user] += 1
        self.users = sorted(counts, key=lambda user: -counts[user])

    def size_of(self, job: LoggedJob) -> int:
        """Return all the job's GPUs, or CPUs in a log without any, rounded up to a power of two."""
        count = math.ceil(job.members * (job.needs.gpu_milli if self._by_gpus else job.needs.cpu_milli) / 1000)
        return count and 1 << (count - 1).bit_length()

    def _label(self, top: int) -> str:
        span = f"{top // 2 + 1}-{top}" if top > 2 else str(top)
        return f"{span} {'GPU' if self._by_gpus else 'CPU'}{'s' * (top != 1)}"


def measure(runs: Sequence[Run], groups: Groups, nodes: Sequence[Node]) -> Figures:
    by_size: dict[str, list[Run]] = {label: [] for label in groups.sizes.values()}
    by_user: dict[str, list[Run]] = {user: [] for user in groups.users}
    for run in runs:
        by_size[groups.sizes[groups.size_of(run.job)]].append(run)
        by_user[run.job.user].append(run)
    edges = np.linspace(groups.first_arrival, max(run.end for run in runs), PERIODS + 1).tolist() if runs else []
    shares = {}
    for resource in RESOURCE_NAMES:
        if any(run.amount(resource) for run in runs):
            capacity = sum(node.capacity.get(resource, 0) for node in nodes)
            shares[resource] = _utilisation(runs, resource, capacity, edges)
    return Figures(
        _waits(runs),
        {label: _waits(some) for label, some in by_size.items()},
        {user: _waits(some) for user, some in by_user.items()},
        {resource: sum(periods) / PERIODS for resource, periods in shares.items()},
        edges,
        shares,
    )


def _waits(runs: Sequence[Run]) -> Waits:
    if not runs:
        return Waits(0)
    waits = [run.start - run.job.arrival for run in runs]
    slowdowns = [max(1, (run.end - run.job.arrival) / max(SHORTEST_COUNTED_RUN, run.end - run.start)) for run in runs]
    return Waits(len(runs), sum(waits) / len(runs), max(waits), sum(slowdowns) / len(runs))


def _utilisation(runs: Sequence[Run], resource: str, capacity: int, edges: Sequence[float]) -> list[float]:
    starts, ends = np.array([(run.start, run.end) for run in runs]).T
    shares = np.array([run.amount(resource) * len(run.places) / capacity for run in runs])
    used_by = [(shares * (np.clip(edge, starts, ends) - starts)).sum() for edge in edges]
    return [float(share) for share in np.diff(used_by) / np.diff(edges)]
