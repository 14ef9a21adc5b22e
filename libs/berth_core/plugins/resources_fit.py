from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from berth_core.errors import InputError
from berth_core.framework.fit import fits
from berth_core.framework.gpu_shares import fractional_requests, fractional_room, remainders
from berth_core.framework.interface import Filter, Rejection, RoomScore
from berth_core.framework.node_table import Floats, Ints, Nodes
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, PODS, Shape
from berth_core.plugins.scarcity import SeesSlots

_COMMON = (CPU, MEMORY, PODS)
# What a resource is called, and whether it is counted or measured.
_WORDS = {CPU: ("CPU", "little"), MEMORY: ("memory", "little"), PODS: ("pod slots", "few"), GPU: ("GPUs", "few")}
_WORDS[GPU_SHARE] = ("GPU", "little of any one")
IN_PARTS = "have too few whole GPUs free, and only parts of shared ones"
# Floats can make an exact 29% into 28.999999999999996, which must not round down.
_ROUNDING_SLACK = 1e-12


def resource_noun(resource: str) -> str:
    return _WORDS[resource][0] if resource in _WORDS else resource


class ResourcesFit(Filter, RoomScore, SeesSlots):
    replaced_by_fitness = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        if unknown := config.keys() - {"scoringMode"}:
            raise InputError(f'it has no setting "{min(unknown)}"; its one setting is scoringMode')
        mode = config.get("scoringMode", "LeastAllocated")
        if mode not in ("LeastAllocated", "MostAllocated"):
            raise InputError(f'scoringMode is "{mode}"; use LeastAllocated or MostAllocated')
        self._packs = mode == "MostAllocated"
        self._last_weights: tuple[Ints, Floats] | None = None

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        # Scarce resources come first: a node with no GPU is not worth freeing CPU on.
        for resource, amount in sorted(shape.requests, key=lambda request: request[0] in _COMMON):
            noun, too = _WORDS.get(resource, (resource, "little"))
            if resource not in nodes.resources:
                yield Rejection(np.ones(len(nodes), dtype=bool), f"have no {noun}", resource=resource)
                continue
            row = nodes.resources.index(resource)
            short = ~fits(np.array([[amount]]), nodes.free[row : row + 1])
            lacking = nodes.capacity[row] == 0
            yield Rejection(short & lacking, f"have no {noun}", resource=resource)
            if resource == GPU and GPU_SHARE in nodes.resources:
                in_parts = remainders(nodes.resources, nodes.free).any(axis=0)
                yield Rejection(short & in_parts, IN_PARTS, resource=resource)
                short &= ~in_parts
            yield Rejection(short & ~lacking, f"have too {too} {noun} free", resource=resource)

    def score_room(self, resources: tuple[str, ...], requests: Ints, capacity: Ints, free: Ints) -> Floats:
        room = fractional_room(resources, free) if GPU_SHARE in resources else free
        capacity = capacity[: len(room)]
        used = np.minimum((capacity - room) / np.maximum(capacity, 1), 1.0)
        percent: Floats = np.floor(self._weights(resources, requests) @ used + _ROUNDING_SLACK)
        return percent if self._packs else 100 - percent

    def _weights(self, resources: tuple[str, ...], requests: Ints) -> Floats:
        """Return each resource's part in a job's mean. Decision asks with the same requests after every job."""
        if self._last_weights is None or self._last_weights[0] is not requests:
            counted = fractional_requests(resources, requests) > 0
            for row, resource in enumerate(resources):
                if resource in _COMMON:
                    counted[row] = resource != PODS
            self._last_weights = requests, (100 * counted / np.maximum(counted.sum(axis=0), 1)).T.copy()
        return self._last_weights[1]
