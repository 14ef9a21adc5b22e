"""Pod affinity and anti-affinity: the job's own, and that of the pods that are there already."""

from collections.abc import Iterator

import numpy as np

from berth_core.framework.counting_filter import Condition, CountingFilter
from berth_core.framework.interface import Score
from berth_core.framework.node_table import Floats, Ints, Nodes
from berth_core.framework.pod_queries import AllOf, ByLabels
from berth_core.framework.residents import ResidentTerm, Tally, residents_of
from berth_core.framework.topology_domains import CountedRule, DomainRule, Kind, by_label, count_pods, counted_rule
from berth_core.model import Rules, Shape

NEUTRAL_SCORE = 50.0
_HALF_WAY = 0.25  # The pull at which a score is half way from neutral to its bound.
FIRST_POD_SCORE = NEUTRAL_SCORE / (1 + _HALF_WAY)  # What one pod that meets all of a job's preferences adds.
_FULL_WEIGHT = 100


class InterPodAffinity(CountingFilter, Score):
    """Scores on a fixed scale, not against the other nodes, so that they compare across clusters."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        rules = shape.rules
        if rules.pod_affinity or rules.pod_anti_affinity:
            return True
        return bool(nodes.choosy) and any(term.weight is None for term, _ in _terms_about(rules, nodes))

    def conditions(self, rules: Rules, nodes: Nodes) -> Iterator[Condition]:
        for rule, _ in together_rules(rules, nodes):
            remedy = "Start a pod that the job's required pod affinity selects, or loosen that rule."
            yield Condition(rule, "are not near the pods that its affinity requires", remedy)
        for rule, _ in apart_rules(rules, nodes):
            remedy = "Wait for such a pod to end, add nodes elsewhere, or loosen the job's pod anti-affinity."
            yield Condition(rule, "are near a pod that its anti-affinity rules out", remedy)
        repelling: dict[str, Ints] = {}
        for (_, key, weight), owners in _terms_about(rules, nodes):
            if weight is None:
                counts = owners.counts(by_label(nodes, key))
                repelling[key] = repelling[key] + counts if key in repelling else counts
        for key, counts in repelling.items():
            rule = DomainRule(Kind.APART, by_label(nodes, key).codes, counts)
            remedy = "Wait for that pod to end, add nodes elsewhere, or change the job's labels."
            yield Condition(rule, "are near a pod whose anti-affinity rules it out", remedy)

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        rules = shape.rules
        if not (rules.preferred_pods or nodes.choosy):
            return NEUTRAL_SCORE
        pulls = [
            (key, weight / _FULL_WEIGHT, owners.counts(by_label(nodes, key)))
            for (_, key, weight), owners in _terms_about(rules, nodes)
            if weight is not None
        ]
        for term in rules.preferred_pods:
            counts = count_pods(nodes, ByLabels.of(term, rules), by_label(nodes, term.topology_key))
            if counts.any():
                pulls.append((term.topology_key, term.weight / preferred_weight(rules), counts))
        if not pulls:
            return NEUTRAL_SCORE
        pull = np.zeros(len(nodes))
        for key, share, counts in pulls:
            pull += share * DomainRule(Kind.PREFER, by_label(nodes, key).codes, counts).per_node()
        scores: Floats = NEUTRAL_SCORE * (1 + pull / (np.abs(pull) + _HALF_WAY))
        return scores


def preferred_weight(rules: Rules) -> int:
    return sum(abs(term.weight) for term in rules.preferred_pods) or 1


def together_rules(rules: Rules, nodes: Nodes) -> list[CountedRule]:
    """Return the job's required affinity. Only a pod that meets all of its terms counts."""
    if not rules.pod_affinity:
        return []
    query = AllOf(tuple(ByLabels.of(term, rules) for term in rules.pod_affinity))
    found = [
        counted_rule(Kind.TOGETHER, query, by_label(nodes, each.topology_key), nodes) for each in rules.pod_affinity
    ]
    may_start = query.selects(rules, nodes.namespaces) and not any(rule.counts.any() for rule, _ in found)
    for rule, _ in found:
        rule.amount = may_start
    return found


def apart_rules(rules: Rules, nodes: Nodes) -> Iterator[CountedRule]:
    for term in rules.pod_anti_affinity:
        yield counted_rule(Kind.APART, ByLabels.of(term, rules), by_label(nodes, term.topology_key), nodes)


def _terms_about(rules: Rules, nodes: Nodes) -> list[tuple[ResidentTerm, Tally]]:
    return residents_of(nodes).terms_selecting(rules, nodes.namespaces) if nodes.choosy else []
