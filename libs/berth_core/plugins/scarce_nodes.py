"""Keeps nodes with devices, such as one model of GPU, for the jobs that select them."""

from collections.abc import Mapping, Sequence
from typing import Any

from berth_core.model import Rules, Shape
from berth_core.nodes import Catalog, Floats, Nodes
from berth_core.plugin_api import Score
from berth_core.plugins.node_affinity import node_affinity_mask
from berth_core.plugins.scarcity import Tally, is_scarce

_ANY_NODE = Rules()
_SELECTIONS_KEPT = 32
_POINTS = 20.0  # For nodes whose share of the devices equals the share of the demand that selects them.


class ScarceNodes(Score):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._demand: dict[str, Tally[Rules]] = {}  # By resource, and by the rules that select nodes.
        self._catalog: Catalog | None = None
        self._scores: dict[str, Floats | float] = {}

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        for shape, count in zip(shapes, counts, strict=True):
            for resource, devices in shape.requests:
                if count and resource in self._demand:
                    rules, selection = shape.rules, _ANY_NODE
                    if rules.node_selector or rules.required_nodes is not None:
                        selection = Rules(node_selector=rules.node_selector, required_nodes=rules.required_nodes)
                    self._demand[resource].add(selection, devices * count)
        for tally in self._demand.values():
            tally.age(sum(counts))
        self._scores.clear()

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        if nodes.catalog is not self._catalog:
            self._catalog, self._scores = nodes.catalog, {}
        for resource, _ in shape.requests:
            if resource in self._scores:
                return self._scores[resource]
            if is_scarce(resource) and resource in nodes.resources:
                self._scores[resource] = self._work_out(resource, nodes)
                return self._scores[resource]
        return 100.0

    def _work_out(self, resource: str, nodes: Nodes) -> Floats | float:
        demand = self._demand.setdefault(resource, Tally())
        devices = nodes.capacity[nodes.resources.index(resource)].astype(float)
        scale = devices.sum() / (sum(demand.sums.values()) or 1)
        pressure: Floats | float = 0.0
        for selection, asked in demand.largest(_SELECTIONS_KEPT):
            if selection != _ANY_NODE and (supply := devices @ (mask := node_affinity_mask(selection, nodes))):
                pressure = pressure + mask * (asked * scale / supply)
        return 100 - _POINTS * pressure
