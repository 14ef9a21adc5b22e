"""The filters that judge a node by counts of pods, and so can judge one node without a look at the others."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from berth_core.framework.interface import Filter, Rejection
from berth_core.framework.node_table import Mask, Nodes
from berth_core.framework.topology_domains import DomainRule
from berth_core.model import Rules, Shape


class Condition(NamedTuple):
    """What a node must meet, with the reason and remedy of a Rejection for those that do not."""

    test: DomainRule | Mask
    reason: str
    remedy: str


class CountingFilter(Filter):
    @abstractmethod
    def conditions(self, rules: Rules, nodes: Nodes) -> Iterator[Condition]:
        """Yield them from kept counts and cached masks, since the agent asks for each run that it reserves."""

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        for test, reason, remedy in self.conditions(shape.rules, nodes):
            yield Rejection(~(test if isinstance(test, np.ndarray) else test.allowed()), reason, remedy)

    def passes(self, shape: Shape, nodes: Nodes, row: int) -> bool:
        for test, _, _ in self.conditions(shape.rules, nodes):
            if not (test[row] if isinstance(test, np.ndarray) else test.allows(row)):
                return False
        return True
