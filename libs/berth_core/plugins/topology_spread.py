"""Keeps the pods that a job selects level across zones, hosts or any other domain."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from berth_core.framework.interface import Filter, Rejection, Score
from berth_core.framework.node_table import Floats, Nodes
from berth_core.framework.topology_domains import (
    NO_DOMAIN,
    DomainRule,
    Kind,
    count_by_domain,
    namespace_of,
    pods_per_node,
)
from berth_core.model import POOL_LABEL, Rules, Shape, Spread
from berth_core.plugins.node_affinity import node_affinity_mask
from berth_core.plugins.taints import tolerates
from berth_core.syntax.selectors import matches


class PodTopologySpread(Filter, Score):
    """A node scores 100 / (1 + n), where n is how many times maxSkew its domains are above the emptiest."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(shape.rules.spread) and any(spread.required for spread in shape.rules.spread)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        found = list(spread_rules(shape.rules, nodes, required=True))
        for spread, _, _ in found:
            key = spread.topology_key
            remedy = f"Give those nodes the label {key}, or spread the job over another."
            yield Rejection(
                nodes.label(key).map(lambda value: value is None), f"have no {key} label to spread over", remedy
            )
        for spread, rule, _ in found:
            remedy = f"Make room in the emptiest {spread.topology_key}, or raise the job's maxSkew."
            yield Rejection(~rule.allowed(), f"are too full for its spread over {spread.topology_key}", remedy)

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        if all(spread.required for spread in shape.rules.spread):
            return 100.0
        excess = np.zeros(len(nodes))
        for spread, rule, _ in spread_rules(shape.rules, nodes, required=False):
            lowest = rule.counts.min() if len(rule.counts) else 0
            excess += np.where(rule.codes == NO_DOMAIN, np.inf, (rule.per_node() - lowest) / spread.max_skew)
        return 100 / (1 + excess)


def spread_rules(
    rules: Rules, nodes: Nodes, *, required: bool
) -> Iterator[tuple[Spread, DomainRule, Callable[[Rules], bool]]]:
    """Yield the job's hard or soft constraints, each with its counts and the test for the pods that it counts."""
    spreads = [spread for spread in rules.spread if spread.required == required]
    if not spreads:
        return
    # Another pool's domains could never be filled, and would hold the lowest count at 0 for good.
    usable = nodes.label(POOL_LABEL).map(lambda pool: (pool or nodes.catalog.default_pool) == rules.pool)
    for spread in spreads:
        usable &= nodes.label(spread.topology_key).map(lambda value: value is not None)
    for spread in spreads:
        among = usable & node_affinity_mask(rules, nodes) if spread.honour_affinity else usable.copy()
        if spread.honour_taints:
            among &= nodes.attribute("taints").map(
                lambda taints: all(
                    each.effect == "PreferNoSchedule" or tolerates(rules.tolerations, each) for each in taints
                )
            )
        counted = partial(_counts_towards, spread, namespace_of(rules))
        codes, counts = count_by_domain(nodes, spread.topology_key, pods_per_node(nodes, counted), among)
        adds_itself = spread.selector is not None and matches(spread.selector, dict(rules.labels))
        yield (
            spread,
            DomainRule(Kind.SPREAD, codes, counts, spread.max_skew - adds_itself, len(counts) < spread.min_domains),
            counted,
        )


def _counts_towards(spread: Spread, namespace: str, pod: Rules) -> bool:
    # Here alone, Kubernetes lets an empty selector count nothing.
    if not spread.selector or pod.terminating or namespace_of(pod) != namespace:
        return False
    return matches(spread.selector, dict(pod.labels))
