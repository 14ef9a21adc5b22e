"""Rules between pods, reduced to counts of pods in topology domains. Agents filter with them; Decision counts on."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.framework.pod_queries import ByLabels, PodQuery
from berth_core.framework.residents import NO_DOMAIN as NO_DOMAIN
from berth_core.framework.residents import Domains, residents_of
from berth_core.model import PodTerm, Rules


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
_NOBODY = np.zeros(1, dtype=np.int64)


@dataclass(slots=True)
class DomainRule:
    kind: Kind
    codes: Ints  # Each node's domain, or NO_DOMAIN. Rules share this array, so nothing may change it.
    counts: Ints  # The pods that count, in each domain.
    # TOGETHER: above 0 if the job may start the group. SPREAD: how far above the lowest count a domain may be.
    # PREFER: what each pod that is added does to the weighted sum of scores.
    # BALANCED: how many domains should be in use. PREFER_APART, PREFER_BALANCED: what the best domain adds to that sum.
    amount: float = 0
    lowest_is_zero: bool = False  # SPREAD: there are fewer domains than the job calls for.

    def per_node(self) -> Ints:
        """Return the count in each node's domain, and 0 for a node in none."""
        return np.concatenate((self.counts, _NOBODY)).take(self.codes)

    def allowed(self) -> Mask:
        allowed: Mask = self._admits(self.per_node(), self.codes != NO_DOMAIN)
        return allowed

    def allows(self, row: int) -> bool:
        code = self.codes.item(row)
        return bool(self._admits(0 if code == NO_DOMAIN else self.counts.item(code), code != NO_DOMAIN))

    def _admits(self, here: Any, inside: Any) -> Any:
        """Judge one node or all, by the count in its domain and by whether it has one."""
        if self.kind is Kind.APART:
            return here == 0
        if self.kind is Kind.TOGETHER:
            return inside if self.amount and not self.counts.any() else here > 0
        if self.kind is Kind.BALANCED:
            used = self.counts[self.counts > 0]
            level = not len(used) or (len(used) >= self.amount and used.min() == used.max())
            return inside if level else inside & (here < used.max())
        lowest = 0 if self.lowest_is_zero or not len(self.counts) else int(self.counts.min())
        return inside & (here <= int(self.amount) + lowest)

    def preference(self) -> Floats:
        """Return what one of the PREFERENCES adds to each node's weighted sum of scores."""
        here = self.per_node()
        if self.kind is Kind.PREFER:
            return np.multiply(here, float(self.amount))
        met = here == 0 if self.kind is Kind.PREFER_APART else 1 - here / max(int(self.counts.sum()), 1)
        return np.where(self.codes == NO_DOMAIN, 0.0, self.amount * met)


class CountedRule(NamedTuple):
    """A rule with the pods that it counts. Its counts may be the node cache's own."""

    rule: DomainRule
    query: PodQuery


def divide(nodes: Nodes, key: str, among: Mask | None = None) -> Domains:
    """Number the values of a label. Nodes that lack it, or are not `among`, are in no domain."""
    column = nodes.label(key)
    inside = column.codes != column.values.index(None) if None in column.values else np.ones(len(nodes), dtype=bool)
    if among is not None:
        inside &= among
    codes = np.full(len(nodes), NO_DOMAIN, dtype=np.int64)
    values, codes[inside] = np.unique(column.codes[inside], return_inverse=True)
    return Domains(codes, len(values), inside)


def by_label(nodes: Nodes, key: str) -> Domains:
    return nodes.catalog.derive(("domains", key), lambda: divide(nodes, key))


def by_node(nodes: Nodes) -> Domains:
    return nodes.catalog.derive("each node", lambda: Domains.of(np.arange(len(nodes)), len(nodes)))


def count_pods(nodes: Nodes, query: PodQuery, domains: Domains) -> Ints:
    return residents_of(nodes).counts(query, domains, nodes.namespaces)


def counted_rule(kind: Kind, query: PodQuery, domains: Domains, nodes: Nodes) -> CountedRule:
    return CountedRule(DomainRule(kind, domains.codes, count_pods(nodes, query, domains)), query)


def term_matches(term: PodTerm, owner: Rules, pod: Rules, nodes: Nodes) -> bool:
    """Say whether a term of the pod `owner` selects another pod."""
    return ByLabels.of(term, owner).selects(pod, nodes.namespaces)
