"""Packs waiting jobs onto new hosts of a group's machine type, to learn how many they need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from berth_core.autoscaling.rules import JobKey, ScaleRule
from berth_core.cache.node_cache import NodeCache
from berth_core.framework.fit import MAX_COLUMN_AMOUNT, count_slots, request_matrix
from berth_core.framework.gpu_shares import MOST_SLOTS, has_share, take_each, widened, with_slots
from berth_core.framework.node_table import Ints, Nodes
from berth_core.model import GPU, GPU_SHARE, PODS, Node, Shape
from berth_core.placement.pipeline import Pipeline
from berth_core.syntax.node_files import HOSTNAME_LABEL
from berth_core.syntax.selectors import matches

_MOST_SLOTS = 2**31  # On one host, so that a sum over hosts cannot overflow.


class Waiting(NamedTuple):
    """A job that found no room, and that no cap or quota holds back."""

    id: JobKey
    shapes: tuple[Shape, ...]  # One, or one for each member of a gang.
    topology_key: str = ""


class Machines:
    """The hosts that a group could add."""

    def __init__(self, rule: ScaleRule, filters: Pipeline, default_pool: str = "") -> None:
        self._rule = rule
        self._filters = filters
        self._default_pool = default_pool
        self._sized = bool(rule.machine.capacity)
        self._one_host = self._with_one_host()
        self._empty = self._one_host.actual(0)
        self._verdicts: dict[Shape, bool] = {}

    def could_run(self, job: Waiting) -> bool:
        if job.topology_key and job.topology_key not in self._empty.catalog.nodes[0].labels:
            return False
        return all(map(self._holds, job.shapes)) and all(map(self._holds, self._pieces(job)))

    def pack(self, jobs: Sequence[Waiting]) -> dict[JobKey, int]:
        """Return for each job how many hosts it takes to reach it. A job that the others shut out is left out."""
        owners: dict[Shape, list[JobKey]] = {}
        if not self._sized:
            return {key: count for count, key in enumerate((job.id for job in jobs for _ in self._pieces(job)), 1)}
        for job in jobs:
            for shape in self._pieces(job):
                owners.setdefault(shape, []).append(job.id)
        cache, reach, shut_out = self._with_one_host(), dict[JobKey, int](), set[JobKey]()
        for shape in sorted(owners, key=self._slots_when_empty):  # First fit, the largest first.
            rows = self._place(cache, shape, len(owners[shape]))
            shut_out.update(owners[shape][len(rows) :])
            for key, row in zip(owners[shape], rows, strict=False):
                reach[key] = max(reach.get(key, 0), row + 1)
        return {key: count for key, count in reach.items() if key not in shut_out}

    def _place(self, cache: NodeCache, shape: Shape, count: int) -> list[int]:
        rows: list[int] = []
        grown = False
        cache.expect([shape])
        while left := count - len(rows):
            nodes = cache.actual(0)
            one_by_one = self._filters.looks_at_load(shape, nodes)
            chosen = np.searchsorted(
                np.cumsum(self._slots(shape, nodes)), np.arange(1 if one_by_one else left), "right"
            )
            if found := chosen[chosen < len(nodes)].tolist():
                names = [nodes.catalog.nodes[row].name for row in found]
                cache.add([f"{cache.counter}/{index}" for index in range(len(found))], names, [shape] * len(found))
                rows += found
            elif grown:  # A rule between jobs, such as one for each zone, that no further host would satisfy.
                break
            else:
                # Each growth lays the cache out anew. Spare hosts stay empty, unless a job spreads over all there are.
                more = max(len(nodes) // 16, 1 if one_by_one else -(-left // self._slots_when_empty(shape)))
                cache.set_nodes([self._host(index) for index in range(len(nodes), len(nodes) + more)])
            grown = not found
        return rows

    def _slots(self, shape: Shape, nodes: Nodes) -> Ints:
        """Return how many jobs of this shape each node has room for."""
        requests, unlisted = request_matrix([shape], nodes.resources)
        slots: Ints = count_slots(requests, nodes.free, 0 if unlisted else _MOST_SLOTS, nodes.resources)[0]
        if (allowed := self._filters.allowed(shape, nodes)) is not None:
            slots *= allowed
        return slots

    def _slots_when_empty(self, shape: Shape) -> int:
        if self._one_host.expect([shape]):
            self._empty = self._one_host.actual(0)
        return int(self._slots(shape, self._empty)[0])

    def _holds(self, shape: Shape) -> bool:
        if (verdict := self._verdicts.get(shape)) is None:
            in_cluster = matches(shape.rules.cluster_selector, self._rule.cluster_labels)
            asked = shape if self._sized else replace(shape, requests=())
            verdict = self._verdicts[shape] = in_cluster and self._slots_when_empty(asked) > 0
        return verdict

    def _pieces(self, job: Waiting) -> tuple[Shape, ...]:
        """A gang that must share a host is packed as one piece, which has its shares' GPUs to itself."""
        if job.topology_key != HOSTNAME_LABEL:
            return job.shapes
        total: dict[str, int] = {}
        for resource, amount in (request for shape in job.shapes for request in shape.requests):
            total[resource] = min(total.get(resource, 0) + amount, MAX_COLUMN_AMOUNT)
        if total.pop(GPU_SHARE, 0):
            total[GPU] = total.get(GPU, 0) + _gpus_for(list(filter(has_share, job.shapes)))
        return (replace(job.shapes[0], requests=tuple(sorted(total.items()))),)

    def _with_one_host(self) -> NodeCache:
        cache = NodeCache("", self._default_pool)
        cache.set_nodes([self._host(0)])
        return cache

    def _host(self, index: int) -> Node:
        rule, name = self._rule, f"(new host {index})"
        labels = {**rule.machine.labels, rule.attribute: rule.name, HOSTNAME_LABEL: name}
        return replace(
            rule.machine, name=name, labels=labels, capacity={PODS: MAX_COLUMN_AMOUNT, **rule.machine.capacity}
        )


def _gpus_for(shares: Sequence[Shape]) -> int:
    """Return how many untouched GPUs the agent would take for these, in this order."""
    resources = with_slots([GPU], min(len(shares), MOST_SLOTS))
    room = widened([GPU], np.array([[len(shares)]]), resources)
    take_each(resources, room, np.zeros(len(shares), dtype=np.int64), request_matrix(shares, resources)[0])
    return len(shares) - int(room[0, 0])
