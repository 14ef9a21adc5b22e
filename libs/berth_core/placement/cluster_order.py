"""Keeps the jobs of a batch to the clusters' order and stated capacities, as each job changes what is allocatable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from berth_core.framework.node_table import Floats, Ints
from berth_core.model import Shape
from berth_core.placement.cluster_load import Load

_ABOVE_ANY_SCORE = 1e6


class ClusterOrder(NamedTuple):
    loads: Sequence[Load | None]  # For each source, with earlier choices charged. None if nothing depends on it.
    ranked: Sequence[bool]  # For each shape.


class ClusterRanking:
    def __init__(self, order: ClusterOrder, shapes: Sequence[Shape], sources: Ints) -> None:
        """`sources` gives the source of each node in a row of scores."""
        self._loads, self._ranked = order
        self._shapes = shapes
        self._sources = sources
        self._capped = [(source, load) for source, load in enumerate(order.loads) if load and load.capped]

    def restrict(self, shape: int, scores: Floats) -> Floats:
        """Return scores by which any node of a better cluster beats all of a worse, and a full cluster has none."""
        requests = self._shapes[shape].requests
        full = [source for source, load in self._capped if load.lacks(requests)]
        if not full and not self._ranked[shape]:
            return scores
        handicaps = np.zeros(len(self._loads))
        if self._ranked[shape]:
            ranks = sorted((load.rank(requests), source) for source, load in enumerate(self._loads) if load)
            handicaps[[source for _, source in ranks]] = np.arange(len(ranks)) * _ABOVE_ANY_SCORE
        handicaps[full] = np.inf
        restricted: Floats = scores - handicaps[self._sources]
        return restricted

    def take(self, shape: int, scores: Floats) -> tuple[int, float]:
        """Return a job's node with its score, which is -inf if there is none, and charge the job to that cluster."""
        merit = self.restrict(shape, scores)
        node = int(merit.argmax())
        if merit[node] == -np.inf:
            return node, -np.inf
        if load := self._loads[self._sources[node]]:
            load.charge(self._shapes[shape].requests)
        return node, scores.item(node)
