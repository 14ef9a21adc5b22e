"""Keeps Decision's own choices from breaking rules between pods. The agent has the last word when it reserves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from berth_core.framework.node_table import Floats, Ints
from berth_core.framework.topology_domains import NO_DOMAIN, PREFERENCES, DomainRule, Kind
from berth_core.placement.inter_pod_rules import BatchRule

_NO_NODES = np.zeros(0, dtype=np.int64)


@dataclass(slots=True)
class _Tracked:
    sampled: DomainRule  # Of a preference, the sample's scores hold this part already.
    rule: DomainRule  # The same object, until a job counts towards it.
    start: int  # Where its cluster's nodes begin among all that were sampled.
    weight: float  # The sum of the weights behind its cluster's scores.
    closed: Ints | None = None  # The nodes that it rules out, counted from `start`, if that is known.

    def count(self, code: int, pods: int) -> None:
        rule = self.rule
        if rule is self.sampled:
            rule = self.rule = DomainRule(rule.kind, rule.codes, rule.counts.copy(), rule.amount, rule.lowest_is_zero)
        rule.counts[code] += pods
        if rule.kind is not Kind.APART or pods < 0:
            self.closed = None
        elif self.closed is not None and rule.counts[code] == 1:
            self.closed = np.concatenate((self.closed, (rule.codes == code).nonzero()[0]))

    def ruled_out(self) -> Ints:
        if self.closed is None:
            untouched = self.rule.kind is Kind.APART and not np.count_nonzero(self.rule.counts)
            self.closed = _NO_NODES if untouched else (~self.rule.allowed()).nonzero()[0]
        return self.closed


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
            tracked = _Tracked(rule, rule, start, weight)
            for index in binds:
                self.restricted.setdefault(shapes[index], []).append(tracked)
            for index in counts:
                self.watched.setdefault(shapes[index], []).append(tracked)

    def count(self, shape: int, sampled_node: int, pods: int = 1) -> None:
        for tracked in self.watched.get(shape, ()):
            node = sampled_node - tracked.start
            if 0 <= node < len(tracked.rule.codes) and (code := tracked.rule.codes.item(node)) != NO_DOMAIN:
                tracked.count(code, pods)

    def place(self, shape: int, node: int, pods: int = 1) -> None:
        """With -1, take a job off again."""
        self.count(shape, int(self._order[node]), pods)

    def restrict(self, shape: int, scores: Floats) -> Floats:
        if self._places is None:
            self._places = np.argsort(self._order)
        scores = scores.copy()
        for tracked in self.restricted[shape]:
            rule = tracked.rule
            places = self._places[tracked.start : tracked.start + len(rule.codes)]
            if rule.kind not in PREFERENCES:
                if len(closed := tracked.ruled_out()):
                    scores[places[closed]] = -np.inf
            elif rule is not tracked.sampled:
                scores[places] += (rule.preference() - tracked.sampled.preference()) / tracked.weight
        return scores
