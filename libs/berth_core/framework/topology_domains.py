"""Rules between pods, reduced to counts of pods in topology domains. Agents filter with them; Decision counts on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.model import PodTerm, Rules
from berth_core.syntax.selectors import matches

NO_DOMAIN = -1


class Kind(IntEnum):
    """Numbered and explained as DomainRuleKind in the protos."""

    APART = 1
    TOGETHER = 2
    SPREAD = 3
    PREFER = 4
    BALANCED = 5
    PREFER_APART = 6
    PREFER_BALANCED = 7


PREFERENCES = frozenset({Kind.PREFER, Kind.PREFER_APART, Kind.PREFER_BALANCED})


@dataclass(slots=True)
class DomainRule:
    kind: Kind
    codes: Ints  # Each node's domain, or NO_DOMAIN.
    counts: Ints  # The pods that count, in each domain.
    # TOGETHER: above 0 if the job may start the group. SPREAD: how far above the lowest count a domain may be.
    # PREFER: what each pod that is added does to the weighted sum of scores.
    # BALANCED: how many domains should be in use. PREFER_APART, PREFER_BALANCED: what the best domain adds to that sum.
    amount: float = 0
    lowest_is_zero: bool = False  # SPREAD: there are fewer domains than the job calls for.

    def per_node(self) -> Ints:
        """Return the count in each node's domain, and 0 for a node in none."""
        return np.append(self.counts, 0)[self.codes]

    def allowed(self) -> Mask:
        here = self.per_node()
        if self.kind is Kind.APART:
            return np.equal(here, 0)
        inside: Mask = self.codes != NO_DOMAIN
        if self.kind is Kind.TOGETHER:
            return inside if self.amount and not self.counts.any() else here > 0
        if self.kind is Kind.BALANCED:
            used = self.counts[self.counts > 0]
            level = not len(used) or (len(used) >= self.amount and used.min() == used.max())
            return inside if level else inside & (here < used.max())
        lowest = 0 if self.lowest_is_zero or not len(self.counts) else int(self.counts.min())
        return inside & (here - lowest <= self.amount)

    def preference(self) -> Floats:
        """Return what one of the PREFERENCES adds to each node's weighted sum of scores."""
        here = self.per_node()
        if self.kind is Kind.PREFER:
            return np.multiply(here, float(self.amount))
        met = here == 0 if self.kind is Kind.PREFER_APART else 1 - here / max(int(self.counts.sum()), 1)
        return np.where(self.codes == NO_DOMAIN, 0.0, self.amount * met)


def count_by_domain(nodes: Nodes, key: str, pods: Ints, among: Mask | None = None) -> tuple[Ints, Ints]:
    """Return the codes and counts of a DomainRule, from the pods on each node. Nodes not `among` are in no domain."""
    column = nodes.label(key)
    inside = column.codes != column.values.index(None) if None in column.values else np.ones(len(nodes), dtype=bool)
    if among is not None:
        inside &= among
    codes = np.full(len(nodes), NO_DOMAIN, dtype=np.int64)
    domains, codes[inside] = np.unique(column.codes[inside], return_inverse=True)
    return codes, np.bincount(codes[inside], pods[inside], len(domains)).astype(np.int64)


def pods_per_node(nodes: Nodes, counted: Callable[[Rules], bool]) -> Ints:
    return add_up(nodes, [on_nodes for rules, on_nodes in nodes.residents.items() if counted(rules)])


def add_up(nodes: Nodes, groups: list[Mapping[int, int]]) -> Ints:
    rows = np.array([row for group in groups for row in group], dtype=np.int64)
    counts = [count for group in groups for count in group.values()]
    return np.bincount(rows, counts, len(nodes)).astype(np.int64)


def namespace_of(rules: Rules) -> str:
    return rules.namespace or "default"


def term_matches(term: PodTerm, owner: Rules, pod: Rules, nodes: Nodes) -> bool:
    """Say whether a term of the pod `owner` selects another pod."""
    if term.selector is None:
        return False
    namespace = namespace_of(pod)
    if term.namespace_selector is None:
        near = namespace in (term.namespaces or (namespace_of(owner),))
    else:
        labels = nodes.namespaces.get(namespace) or {"kubernetes.io/metadata.name": namespace}
        near = namespace in term.namespaces or matches(term.namespace_selector, labels)
    return near and matches(term.selector, dict(pod.labels))
