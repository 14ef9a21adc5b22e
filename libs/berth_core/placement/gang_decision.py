"""Decision for jobs that need all their nodes at once: a gang, or a holder, which is treated as a gang of one."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from berth_core.framework.fit import request_matrix
from berth_core.framework.lending import start_times
from berth_core.framework.node_table import Floats, Ints
from berth_core.placement.cluster_load import total_requests
from berth_core.placement.cluster_order import ClusterOrder
from berth_core.placement.decision import NONE, Choices, Source, apply_plugins, charge_assumed, common_resources
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.gang_packing import Space, assignments, domains_of, is_valid_assignment
from berth_core.placement.pipeline import Pipeline, own_fitness, room_scores
from berth_core.placement.sampling import TIE_BREAK


class _Option(NamedTuple):
    has_hold: bool
    scores: Floats
    source: int
    rows: Ints


def decide_together(
    pipeline: Pipeline,
    gang: PendingJobs,
    sources: Sequence[Source],
    width: int,
    random: np.random.Generator,
    slow: Set[str] = frozenset(),
    order: ClusterOrder | None = None,
) -> Choices:
    """Make each column of candidates one whole assignment in one cluster. Held nodes come first, slow clusters last.

    `passed` says whether the samples hold the gang, at least if Decision's earlier choices come to nothing.
    """
    clusters = {
        index: _Cluster(pipeline, gang, source, random)
        for index, source in enumerate(sources)
        if list(source.shape_indexes) == list(range(len(gang.shapes))) and source.sample.names
    }
    options = [option for index, cluster in clusters.items() for option in islice(cluster.options(index), width)]
    options.sort(key=lambda each: -each.scores.mean())
    if order:
        options = _in_cluster_order(options, gang, order)
    options.sort(key=lambda each: (not each.has_hold, sources[each.source].sample.cluster in slow))

    candidates = np.full((len(gang.members), width), NONE, dtype=np.int64)
    scores = np.zeros(candidates.shape)
    places: dict[tuple[int, int], int] = {}
    for column, option in enumerate(options[:width]):
        candidates[:, column] = [places.setdefault((option.source, row), len(places)) for row in option.rows.tolist()]
        scores[:, column] = option.scores
    names = [sources[source].sample.names[row] for source, row in places]
    origins = np.array([source for source, _ in places], dtype=np.int64)
    fits = np.full(len(gang.shapes), bool(options) or any(each.fits_unassuming() for each in clusters.values()))
    return Choices(candidates, scores, names, origins, fits, fits)


def _in_cluster_order(options: list[_Option], gang: PendingJobs, order: ClusterOrder) -> list[_Option]:
    requests = total_requests((gang.shapes[member].requests, 1) for member in gang.members)
    loads = {source: load for source, load in enumerate(order.loads) if load}
    full = {source for source, load in loads.items() if load.capped and load.lacks(requests)}
    options = [each for each in options if each.source not in full]
    if any(order.ranked) and len(loads) == len(order.loads):
        options.sort(key=lambda each: loads[each.source].rank(requests))
    return options


class _Cluster:
    def __init__(self, pipeline: Pipeline, gang: PendingJobs, source: Source, random: np.random.Generator) -> None:
        self._sample = sample = source.sample.widened(common_resources(gang.shapes, [source], len(gang.members)))
        self._scorers = [*sample.room_scorers, *pipeline.room_scorers]
        self._weight = sample.fixed_weight + pipeline.fixed_weight + sum(each.weight for each in self._scorers) or 1.0
        self._fitness = own_fitness(gang.shapes)
        eligible, fixed = apply_plugins(pipeline, gang.shapes, source)
        self._fixed = fixed + random.random(len(sample.names)) * TIE_BREAK
        domains = np.zeros(len(sample.names), dtype=np.int64)
        if gang.topology_key:
            domains = domains_of(sample.nodes(), gang.topology_key)
        members, times = np.array(gang.members, dtype=np.int64), start_times(sample.lending)
        requests, free = request_matrix(gang.shapes, sample.resources, times)[0], sample.room(times)
        self._scored_requests = requests[: len(sample.resources)]
        self._sampled = Space(members, requests, eligible, free, sample.rules, domains, sample.resources)
        self._space = replace(self._sampled, free=free.copy())
        charge_assumed(self._space.free, sample.resources, source, times)

    def options(self, source: int) -> Iterator[_Option]:
        held_rows = None
        if self._sample.held_nodes:
            places = {name: row for row, name in enumerate(self._sample.names)}
            rows = np.array([places[name] for name in self._sample.held_nodes], dtype=np.int64)
            if is_valid_assignment(self._sampled, rows):  # No earlier choice can take held room.
                held_rows = rows
                yield self._option(True, source, rows)
        for rows in assignments(self._space, self._score):
            if held_rows is None or not np.array_equal(rows, held_rows):
                yield self._option(False, source, rows)

    def fits_unassuming(self) -> bool:
        if np.array_equal(self._space.free, self._sampled.free):
            return False
        return next(assignments(self._sampled, self._score), None) is not None

    def _option(self, has_hold: bool, source: int, rows: Ints) -> _Option:
        scores = self._score(rows, self._space.free[:, rows])[self._space.members, np.arange(len(rows))]
        return _Option(has_hold, scores / self._weight, source, rows)

    def _score(self, columns: Ints, free: Ints) -> Floats:
        resources, capacity = self._sample.resources, self._sample.capacity[:, columns]
        room = room_scores(
            self._scorers, resources, self._scored_requests, capacity, free[: len(resources)], self._fitness
        )
        return self._fixed[:, columns] + room
