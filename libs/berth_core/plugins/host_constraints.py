"""The four host constraints, hard and soft. The mesh's plugin and the matching round share their arithmetic."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np

from berth_core.framework.counting_filter import Condition, CountingFilter
from berth_core.framework.interface import Score
from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.framework.pod_queries import Clue, Namespaces, PodQuery, is_exclusive
from berth_core.framework.residents import NO_DOMAIN, Domains, residents_of
from berth_core.framework.topology_domains import (
    CountedRule,
    DomainRule,
    Kind,
    by_label,
    by_node,
    count_pods,
    counted_rule,
)
from berth_core.model import HostConstraint, Rules, Shape
from berth_core.plugins.node_affinity import node_affinity_mask
from berth_core.plugins.pool_and_abilities import in_pool

SOFT_WEIGHT, FITNESS_WEIGHT = 50, 35


class _Jobs(PodQuery, frozen=True):
    """Pods that are not Berth's have no pool. Counting them would rule out every node that runs a DaemonSet."""

    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        return bool(pod.pool)


class _ExclusiveJobs(PodQuery, frozen=True):
    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        return is_exclusive(pod.host_constraints)

    def clues(self) -> list[Clue]:
        return [("ExclusiveHost",)]


class _InSet(PodQuery, frozen=True):
    pool: str
    name: str

    def selects(self, pod: Rules, namespaces: Namespaces) -> bool:
        return pod.pool == self.pool and any(each.set_name == self.name for each in pod.host_constraints)

    def clues(self) -> list[Clue]:
        return [(self.name,)]


_EXCLUSIVE_JOBS = _ExclusiveJobs()


class HostConstraints(CountingFilter, Score):
    """Scores the mean of the soft constraints. Sets are of one pool, and only Berth's own jobs count as tasks."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        if (own := shape.rules.host_constraints) and not all(constraint.soft for constraint in own):
            return True
        return bool(nodes.choosy) and residents_of(nodes).may_have(_EXCLUSIVE_JOBS, nodes.namespaces)

    def conditions(self, rules: Rules, nodes: Nodes) -> Iterator[Condition]:
        for constraint in rules.host_constraints:
            if constraint.soft:
                continue
            if key := constraint.attribute:
                remedy = f"Give those nodes the label {key}, or change the job's {constraint.kind}."
                yield Condition(by_label(nodes, key).inside, f"have no {key} label", remedy)
            if constraint.kind == "HostAttrValue":
                yield Condition(_having_value(constraint, nodes), *_objection(constraint))
            else:
                rule = _hard_rule(constraint, nodes, _residents(constraint, rules, nodes), rules)
                yield Condition(rule, *_objection(constraint))
        if nodes.choosy and residents_of(nodes).may_have(_EXCLUSIVE_JOBS, nodes.namespaces):
            rule = counted_rule(Kind.APART, _EXCLUSIVE_JOBS, by_node(nodes), nodes).rule
            yield Condition(rule, "are taken by a job with ExclusiveHost", "Wait for that job to end, or add nodes.")

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        rules = shape.rules
        if not rules.host_constraints or not (soft := [each for each in rules.host_constraints if each.soft]):
            return 100.0
        total = np.zeros(len(nodes))
        for each in soft:
            if each.kind == "HostAttrValue":
                total += _having_value(each, nodes)
            else:
                total += _soft_rule(each, nodes, _residents(each, rules, nodes), 1.0).preference()
        return 100 * total / len(soft)


def meets(constraint: HostConstraint, nodes: Nodes, rivals: Ints) -> Mask:
    """Judge it as a hard rule. `rivals` has the node of each task of its set, or of every task for ExclusiveHost."""
    if constraint.kind == "HostAttrValue":
        return _having_value(constraint, nodes).copy()
    rule = _hard_rule(constraint, nodes, _count(constraint, nodes, rivals), None)
    return rule.allowed() & _domains(constraint, nodes).inside


def soft_score(constraint: HostConstraint, nodes: Nodes, rivals: Ints) -> Floats:
    """Return each node's score, from 0 to 1."""
    if constraint.kind == "HostAttrValue":
        return _having_value(constraint, nodes).astype(np.float64)
    return _soft_rule(constraint, nodes, _count(constraint, nodes, rivals), 1.0).preference()


def is_balanced(constraints: Iterable[HostConstraint]) -> bool:
    return any(each.kind == "BalancedHostAttr" and not each.soft for each in constraints)


def unbalanced(rules: Rules) -> Rules:
    """Return the rules with no hard BalancedHostAttr. Made soft, it still keeps the job in its set."""
    loose = [
        msgspec.structs.replace(each, soft=True) if is_balanced([each]) else each for each in rules.host_constraints
    ]
    return msgspec.structs.replace(rules, host_constraints=tuple(loose))


def counting_rules(rules: Rules, nodes: Nodes, weight: float) -> Iterator[CountedRule]:
    """Yield the constraints that other jobs can change. `weight` is the score's."""
    soft_count = sum(each.soft for each in rules.host_constraints)
    for each in rules.host_constraints:
        if each.kind == "HostAttrValue" or (each.soft and not weight):
            continue
        counts = _residents(each, rules, nodes)
        if each.soft:
            yield CountedRule(_soft_rule(each, nodes, counts, 100 * weight / soft_count), _rivals(each, rules))
        else:
            yield CountedRule(_hard_rule(each, nodes, counts, rules), _rivals(each, rules))


def clashes_with_held(rules: Rules, held: Rules, row: int, nodes: Nodes) -> Iterator[Mask]:
    """Yield the nodes where a job could not live with one for which the node `row` is kept."""
    for owner, other in ((rules, held), (held, rules)):
        for each in owner.host_constraints:
            if each.soft or each.kind == "HostAttrValue" or not _rivals(each, owner).selects(other, nodes.namespaces):
                continue
            codes = _domains(each, nodes).codes
            if codes[row] == NO_DOMAIN:
                continue
            if each.kind == "BalancedHostAttr":
                # Only if one more member there would leave the holder's value too full.
                crowded = _residents(each, held, nodes) + _count(each, nodes, np.array([row]))
                if owner is not held or _hard_rule(each, nodes, crowded, held).allows(row):
                    continue
            yield codes == codes[row]


def _domains(constraint: HostConstraint, nodes: Nodes) -> Domains:
    return by_label(nodes, constraint.attribute) if constraint.attribute else by_node(nodes)


def _having_value(constraint: HostConstraint, nodes: Nodes) -> Mask:
    def find() -> Mask:
        values, codes = nodes.label(constraint.attribute) if constraint.attribute else nodes.attribute("name")
        return np.equal(codes, values.index(constraint.value) if constraint.value in values else NO_DOMAIN)

    return nodes.catalog.derive(constraint, find)


def _count(constraint: HostConstraint, nodes: Nodes, rivals: Ints) -> Ints:
    domains = _domains(constraint, nodes)
    taken = domains.codes[rivals]
    return np.bincount(taken[taken != NO_DOMAIN], minlength=domains.size)


def _rivals(constraint: HostConstraint, owner: Rules) -> PodQuery:
    return _Jobs() if constraint.kind == "ExclusiveHost" else _InSet(owner.pool, constraint.set_name)


def _residents(constraint: HostConstraint, owner: Rules, nodes: Nodes) -> Ints:
    return count_pods(nodes, _rivals(constraint, owner), _domains(constraint, nodes))


def _hard_rule(constraint: HostConstraint, nodes: Nodes, counts: Ints, owner: Rules | None) -> DomainRule:
    codes = _domains(constraint, nodes).codes
    if constraint.kind != "BalancedHostAttr":
        return DomainRule(Kind.APART, codes, counts)
    expected = constraint.expected
    if not expected:
        expected = len(counts) if owner is None else int(np.count_nonzero(counts + _usable(constraint, owner, nodes)))
    return DomainRule(Kind.BALANCED, codes, counts, expected)


def _soft_rule(constraint: HostConstraint, nodes: Nodes, counts: Ints, worth: float) -> DomainRule:
    kind = Kind.PREFER_BALANCED if constraint.kind == "BalancedHostAttr" else Kind.PREFER_APART
    return DomainRule(kind, _domains(constraint, nodes).codes, counts, worth)


def _usable(constraint: HostConstraint, rules: Rules, nodes: Nodes) -> Ints:
    """Count, for each value, the nodes that the job may use. A value that it can never reach would stall its set."""
    values = tuple(each for each in rules.host_constraints if each.kind == "HostAttrValue" and not each.soft)

    def count() -> Ints:
        usable = in_pool(rules.pool, nodes) & node_affinity_mask(rules, nodes)
        for each in values:
            usable &= _having_value(each, nodes)
        return _count(constraint, nodes, np.flatnonzero(usable))

    key = "usable", constraint.attribute, rules.pool, rules.node_selector, rules.required_nodes, values
    return nodes.catalog.derive(key, count)


def _objection(constraint: HostConstraint) -> tuple[str, str]:
    key, members = constraint.attribute, f'the set "{constraint.set_name}"'
    loosen = f"or make the job's {constraint.kind} soft."
    if constraint.kind == "HostAttrValue":
        return f'have a {key or "name"} other than "{constraint.value}"', f"Add such a node, {loosen}"
    if constraint.kind == "ExclusiveHost":
        return "are in use, and it needs a host to itself", f"Wait for a node to empty, add one, {loosen}"
    if constraint.kind == "UniqueHostAttr":
        reason = f"are in a {key} that has a job of {members}" if key else f"have a job of {members}"
        return reason, f"Wait for that job to end, add nodes elsewhere, {loosen}"
    return f"are too full to balance {members} over {key or 'hosts'}", f"Make room where it has fewer jobs, {loosen}"
