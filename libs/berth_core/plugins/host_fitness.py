"""Bin-packing and spreading, by how full a host would be with the job on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from berth_core.errors import InputError
from berth_core.framework.interface import RoomScore
from berth_core.framework.node_table import Floats, Ints
from berth_core.model import Fitness
from berth_core.syntax.host_rules import parse_fitness


class HostFitness(RoomScore):
    replaced_by_fitness = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        if unknown := config.keys() - {"fitness"}:
            raise InputError(f'it has no setting "{min(unknown)}"; its one setting is fitness')
        self._fitness = parse_fitness(str(config.get("fitness", "bin-pack")))

    def score_room(self, resources: tuple[str, ...], requests: Ints, capacity: Ints, free: Ints) -> Floats:
        return 100 * fitness_of(self._fitness, resources, requests, capacity, free)


def fitness_of(fitness: Fitness, resources: tuple[str, ...], requests: Ints, capacity: Ints, free: Ints) -> Floats:
    """Return shape (jobs, nodes), from 0 to 1 for pairs that fit. A resource that a node lacks counts as unused."""
    full = np.zeros((requests.shape[1], free.shape[1]))
    for resource in fitness.resources:
        if resource in resources:
            row = resources.index(resource)
            whole = capacity[row]
            full += np.minimum(whole - free[row] + requests[row, :, None], whole) / np.maximum(whole, 1)
    full /= len(fitness.resources)
    return 1 - full if fitness.spread else full
