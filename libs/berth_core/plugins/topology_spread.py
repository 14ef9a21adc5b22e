"""Keeps the pods that a job selects level across zones, hosts or any other domain."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from berth_core.framework.counting_filter import Condition, CountingFilter
from berth_core.framework.interface import Score
from berth_core.framework.node_table import Floats, Nodes
from berth_core.framework.pod_queries import ByLabels, namespace_of
from berth_core.framework.residents import NO_DOMAIN, Domains
from berth_core.framework.topology_domains import CountedRule, DomainRule, Kind, by_label, count_pods, divide
from berth_core.model import Rules, Shape, Spread
from berth_core.plugins.node_affinity import node_affinity_mask
from berth_core.plugins.pool_and_abilities import in_pool
from berth_core.plugins.taints import tolerates
from berth_core.syntax.selectors import matches


class PodTopologySpread(CountingFilter, Score):
    """A node scores 100 / (1 + n), where n is how many times maxSkew its domains are above the emptiest."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(shape.rules.spread) and any(spread.required for spread in shape.rules.spread)

    def conditions(self, rules: Rules, nodes: Nodes) -> Iterator[Condition]:
        found = list(spread_rules(rules, nodes, required=True))
        for spread, _ in found:
            key = spread.topology_key
            remedy = f"Give those nodes the label {key}, or spread the job over another."
            yield Condition(by_label(nodes, key).inside, f"have no {key} label to spread over", remedy)
        for spread, (rule, _) in found:
            remedy = f"Make room in the emptiest {spread.topology_key}, or raise the job's maxSkew."
            yield Condition(rule, f"are too full for its spread over {spread.topology_key}", remedy)

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        if all(spread.required for spread in shape.rules.spread):
            return 100.0
        excess = np.zeros(len(nodes))
        for spread, (rule, _) in spread_rules(shape.rules, nodes, required=False):
            lowest = rule.counts.min() if len(rule.counts) else 0
            excess += np.where(rule.codes == NO_DOMAIN, np.inf, (rule.per_node() - lowest) / spread.max_skew)
        return 100 / (1 + excess)


def spread_rules(rules: Rules, nodes: Nodes, *, required: bool) -> Iterator[tuple[Spread, CountedRule]]:
    """Yield the job's hard or soft constraints, each with its counts."""
    spreads = [spread for spread in rules.spread if spread.required == required]
    keys = tuple(spread.topology_key for spread in spreads)
    for spread in spreads:
        # All that decides which nodes take part, so that jobs that differ in other ways share their domains.
        reach = (
            rules.pool,
            (rules.node_selector, rules.required_nodes) if spread.honour_affinity else None,
            rules.tolerations if spread.honour_taints else None,
        )
        cache_key = "spread", spread.topology_key, keys, reach
        domains = nodes.catalog.derive(cache_key, partial(_domains, spread, keys, rules, nodes))
        # Here alone, Kubernetes lets an empty selector count nothing.
        query = ByLabels(spread.selector or None, (namespace_of(rules),), terminating_too=False)
        adds_itself = spread.selector is not None and matches(spread.selector, dict(rules.labels))
        counts, too_few = count_pods(nodes, query, domains), domains.size < spread.min_domains
        rule = DomainRule(Kind.SPREAD, domains.codes, counts, spread.max_skew - adds_itself, too_few)
        yield spread, CountedRule(rule, query)


def _domains(spread: Spread, keys: tuple[str, ...], rules: Rules, nodes: Nodes) -> Domains:
    # Another pool's domains could never be filled, and would hold the lowest count at 0 for good.
    among = in_pool(rules.pool, nodes)
    for key in keys:
        among &= by_label(nodes, key).inside
    if spread.honour_affinity:
        among &= node_affinity_mask(rules, nodes)
    if spread.honour_taints:
        among &= nodes.attribute("taints").map(
            lambda taints: all(
                each.effect == "PreferNoSchedule" or tolerates(rules.tolerations, each) for each in taints
            )
        )
    return divide(nodes, spread.topology_key, among)
