"""Prefers the node where a job leaves the fewest devices, such as GPUs, unusable for the kinds of job seen so far.

A node's free devices are stranded in two ways. Some lack the CPU or memory that jobs have brought along for each
device, on average. And jobs that take several at once cannot use what is left over from a multiple of their size.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from berth_core.framework.interface import RoomScore
from berth_core.framework.node_table import Floats, Ints
from berth_core.model import CPU, MEMORY, Shape
from berth_core.plugins.scarcity import DecayingCounter, is_scarce

_COMPANIONS = (CPU, MEMORY)
_NEUTRAL = 50.0
_POINTS_PER_DEVICE = 10.0
# Of nodes that strand alike, the one with the fewest devices free wins, and then the one with the least CPU free.
_POINTS_PER_FREE_DEVICE, _POINTS_FOR_FREE_CPU, _USUAL_FREE_CPU = 0.1, 0.05, 32_000
_USUAL_DEVICES = 8  # A resource of which nodes have more, such as bandwidth, is counted in larger units.
_PRIOR_DEVICES = 16  # Until jobs have asked for about so many, the nodes' own proportions stand in for theirs.
_PRIOR_FADED = 100 * _PRIOR_DEVICES
_SIZES_KEPT = 4


class _History:
    """What is known of one scarce resource."""

    def __init__(self) -> None:
        self.by_size: DecayingCounter[int] = DecayingCounter()  # Devices asked for, by how many a job takes.
        self.companions: DecayingCounter[str] = DecayingCounter()
        self.proportions = np.full(len(_COMPANIONS), np.inf)  # Of a usual node, for each device.
        self.unit = 1.0

    def see_nodes(self, devices: Ints, companions: Ints) -> None:
        if (having := devices > 0).any():
            figures = np.vstack([companions[:, having] / devices[having], devices[having] / _USUAL_DEVICES])
            *proportions, unit = np.sort(figures)[:, figures.shape[1] // 2].tolist()  # np.median is slow to load.
            self.see_usual_node(proportions, unit)

    def see_usual_node(self, proportions: Sequence[float], unit: float) -> None:
        # A sample leans towards the nodes with most to spare, so the lowest figure is the nearest to the fleet's.
        self.proportions = np.minimum(self.proportions, proportions)
        self.unit = max(self.unit, unit)


class _Gauge:
    """Measures stranding in one scarce resource, for some requests."""

    def __init__(self, history: _History, row: int, companion_rows: list[int], requests: Ints) -> None:
        asked = sum(history.by_size.sums.values())
        prior = _PRIOR_DEVICES * history.unit
        brought = np.array([history.companions.sums.get(name, 0.0) for name in _COMPANIONS])
        usual = np.where(np.isfinite(history.proportions), history.proportions, 0.0)
        per_device = (brought + prior * usual) / (asked + prior)
        self._points = _POINTS_PER_DEVICE / history.unit
        # Times a node's room, each row gives the points for devices that lack one companion. The last row is for none.
        self._lack = np.zeros((len(_COMPANIONS) + 1, len(requests)))
        for lack, companion, amount in zip(self._lack, companion_rows, per_device.tolist(), strict=False):
            if amount > 0:
                lack[row], lack[companion] = self._points, -self._points / amount
        self._row = row
        self._taken = (self._lack @ requests)[:, :, None]
        self._devices = requests[row]
        self._sizes = [(size, amount / asked) for size, amount in history.by_size.largest(_SIZES_KEPT) if size > 1]
        self._by_free: dict[int, Floats] = {}

    def gains(self, free: Ints) -> Floats:
        """Return the points by which each job lessens each node's stranding, which are mostly 0 or below."""
        lack = self._lack @ free
        if free.shape[1] == 1:  # Decision asks this after every job, so each call into NumPy counts.
            after = np.maximum.reduce(lack[:, None] - self._taken)
            gains: Floats = self._for_free(free.item(self._row)) - after
            gains += max(lack.ravel().tolist())
            return gains
        counts, kinds = np.unique(free[self._row], return_inverse=True)
        gains = np.hstack([self._for_free(count) for count in counts.tolist()]).take(kinds, axis=1)
        gains += lack.max(axis=0)
        gains -= np.maximum(np.maximum(lack[0] - self._taken[0], lack[1] - self._taken[1]), 0)
        return gains

    def _for_free(self, free: int) -> Floats:
        """Return the part that depends only on how many devices are free, as a column."""
        if (column := self._by_free.get(free)) is None:
            gains = np.full(len(self._devices), -free * _POINTS_PER_FREE_DEVICE / _POINTS_PER_DEVICE)
            for size, share in self._sizes:
                gains += share * (free % size - (free - self._devices) % size)
            column = self._by_free[free] = self._points * gains[:, None]
        return column


class LeastStranded(RoomScore):
    replaced_by_fitness = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._histories: dict[str, _History] = {}
        self._requests: Ints | None = None
        self._capacity: Ints | None = None
        self._gauges: list[_Gauge] = []

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        if not self._histories:
            return
        for shape, count in zip(shapes, counts, strict=True):
            for resource, devices in shape.requests:
                if count and (history := self._histories.get(resource)):
                    history.by_size.add(devices, devices * count)
                    for name, amount in shape.requests:
                        if name in _COMPANIONS:
                            history.companions.add(name, amount * count)
        for history in self._histories.values():
            history.by_size.age(sum(counts))
            history.companions.age(sum(counts))

    def usual_nodes(self) -> dict[str, list[float]]:
        """Tell Decision, which sees only samples, what an agent has seen of its whole cluster."""
        return {name: [*each.proportions.tolist(), each.unit] for name, each in self._histories.items()}

    def see_usual_node(self, resource: str, figures: Sequence[float]) -> None:
        self._histories.setdefault(resource, _History()).see_usual_node(figures[:-1], figures[-1])

    def score_room(self, resources: tuple[str, ...], requests: Ints, capacity: Ints, free: Ints) -> Floats:
        if requests is not self._requests:
            self._prepare(resources, requests, capacity)
        if not free.shape[1]:
            return np.zeros((requests.shape[1], 0))
        cpu = resources.index(CPU)
        spare = max(free.item(cpu), 0) if free.shape[1] == 1 else np.maximum(free[cpu], 0)
        base = _NEUTRAL - _POINTS_FOR_FREE_CPU * spare / (spare + _USUAL_FREE_CPU)
        if not self._gauges:
            return np.full((requests.shape[1], free.shape[1]), base)
        scores = self._gauges[0].gains(free)
        for gauge in self._gauges[1:]:
            scores += gauge.gains(free)
        scores += base
        np.maximum(scores, 0.0, out=scores)
        return np.minimum(scores, 100.0, out=scores)

    def _prepare(self, resources: tuple[str, ...], requests: Ints, capacity: Ints) -> None:
        self._requests, self._gauges = requests, []
        companions = [resources.index(name) for name in _COMPANIONS]
        for row, resource in enumerate(resources):
            if is_scarce(resource):
                history = self._histories.setdefault(resource, _History())
                if capacity is not self._capacity and sum(history.by_size.sums.values()) < _PRIOR_FADED * history.unit:
                    history.see_nodes(capacity[row], capacity[companions])
                self._gauges.append(_Gauge(history, row, companions, requests))
        self._capacity = capacity
