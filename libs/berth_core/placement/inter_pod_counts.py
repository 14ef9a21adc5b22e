"""Keeps Decision's own choices from breaking rules between pods. The agent has the last word when it reserves."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from berth_core.framework.node_table import Floats, Ints
from berth_core.framework.topology_domains import NO_DOMAIN, PREFERENCES, DomainRule
from berth_core.placement.inter_pod_rules import BatchRule


@dataclass(slots=True)
class _Tracked:
    rule: DomainRule
    start: int  # Where its cluster's nodes begin among all that were sampled.
    weight: float  # The sum of the weights behind its cluster's scores.
    scored: Floats | None  # Of a preference, the part that the sample's scores hold already.


class InterPodCounts:
    """Nodes are numbered as they were sampled, except in `restrict` and `place`, which take the matrix's order."""

    def __init__(self, order: Ints) -> None:
        self._order = order
        self._places: Ints | None = None
        self.restricted: dict[int, list[_Tracked]] = {}  # Shapes whose scores need `restrict`.
        self.watched: dict[int, list[_Tracked]] = {}  # Shapes whose choices need `place`.

    def track(self, rules: Sequence[BatchRule], shapes: Sequence[int], start: int, weight: float) -> None:
        """Take in one sample's rules. `shapes` are the batch's indexes of the sample's shapes."""
        for rule, binds, counts in rules:
            scored = rule.preference() if rule.kind in PREFERENCES else None
            tracked = _Tracked(replace(rule, counts=rule.counts.copy()), start, weight, scored)
            for index in binds:
                self.restricted.setdefault(shapes[index], []).append(tracked)
            for index in counts:
                self.watched.setdefault(shapes[index], []).append(tracked)

    def count(self, shape: int, sampled_node: int) -> None:
        for tracked in self.watched.get(shape, ()):
            node = sampled_node - tracked.start
            if 0 <= node < len(tracked.rule.codes) and (code := tracked.rule.codes[node]) != NO_DOMAIN:
                tracked.rule.counts[code] += 1

    def place(self, shape: int, node: int) -> None:
        self.count(shape, int(self._order[node]))

    def restrict(self, shape: int, scores: Floats) -> Floats:
        if self._places is None:
            self._places = np.argsort(self._order)
        scores = scores.copy()
        for tracked in self.restricted[shape]:
            rule = tracked.rule
            places = self._places[tracked.start : tracked.start + len(rule.codes)]
            if tracked.scored is not None:
                scores[places] += (rule.preference() - tracked.scored) / tracked.weight
            else:
                scores[places[~rule.allowed()]] = -np.inf
        return scores
