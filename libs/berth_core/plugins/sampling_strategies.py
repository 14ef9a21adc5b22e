"""The two levels of sampling: which clusters are asked, and which of their nodes are returned."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from berth_core.framework.interface import SampleNodes, SamplingStrategy
from berth_core.framework.node_table import Ints, Mask
from berth_core.model import Shape

_CLUSTERS_BY_DEFAULT = 16


def clusters_to_sample(percentage: int | None, clusters: int) -> int:
    if percentage is None:
        return min(clusters, _CLUSTERS_BY_DEFAULT)
    return max(1, -(-percentage * clusters // 100))


def nodes_to_sample(basis_points: int, nodes: int) -> int:
    return max(1, basis_points * nodes // 10_000)


class RemoteNodesSampler(SampleNodes):
    def choose_clusters(
        self, shape: Shape, clusters: Sequence[str], count: int, random: np.random.Generator
    ) -> Sequence[str]:
        if count >= len(clusters):
            return clusters
        return [clusters[index] for index in random.permutation(len(clusters))[:count]]


class RandomNodes(SamplingStrategy):
    def pick(self, eligible: Mask, count: int, random: np.random.Generator) -> Ints:
        indexes = np.flatnonzero(eligible)
        return indexes if count >= len(indexes) else random.choice(indexes, count, replace=False)


class RoundRobinNodes(SamplingStrategy):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._cursor = 0

    def pick(self, eligible: Mask, count: int, random: np.random.Generator) -> Ints:
        indexes = np.flatnonzero(eligible)
        picked = np.roll(indexes, -np.searchsorted(indexes, self._cursor))[:count]
        if len(picked):
            self._cursor = int(picked[-1]) + 1
        return picked
