"""Prefers the node where a job leaves the fewest devices, such as GPUs, unusable for the kinds of job seen so far.

A node's free devices are stranded in two ways. Some lack the CPU or memory that jobs have brought along for each
device, on average. And jobs that take several at once cannot use what is left over from a multiple of their size.
A job also pays for taking room that is kept for jobs that few nodes can hold. Where jobs share GPUs,
`gpu_fragments` measures those instead.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from berth_core.framework.gpu_shares import share_rows
from berth_core.framework.interface import RoomScore
from berth_core.framework.node_table import Floats, Ints
from berth_core.model import CPU, GPU, MEMORY, Shape
from berth_core.plugins.gpu_fragments import FragmentGauge, GpuJobs
from berth_core.plugins.rare_nodes import NO_KINDS, KeptRoom, Size, node_kinds, rooms_to_keep
from berth_core.plugins.scarcity import DecayingCounter, SeesBatch, SeesSlots, is_scarce

_COMPANIONS = (CPU, MEMORY)
# Many jobs bring less than the mean, so a node's last CPUs are worth more than its first. A device is therefore half
# stranded if it lacks the mean, and wholly if it lacks half of that.
_LEVELS = (1.0, 0.5)
_NEUTRAL = 50.0
_POINTS_PER_DEVICE = 10.0
# Of nodes that strand alike, the one with the fewest devices free wins, and then the one with the least CPU free.
_POINTS_PER_FREE_DEVICE, _POINTS_FOR_FREE_CPU, _USUAL_FREE_CPU = 0.1, 0.05, 32_000
_USUAL_DEVICES = 8  # A resource of which nodes have more, such as bandwidth, is counted in larger units.
_PRIOR_DEVICES = 16  # Until jobs have asked for about so many, the nodes' own proportions stand in for theirs.
_PRIOR_FADED = 100 * _PRIOR_DEVICES
_SIZES_KEPT = 4
_CELLS_AT_ONCE = 2**17  # So many stay in the processor's cache.


class _History:
    """What is known of one scarce resource."""

    def __init__(self) -> None:
        self.by_size: DecayingCounter[int] = DecayingCounter()  # Devices asked for, by how many a job takes.
        self.companions: DecayingCounter[str] = DecayingCounter()
        self.by_request: DecayingCounter[Size] = DecayingCounter()  # Devices asked for, by all that a job takes.
        self.own_kinds = NO_KINDS  # Of the nodes that were last scored.
        self.clusters_kinds: dict[str, Ints] = {}  # Only Decision, whose samples are not the fleet, has these.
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

    def kinds(self) -> Ints:
        return np.hstack(list(self.clusters_kinds.values())) if self.clusters_kinds else self.own_kinds

    def kept_rooms(self, requests: Ints, all_asked: float) -> list[KeptRoom]:
        """The batch in hand counts as one job of each size, since it may have the first that needs a rare node."""
        in_hand = requests[:, requests[0] > 0]
        sizes, asked = (
            [*self.by_request.sums, *in_hand.T.tolist()],
            [*self.by_request.sums.values(), *in_hand[0].tolist()],
        )
        return rooms_to_keep(self.kinds(), sizes, asked, all_asked + float(in_hand[0].sum(dtype=float)))


class _Line(NamedTuple):
    for_device: float  # Points for each that is free.
    companion: int  # Its row.
    for_companion: float  # Points off for each unit that is free.


class _Gauge:
    """Measures stranding in one scarce resource, for some requests."""

    def __init__(self, history: _History, rows: list[int], requests: Ints) -> None:
        """`rows` are those of the devices and of their companions."""
        asked = sum(history.by_size.sums.values())
        prior = _PRIOR_DEVICES * history.unit
        brought = np.array([history.companions.sums.get(name, 0.0) for name in _COMPANIONS])
        usual = np.where(np.isfinite(history.proportions), history.proportions, 0.0)
        per_device = (brought + prior * usual) / (asked + prior)
        self._points = _POINTS_PER_DEVICE / history.unit
        # The points for a node's devices that lack a companion are the highest of these lines. The first is for a node
        # that lacks nothing, and each other for a shortage of one companion, down to one level.
        self._lines = [_Line(0.0, rows[0], 0.0)]
        for companion, amount in zip(rows[1:], per_device.tolist(), strict=True):
            for_device, for_companion = 0.0, 0.0
            for level in _LEVELS if amount > 0 else ():
                for_device += self._points / len(_LEVELS)
                for_companion += self._points / len(_LEVELS) / (level * amount)
                self._lines.append(_Line(for_device, companion, for_companion))
        self._lack = np.zeros((len(self._lines), len(requests)))
        for lack, line in zip(self._lack, self._lines, strict=True):
            lack[rows[0]], lack[line.companion] = line.for_device, -line.for_companion
        self._taken = (self._lack @ requests)[:, :, None]
        self._rows, self._requests = rows, requests[rows]
        self._sizes = [(size, amount / asked) for size, amount in history.by_size.largest(_SIZES_KEPT) if size > 1]
        self._kept = history.kept_rooms(self._requests, asked + prior)
        self._fewest_kept = min((kept.size[0] for kept in self._kept), default=math.inf)
        self._by_free: dict[int, Floats] = {}

    def gains_on_one(self, free: Ints, base: Floats | float) -> Floats:
        """Like `gains`, for one node. Decision asks this after every job, so each call into NumPy counts."""
        room = free.ravel().tolist()
        devices = room[self._rows[0]]
        lack = [for_device * devices - for_companion * room[row] for for_device, row, for_companion in self._lines]
        before = base + max(lack)
        scores: Floats = np.minimum.reduce(self._taken + np.array([before - each for each in lack])[:, None, None])
        scores += self._for_free(devices)
        if devices >= self._fewest_kept:
            self._charge_for_kept(free, room, scores)
        return scores

    def gains(self, free: Ints, base: Floats | float) -> Floats:
        """Add to `base` the points by which each job lessens each node's stranding, which are mostly 0 or below."""
        lack, devices = self._lack @ free, free[self._rows[0]]
        counts = sorted(set(devices.tolist()))  # Faster than np.unique, for the usual few nodes.
        by_count = np.concatenate([self._for_free(count) for count in counts], axis=1)
        scores: Floats = by_count.take(np.array(counts).searchsorted(devices), axis=1)
        scores += base + np.maximum.reduce(lack)
        step = max(_CELLS_AT_ONCE // (self._taken.size or 1), 1)
        for start in range(0, len(devices), step):
            part = slice(start, start + step)
            scores[:, part] -= np.maximum.reduce(lack[:, None, part] - self._taken)
        if counts[-1] >= self._fewest_kept:
            self._charge_for_kept(free, free.max(axis=1).tolist(), scores)
        return scores

    def _charge_for_kept(self, free: Ints, most_free: list[int], scores: Floats) -> None:
        """Take the price of some kept room off the scores of the jobs that would leave a node without it."""
        devices, cpu, memory = (most_free[row] for row in self._rows)
        for size, price in self._kept:
            if devices >= size[0] and cpu >= size[1] and memory >= size[2]:
                beyond = free[self._rows] - np.array(size)[:, None]
                nodes = np.flatnonzero((beyond >= 0).all(axis=0))
                taking = (self._requests[:, :, None] > beyond[:, None, nodes]).any(axis=0)
                scores[:, nodes] -= self._points * price * taking

    def _for_free(self, free: int) -> Floats:
        """Return the part that depends only on how many devices are free, as a column."""
        if (column := self._by_free.get(free)) is None:
            gains = np.full(self._requests.shape[1], -free * _POINTS_PER_FREE_DEVICE / _POINTS_PER_DEVICE)
            for size, share in self._sizes:
                gains += share * (free % size - (free - self._requests[0]) % size)
            column = self._by_free[free] = self._points * gains[:, None]
        return column


class _SharedGauge:
    """Takes the place of a _Gauge for GPUs that are shared."""

    def __init__(self, fragments: FragmentGauge, row: int, unit: float) -> None:
        self._fragments, self._row, self._unit = fragments, row, unit

    def gains(self, free: Ints, base: Floats | float) -> Floats:
        scores = self._fragments.savings(free)
        scores *= _POINTS_PER_DEVICE / self._unit
        scores += base - _POINTS_PER_FREE_DEVICE / self._unit * free[self._row]
        return scores

    gains_on_one = gains


class LeastStranded(RoomScore, SeesBatch, SeesSlots):
    replaced_by_fitness = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._histories: dict[str, _History] = {}
        self._requests: Ints | None = None
        self._capacity: Ints | None = None
        self._gauges: list[_Gauge | _SharedGauge] = []
        self._gpu_jobs: GpuJobs | None = None  # Only once a cluster has met a share.
        self._in_hand: tuple[Sequence[Shape], Sequence[int]] = (), ()

    def see_batch(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        self._in_hand = shapes, counts

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        self._in_hand = (), ()
        if not self._histories:
            return
        if self._gpu_jobs:
            self._gpu_jobs.learn(shapes, counts)
        for shape, count in zip(shapes, counts, strict=True):
            for resource, devices in shape.requests:
                if count and (history := self._histories.get(resource)):
                    history.by_size.add(devices, devices * count)
                    amounts = dict(shape.requests)
                    cpu, memory = amounts.get(CPU, 0), amounts.get(MEMORY, 0)
                    history.companions.add(CPU, cpu * count)
                    history.companions.add(MEMORY, memory * count)
                    history.by_request.add((devices, cpu, memory), devices * count)
        for history in self._histories.values():
            history.by_size.age(sum(counts))
            history.companions.age(sum(counts))
            history.by_request.age(sum(counts))

    def usual_nodes(self) -> dict[str, list[float]]:
        """Tell Decision, which sees only samples, what an agent has seen of its whole cluster."""
        return {name: [*each.proportions.tolist(), each.unit] for name, each in self._histories.items()}

    def see_usual_node(self, resource: str, figures: Sequence[float]) -> None:
        self._histories.setdefault(resource, _History()).see_usual_node(figures[:-1], figures[-1])

    def own_kinds(self, resource: str) -> Ints:
        return self._histories[resource].own_kinds

    def see_sample(self, cluster: str, resources: Sequence[str], capacity: Ints, told: Mapping[str, Ints]) -> None:
        """Note a cluster's kinds of node. An agent that tells of none has ranked none, so its sample is fair."""
        for resource in filter(is_scarce, resources):
            kinds = told.get(resource)
            if kinds is None:
                kinds = node_kinds(capacity[_rows(resources, resource)])
            if kinds.size:
                self._histories.setdefault(resource, _History()).clusters_kinds[cluster] = kinds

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
        first = self._gauges[0]
        scores = first.gains_on_one(free, base) if free.shape[1] == 1 else first.gains(free, base)
        for gauge in self._gauges[1:]:
            scores += gauge.gains_on_one(free, 0.0) if free.shape[1] == 1 else gauge.gains(free, 0.0)
        np.maximum(scores, 0.0, out=scores)
        return np.minimum(scores, 100.0, out=scores)

    def _prepare(self, resources: tuple[str, ...], requests: Ints, capacity: Ints) -> None:
        self._requests, self._gauges = requests, []
        for resource in filter(is_scarce, resources):
            history, rows = self._histories.setdefault(resource, _History()), _rows(resources, resource)
            if capacity is not self._capacity:
                if not history.clusters_kinds:
                    history.own_kinds = node_kinds(capacity[rows])
                if sum(history.by_size.sums.values()) < _PRIOR_FADED * history.unit:
                    history.see_nodes(capacity[rows[0]], capacity[rows[1:]])
            shared = self._shared_gauge(resources, rows, requests) if resource == GPU else None
            self._gauges.append(shared or _Gauge(history, rows, requests))
        self._capacity = capacity

    def _shared_gauge(self, resources: tuple[str, ...], rows: list[int], requests: Ints) -> _SharedGauge | None:
        if not (shares := share_rows(resources)):
            return None
        history = self._histories[GPU]
        self._gpu_jobs = self._gpu_jobs or GpuJobs(history.by_request.sums)
        if not (workload := self._gpu_jobs.workload(*self._in_hand)):
            return None
        asked = workload.asked + _PRIOR_DEVICES * history.unit
        kept = rooms_to_keep(history.kinds(), list(workload.whole), list(workload.whole.values()), asked)
        return _SharedGauge(FragmentGauge(workload, kept, rows, shares, requests), shares.gpu, history.unit)


def _rows(resources: Sequence[str], scarce: str) -> list[int]:
    return [resources.index(name) for name in (scarce, *_COMPANIONS)]
