"""Which clusters have room for a job, and which of them comes first."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from berth_core.model import GPU, GPU_SHARE, PODS, WHOLE_GPU, Amounts

_DEALS_PER_CLUSTER = 4

Rank = tuple[list[float], int, str]  # The lowest goes first.


@dataclass(slots=True)
class Load:
    """A cluster as a whole. Slots for pods are a matter for its nodes, and play no part here.

    A share counts as its part of a GPU. What is allocatable beyond whole GPUs is under GPU_SHARE.
    """

    name: str
    allocatable: dict[str, int]
    instances: int
    capped: bool = False  # It states less capacity than its nodes have, so a free node does not prove room.

    def lacks(self, requests: Amounts) -> str:
        """Return a resource of which too little is allocatable, or nothing. An exact fit is a fit."""
        for resource, amount in requests:
            if resource == GPU_SHARE:  # A gang may ask for whole ones too.
                if amount + WHOLE_GPU * dict(requests).get(GPU, 0) > self._thousandths():
                    return GPU
            elif amount > self.allocatable.get(resource, 0) and resource != PODS:
                return resource
        return ""

    def rank(self, requests: Amounts) -> Rank:
        ratios = sorted(
            (self._thousandths() if name == GPU_SHARE else self.allocatable.get(name, 0)) / amount
            for name, amount in requests
            if name != PODS
        )
        return [-ratio for ratio in ratios], self.instances, self.name

    def charge(self, requests: Amounts, jobs: int = 1) -> None:
        self.instances += jobs
        for resource, amount in requests:
            if resource == GPU_SHARE:
                left = self._thousandths() - amount * jobs
                self.allocatable[GPU], self.allocatable[GPU_SHARE] = divmod(left, WHOLE_GPU)
            else:
                self.allocatable[resource] = self.allocatable.get(resource, 0) - amount * jobs

    def _thousandths(self) -> int:
        return WHOLE_GPU * self.allocatable.get(GPU, 0) + self.allocatable.get(GPU_SHARE, 0)


class Outline(NamedTuple):
    """What a summary says of a cluster's room. It is blind to pools and rules, so it may promise too much."""

    load: Load
    # The most of each resource that is free on one node, and then each type of node that it can still add.
    rooms: Sequence[Mapping[str, int]]

    def has_room(self, requests: Amounts) -> bool:
        for room in self.rooms:
            for resource, amount in requests:
                if amount > room.get(resource, 0) and not (resource == GPU_SHARE and room.get(GPU, 0) > 0):
                    break
            else:
                return not self.load.lacks(requests)
        return False


def total_requests(demands: Iterable[tuple[Amounts, int]]) -> Amounts:
    """Add up requests, each with its number of jobs."""
    total: dict[str, int] = {}
    for requests, jobs in demands:
        for resource, amount in requests:
            total[resource] = total.get(resource, 0) + amount * jobs
    return tuple(sorted(total.items()))


def leading_clusters(loads: Sequence[Load], requests: Amounts, count: int, jobs: int) -> list[str]:
    """Return the best `count` clusters, and those that become the best while so many such jobs are placed."""
    copies = {load.name: Load(load.name, dict(load.allocatable), load.instances) for load in loads}
    ranks = sorted(load.rank(requests) for load in loads)
    chosen = dict.fromkeys(name for _, _, name in ranks[:count])
    step = -(-jobs // (_DEALS_PER_CLUSTER * len(loads) or 1))
    while jobs > 0 and len(chosen) < len(loads):
        best = copies[ranks[0][2]]
        chosen[best.name] = None
        best.charge(requests, step)
        heapq.heapreplace(ranks, best.rank(requests))
        jobs -= step
    if jobs < 0 and ranks:  # The last jobs were dealt in a heap, and some might have gone to the next in line.
        chosen[ranks[0][2]] = None
    return list(chosen)
