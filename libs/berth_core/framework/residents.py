"""The pods that hold room, with the indexes and counts that spare a rule a pass over them all."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from berth_core.framework.node_table import Ints, Mask, Nodes
from berth_core.framework.pod_queries import (
    ByLabels,
    Clue,
    FeatureIndex,
    Namespaces,
    PodQuery,
    features_of,
    is_exclusive,
)
from berth_core.model import Rules
from berth_core.syntax.selected_labels import SelectorCounts

NO_DOMAIN = -1
_MOST_QUERIES = 4096
_MOST_QUERIES_PER_CLUE = 64  # A new kind of pod is tested against all that are filed under its features.
_MOST_TOPOLOGIES = 8
_SPARSE = 16  # With so many domains for each node in use, counting anew is quick and an array is a waste of memory.

Groups = Mapping[Rules, Mapping[int, int]]  # For the rules of some pods, how many such pods each node has.


@dataclass(frozen=True, slots=True, eq=False)
class Domains:
    """The nodes of one catalog, divided by a topology key."""

    codes: Ints  # Each node's domain, or NO_DOMAIN.
    size: int  # Above every code.
    inside: Mask

    @classmethod
    def of(cls, codes: Ints, size: int) -> "Domains":
        return cls(codes, size, codes != NO_DOMAIN)

    def zeros(self) -> Ints:
        return np.zeros(self.size, dtype=np.int64)


class ResidentTerm(NamedTuple):
    """A term that residents have about newcomers."""

    query: ByLabels
    topology_key: str
    weight: int | None  # None for required anti-affinity. Required affinity counts as a preference of 1.


@dataclass(slots=True, eq=False)
class Tally:
    """How many of some pods each node has, and each domain."""

    clue: Clue  # Where it is filed.
    by_node: dict[int, int] = field(default_factory=dict)
    _by_domain: dict[Domains, Ints] = field(default_factory=dict)

    def add(self, row: int, pods: int) -> None:
        _add(self.by_node, row, pods)
        for domains, counts in self._by_domain.items():
            if (code := domains.codes.item(row)) != NO_DOMAIN:
                counts[code] += pods

    def counts(self, domains: Domains) -> Ints:
        """Return the pods in each domain. The array may follow later changes; do not write to it."""
        counts = self._by_domain.get(domains)
        if counts is None:
            counts = domains.zeros()
            for row, pods in self.by_node.items():
                if (code := domains.codes.item(row)) != NO_DOMAIN:
                    counts[code] += pods
            if len(self.by_node) * _SPARSE >= domains.size:
                if len(self._by_domain) >= _MOST_TOPOLOGIES:
                    self._by_domain.clear()
                self._by_domain[domains] = counts
        return counts


class Residents(Mapping[Rules, Mapping[int, int]]):
    """Nothing is indexed until a rule asks. From then on, the counts that were lately asked for are kept up to date."""

    def __init__(self, groups: Groups | None = None) -> None:
        self._groups: dict[Rules, dict[int, int]] = {}
        self.choosy: dict[Rules, dict[int, int]] = {}
        self._terms: dict[ResidentTerm, Tally] = {}  # With the residents that have them.
        self.selectors = SelectorCounts()  # Of those terms.
        self._term_index = FeatureIndex[ResidentTerm]()
        self._pod_index: FeatureIndex[Rules] | None = None
        self._tallies: dict[PodQuery, Tally] = {}
        self._query_index = FeatureIndex[PodQuery]()
        self._namespaces: Namespaces = {}  # As they were when the tallies were made.
        for rules, on_nodes in (groups or {}).items():
            self.add(rules, on_nodes)

    def __getitem__(self, rules: Rules) -> Mapping[int, int]:
        return self._groups[rules]

    def __iter__(self) -> Iterator[Rules]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def add(self, rules: Rules, on_nodes: Mapping[int, int]) -> None:
        """Count more such pods on some nodes, or with negative numbers fewer."""
        group = self._groups.get(rules)
        if group is None:
            group = self._groups[rules] = {}
            if bears_on_newcomers(rules):
                self.choosy[rules] = group
            if self._pod_index is not None:
                self._pod_index.add(rules, features_of(rules))
        for row, pods in on_nodes.items():
            _add(group, row, pods)
        if self._tallies:
            for query in self._query_index.under(features_of(rules)):
                if query.selects(rules, self._namespaces):
                    for row, pods in on_nodes.items():
                        self._tallies[query].add(row, pods)
        if rules in self.choosy:
            self._add_terms(rules, on_nodes)
        if not group:
            del self._groups[rules]
            self.choosy.pop(rules, None)
            if self._pod_index is not None:
                self._pod_index.remove(rules, features_of(rules))

    def counts(self, query: PodQuery, domains: Domains, namespaces: Namespaces) -> Ints:
        """Return how many pods a query selects in each domain. Copy the array to keep it or to write to it."""
        return self._tally(query, namespaces).counts(domains)

    def may_have(self, query: PodQuery, namespaces: Namespaces) -> bool:
        """Return False only if the query selects no resident."""
        return bool(self._tally(query, namespaces).by_node)

    def terms_selecting(self, pod: Rules, namespaces: Namespaces) -> list[tuple[ResidentTerm, Tally]]:
        """Return the residents' terms about a newcomer. If one comes twice, its tallies must be added up."""
        candidates = self._term_index.under(features_of(pod)) if self._terms else ()
        return [(term, self._terms[term]) for term in candidates if term.query.selects(pod, namespaces)]

    def changed(self, changes: Groups) -> "Residents":
        """Return a view with so many more or fewer pods, which is good until this one changes."""
        return _Changed(self, Residents(changes))

    def _add_terms(self, rules: Rules, on_nodes: Mapping[int, int]) -> None:
        for term in _terms_of(rules):
            tally = self._terms.get(term)
            if tally is None:
                tally = self._terms[term] = Tally(self._term_index.rarest_clue(term.query))
                self._term_index.add(term, tally.clue)
                self.selectors.add([term.query.selector or ()], 1)
            for row, pods in on_nodes.items():
                tally.add(row, pods)
            if not tally.by_node:
                self._term_index.remove(term, self._terms.pop(term).clue)
                self.selectors.add([term.query.selector or ()], -1)

    def _tally(self, query: PodQuery, namespaces: Namespaces) -> Tally:
        if namespaces is not self._namespaces:
            self._namespaces, self._tallies, self._query_index = namespaces, {}, FeatureIndex()
        if (tally := self._tallies.get(query)) is not None:
            return tally
        if self._pod_index is None:
            self._pod_index = FeatureIndex()
            for rules in self._groups:
                self._pod_index.add(rules, features_of(rules))
        tally = Tally(self._query_index.rarest_clue(query))
        for rules in self._pod_index.candidates(query):
            if query.selects(rules, namespaces):
                for row, pods in self._groups[rules].items():
                    _add(tally.by_node, row, pods)
        for rivals, most in (
            (self._query_index.under(tally.clue), _MOST_QUERIES_PER_CLUE),
            (self._tallies, _MOST_QUERIES),
        ):
            if len(rivals) >= most:
                oldest = next(iter(rivals))
                self._query_index.remove(oldest, self._tallies.pop(oldest).clue)
        self._tallies[query] = tally
        self._query_index.add(query, tally.clue)
        return tally


class _Changed(Residents):
    """Answers with the sum of two layers, so that the indexes of the lower one serve every view of it."""

    def __init__(self, base: Residents, changes: Residents) -> None:
        self._base, self._changes = base, changes
        self.choosy = _merged(base.choosy, changes.choosy)

    @functools.cached_property
    def _groups(self) -> dict[Rules, dict[int, int]]:  # type: ignore[override]
        return _merged(self._base._groups, self._changes._groups)

    def counts(self, query: PodQuery, domains: Domains, namespaces: Namespaces) -> Ints:
        return self._base.counts(query, domains, namespaces) + self._changes.counts(query, domains, namespaces)

    def may_have(self, query: PodQuery, namespaces: Namespaces) -> bool:
        return self._base.may_have(query, namespaces) or self._changes.may_have(query, namespaces)

    def terms_selecting(self, pod: Rules, namespaces: Namespaces) -> list[tuple[ResidentTerm, Tally]]:
        return self._base.terms_selecting(pod, namespaces) + self._changes.terms_selecting(pod, namespaces)

    def changed(self, changes: Groups) -> Residents:
        return _Changed(self._base, Residents(_merged(self._changes._groups, changes)))


def residents_of(nodes: Nodes) -> Residents:
    """A view that was given a plain mapping is indexed anew each time, since its owner may change that mapping."""
    return nodes.residents if isinstance(nodes.residents, Residents) else Residents(nodes.residents)


def bears_on_newcomers(rules: Rules) -> bool:
    """Say whether a resident belongs in `Nodes.choosy`."""
    between_pods = rules.pod_affinity or rules.pod_anti_affinity or rules.preferred_pods
    return bool(between_pods or (rules.host_constraints and is_exclusive(rules.host_constraints)))


def _terms_of(rules: Rules) -> Iterator[ResidentTerm]:
    for term in rules.pod_anti_affinity:
        yield ResidentTerm(ByLabels.of(term, rules), term.topology_key, None)
    for term in (*rules.preferred_pods, *rules.pod_affinity):
        yield ResidentTerm(ByLabels.of(term, rules), term.topology_key, term.weight or 1)


def _add(by_node: dict[int, int], row: int, pods: int) -> None:
    if total := by_node.get(row, 0) + pods:
        by_node[row] = total
    else:
        by_node.pop(row, None)


def _merged(groups: dict[Rules, dict[int, int]], changes: Groups) -> dict[Rules, dict[int, int]]:
    merged = groups.copy()
    for rules, on_nodes in changes.items():
        group = merged[rules] = dict(groups.get(rules, {}))
        for row, pods in on_nodes.items():
            _add(group, row, pods)
        if not group:
            del merged[rules]
    return merged
