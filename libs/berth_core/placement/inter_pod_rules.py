"""Works out, at the agent, how placing one job of a batch changes where the others may go."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from berth_core.framework.node_table import Nodes
from berth_core.framework.topology_domains import DomainRule, Kind, count_by_domain, term_matches
from berth_core.model import Rules, Shape
from berth_core.plugins import host_constraints, pod_affinity
from berth_core.plugins.host_ports import ports_clash
from berth_core.plugins.topology_spread import spread_rules

_FIRST_POD_SPREAD_SCORE = 50.0


class BatchRule(NamedTuple):
    """Shapes are named by their place in the sample."""

    rule: DomainRule
    binds: list[int]  # The shapes that must obey it.
    counts: list[int]  # The shapes whose jobs add to its counts.


def is_choosy(rules: Rules) -> bool:
    between_pods = rules.pod_affinity or rules.pod_anti_affinity or rules.preferred_pods or rules.spread
    return bool(between_pods or rules.host_ports or rules.host_constraints)


def may_await_others(rules: Rules) -> bool:
    """Say whether another job's coming could open a node to this one."""
    balanced = rules.host_constraints and host_constraints.is_balanced(rules.host_constraints)
    return bool(rules.pod_affinity or rules.spread or balanced)


def batch_rules(shapes: Sequence[Shape], nodes: Nodes, weights: Mapping[str, float]) -> list[BatchRule]:
    """`weights` are those of the score plugins, by name."""
    everyone = [shape.rules for shape in shapes]
    if not any(map(is_choosy, set(everyone))):
        return []
    found, exclusive = [], []
    for index, rules in enumerate(everyone):
        if not is_choosy(rules):
            continue
        for rule, counted in _own_rules(rules, nodes, weights):
            adding = [other for other, pod in enumerate(everyone) if counted(pod)]
            # The sample lets a spread's full domains through, so that rule is needed even if nothing adds to it.
            if adding or rule.kind in (Kind.SPREAD, Kind.BALANCED):
                found.append(BatchRule(rule, [index], adding))
        for term in rules.pod_anti_affinity:
            if repelled := [
                i for i, pod in enumerate(everyone) if i != index and term_matches(term, rules, pod, nodes)
            ]:
                found.append(BatchRule(_from_zero(Kind.APART, term.topology_key, nodes), repelled, [index]))
        if host_constraints.is_exclusive(rules.host_constraints):
            exclusive.append(index)
    if exclusive:
        found.append(BatchRule(_each_node_apart(nodes), list(range(len(shapes))), exclusive))
    return found


def _own_rules(
    rules: Rules, nodes: Nodes, weights: Mapping[str, float]
) -> Iterator[tuple[DomainRule, Callable[[Rules], bool]]]:
    if rules.host_ports:
        yield _each_node_apart(nodes), lambda pod: ports_clash(rules.host_ports, pod.host_ports)
    yield from host_constraints.counting_rules(rules, nodes, weights.get("HostConstraints", 0))
    yield from pod_affinity.together_rules(rules, nodes)
    yield from pod_affinity.apart_rules(rules, nodes)
    for _, rule, counted in spread_rules(rules, nodes, required=True):
        yield rule, counted
    # Within a batch, each pod moves a preference by as much as a first one would.
    if weight := weights.get("InterPodAffinity"):
        for term in rules.preferred_pods:
            step = weight * pod_affinity.FIRST_POD_SCORE * term.weight / pod_affinity.preferred_weight(rules)
            yield _from_zero(Kind.PREFER, term.topology_key, nodes, step), pod_affinity.selected(term, rules, nodes)
    if weight := weights.get("PodTopologySpread"):
        for spread, _, counted in spread_rules(rules, nodes, required=False):
            step = -weight * _FIRST_POD_SPREAD_SCORE / spread.max_skew
            yield _from_zero(Kind.PREFER, spread.topology_key, nodes, step), counted


def _each_node_apart(nodes: Nodes) -> DomainRule:
    return DomainRule(Kind.APART, np.arange(len(nodes)), np.zeros(len(nodes), dtype=np.int64))


def _from_zero(kind: Kind, key: str, nodes: Nodes, amount: float = 0) -> DomainRule:
    return DomainRule(kind, *count_by_domain(nodes, key, np.zeros(len(nodes), dtype=np.int64)), amount)
