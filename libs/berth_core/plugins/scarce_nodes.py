"""Keeps nodes with devices, such as one model of GPU, for the jobs that select them.

The nodes of a selection are given up in a fixed order, each at a higher price than the one before. So other jobs
draw on all selections in step, and none runs out long before the rest, however stale a batch's view of free room is.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from berth_core.framework.interface import Score
from berth_core.framework.node_table import Catalog, Floats, Nodes
from berth_core.model import GPU, GPU_SHARE, WHOLE_GPU, Rules, Shape
from berth_core.plugins.node_affinity import node_affinity_mask
from berth_core.plugins.scarcity import DecayingCounter, SeesBatch, is_scarce

_ANY_NODE = Rules()
_SELECTIONS_KEPT = 32
_POINTS = 20.0


class ScarceNodes(Score, SeesBatch):
    ignores_amounts = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._demand: dict[str, DecayingCounter[Rules]] = {}  # By resource, and by the rules that select nodes.
        self._in_hand: tuple[Sequence[Shape], Sequence[int]] = (), ()
        self._catalog: Catalog | None = None
        self._scores: dict[str, Floats | float] = {}

    def see_batch(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        self._in_hand = shapes, counts
        self._scores.clear()

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        for resource, counter in self._demand.items():
            _count(counter, resource, shapes, counts)
            counter.age(sum(counts))
        self._in_hand = (), ()
        self._scores.clear()

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        if nodes.catalog is not self._catalog:
            self._catalog, self._scores = nodes.catalog, {}
        for name, _ in shape.requests:
            resource = GPU if name == GPU_SHARE else name
            if resource in self._scores:
                return self._scores[resource]
            if is_scarce(resource) and resource in nodes.resources:
                self._scores[resource] = self._work_out(resource, nodes)
                return self._scores[resource]
        return 100.0

    def _work_out(self, resource: str, nodes: Nodes) -> Floats | float:
        demand: DecayingCounter[Rules] = DecayingCounter()
        demand.sums.update(self._demand.setdefault(resource, DecayingCounter()).sums)
        _count(demand, resource, *self._in_hand)
        devices = nodes.capacity[nodes.resources.index(resource)].astype(float)
        total = devices.sum()
        scale = total / (sum(demand.sums.values()) or 1)
        pressure: Floats | None = None
        for selection, asked in demand.largest(_SELECTIONS_KEPT):
            if selection != _ANY_NODE:
                mask = node_affinity_mask(selection, nodes)
                left = np.cumsum(devices * mask)  # What the selection still has when each node's turn comes.
                # If it has every device here, an order would keep nothing for it and only disturb the packing.
                supply = total if total in left[-1:] else left
                part = mask * (asked * scale / np.maximum(supply, 1))
                pressure = part if pressure is None else pressure + part
        return 100.0 if pressure is None else np.maximum(100 - _POINTS * np.log1p(pressure), 0)


def _count(demand: DecayingCounter[Rules], resource: str, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
    anywhere = 0.0
    for shape, count in zip(shapes, counts, strict=True):
        for name, amount in shape.requests:
            if count and (name == resource or (name == GPU_SHARE and resource == GPU)):
                rules, devices = shape.rules, amount if name == resource else amount / WHOLE_GPU
                if rules.node_selector or rules.required_nodes is not None:
                    selection = Rules(node_selector=rules.node_selector, required_nodes=rules.required_nodes)
                    demand.add(selection, devices * count)
                else:
                    anywhere += devices * count
    demand.add(_ANY_NODE, anywhere)
