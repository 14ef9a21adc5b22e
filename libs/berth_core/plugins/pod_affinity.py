"""Pod affinity and anti-affinity: the job's own, and that of the pods that are there already."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from berth_core.framework.interface import Filter, Rejection, Score
from berth_core.framework.node_table import Floats, Nodes
from berth_core.framework.topology_domains import DomainRule, Kind, add_up, count_by_domain, pods_per_node, term_matches
from berth_core.model import PodTerm, Rules, Shape

NEUTRAL_SCORE = 50.0
_HALF_WAY = 0.25  # The pull at which a score is half way from neutral to its bound.
FIRST_POD_SCORE = NEUTRAL_SCORE / (1 + _HALF_WAY)  # What one pod that meets all of a job's preferences adds.
_FULL_WEIGHT = 100


class InterPodAffinity(Filter, Score):
    """Scores on a fixed scale, not against the other nodes, so that they compare across clusters."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        rules = shape.rules
        return bool(rules.pod_affinity or rules.pod_anti_affinity or (nodes.choosy and _repelling(rules, nodes)))

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        for rule, _ in together_rules(shape.rules, nodes):
            remedy = "Start a pod that the job's required pod affinity selects, or loosen that rule."
            yield Rejection(~rule.allowed(), "are not near the pods that its affinity requires", remedy)
        for rule, _ in apart_rules(shape.rules, nodes):
            remedy = "Wait for such a pod to end, add nodes elsewhere, or loosen the job's pod anti-affinity."
            yield Rejection(~rule.allowed(), "are near a pod that its anti-affinity rules out", remedy)
        for key, groups in _repelling(shape.rules, nodes).items():
            rule = DomainRule(Kind.APART, *count_by_domain(nodes, key, add_up(nodes, groups)))
            remedy = "Wait for that pod to end, add nodes elsewhere, or change the job's labels."
            yield Rejection(~rule.allowed(), "are near a pod whose anti-affinity rules it out", remedy)

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        rules = shape.rules
        if not (rules.preferred_pods or nodes.choosy):
            return NEUTRAL_SCORE
        pulls = [
            (
                term.topology_key,
                term.weight / preferred_weight(rules),
                pods_per_node(nodes, selected(term, rules, nodes)),
            )
            for term in rules.preferred_pods
        ]
        pulls += [
            (term.topology_key, (term.weight or 1) / _FULL_WEIGHT, add_up(nodes, [on_nodes]))
            for resident, on_nodes in nodes.choosy.items()
            for term in (*resident.preferred_pods, *resident.pod_affinity)
            if term_matches(term, resident, rules, nodes)
        ]
        if not pulls:
            return NEUTRAL_SCORE
        pull = np.zeros(len(nodes))
        for key, weight, pods in pulls:
            pull += weight * DomainRule(Kind.PREFER, *count_by_domain(nodes, key, pods)).per_node()
        scores: Floats = NEUTRAL_SCORE * (1 + pull / (np.abs(pull) + _HALF_WAY))
        return scores


def selected(term: PodTerm, owner: Rules, nodes: Nodes) -> Callable[[Rules], bool]:
    return partial(term_matches, term, owner, nodes=nodes)


def preferred_weight(rules: Rules) -> int:
    return sum(abs(term.weight) for term in rules.preferred_pods) or 1


def together_rules(rules: Rules, nodes: Nodes) -> list[tuple[DomainRule, Callable[[Rules], bool]]]:
    """Return the job's required affinity, each rule with the test for the pods that it counts."""
    if not rules.pod_affinity:
        return []

    def meets_all(pod: Rules) -> bool:
        return all(term_matches(term, rules, pod, nodes) for term in rules.pod_affinity)

    pods = pods_per_node(nodes, meets_all)
    domains = [count_by_domain(nodes, term.topology_key, pods) for term in rules.pod_affinity]
    may_start = meets_all(rules) and not any(counts.any() for _, counts in domains)
    return [(DomainRule(Kind.TOGETHER, codes, counts, may_start), meets_all) for codes, counts in domains]


def apart_rules(rules: Rules, nodes: Nodes) -> Iterator[tuple[DomainRule, Callable[[Rules], bool]]]:
    for term in rules.pod_anti_affinity:
        counted = selected(term, rules, nodes)
        yield DomainRule(Kind.APART, *count_by_domain(nodes, term.topology_key, pods_per_node(nodes, counted))), counted


def _repelling(rules: Rules, nodes: Nodes) -> dict[str, list[Mapping[int, int]]]:
    """Return, by topology key, where the residents are whose anti-affinity selects the job."""
    found: dict[str, list[Mapping[int, int]]] = {}
    for resident, on_nodes in nodes.choosy.items():
        for term in resident.pod_anti_affinity:
            if term_matches(term, resident, rules, nodes):
                found.setdefault(term.topology_key, []).append(on_nodes)
    return found
