"""The four host constraints, hard and soft. The mesh's plugin and the matching round share their arithmetic."""

from collections.abc import Callable, Iterable, Iterator

import msgspec
import numpy as np

from berth_core.framework.interface import Filter, Rejection, Score
from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.framework.topology_domains import NO_DOMAIN, DomainRule, Kind, add_up, pods_per_node
from berth_core.model import POOL_LABEL, HostConstraint, Rules, Shape
from berth_core.plugins.node_affinity import node_affinity_mask

SOFT_WEIGHT, FITNESS_WEIGHT = 50, 35
_NOBODY = np.zeros(0, dtype=np.int64)


class HostConstraints(Filter, Score):
    """Scores the mean of the soft constraints. Sets are of one pool, and only Berth's own jobs count as tasks."""

    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        if (own := shape.rules.host_constraints) and not all(constraint.soft for constraint in own):
            return True
        return bool(nodes.choosy) and any(is_exclusive(rules.host_constraints) for rules in nodes.choosy)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        rules = shape.rules
        for constraint in rules.host_constraints:
            if constraint.soft:
                continue
            if key := constraint.attribute:
                remedy = f"Give those nodes the label {key}, or change the job's {constraint.kind}."
                yield Rejection(domains(nodes, key)[0] == NO_DOMAIN, f"have no {key} label", remedy)
            met = meets(constraint, nodes, _rivals(constraint, rules, nodes), _usable(constraint, rules, nodes))
            yield Rejection(~met, *_objection(constraint))
        if taken := [on_nodes for other, on_nodes in nodes.choosy.items() if is_exclusive(other.host_constraints)]:
            remedy = "Wait for that job to end, or add nodes."
            yield Rejection(add_up(nodes, taken) > 0, "are taken by a job with ExclusiveHost", remedy)

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        rules = shape.rules
        if not rules.host_constraints or not (soft := [each for each in rules.host_constraints if each.soft]):
            return 100.0
        return 100 * sum(soft_score(each, nodes, _rivals(each, rules, nodes)) for each in soft) / len(soft)


def meets(constraint: HostConstraint, nodes: Nodes, rivals: Ints, usable: Mask | None = None) -> Mask:
    """Judge it as a hard rule. `rivals` has the node of each task of its set, or of every task for ExclusiveHost."""
    if constraint.kind == "HostAttrValue":
        values, codes = nodes.label(constraint.attribute) if constraint.attribute else nodes.attribute("name")
        return np.equal(codes, values.index(constraint.value) if constraint.value in values else NO_DOMAIN)
    rule = _hard_rule(constraint, nodes, rivals, usable)
    met: Mask = rule.allowed() & (rule.codes != NO_DOMAIN)
    return met


def soft_score(constraint: HostConstraint, nodes: Nodes, rivals: Ints) -> Floats:
    """Return each node's score, from 0 to 1."""
    if constraint.kind == "HostAttrValue":
        return meets(constraint, nodes, rivals).astype(np.float64)
    return _soft_rule(constraint, nodes, rivals, 1.0).preference()


def domains(nodes: Nodes, attribute: str) -> tuple[Ints, int]:
    """Return each node's value as a code, or NO_DOMAIN, and a number above every code."""
    if not attribute:
        return np.arange(len(nodes)), len(nodes)
    values, codes = nodes.label(attribute)
    return np.where(codes == values.index(None), NO_DOMAIN, codes) if None in values else codes, len(values)


def is_exclusive(constraints: Iterable[HostConstraint]) -> bool:
    return any(each.kind == "ExclusiveHost" and not each.soft for each in constraints)


def is_balanced(constraints: Iterable[HostConstraint]) -> bool:
    return any(each.kind == "BalancedHostAttr" and not each.soft for each in constraints)


def unbalanced(rules: Rules) -> Rules:
    """Return the rules with no hard BalancedHostAttr. Made soft, it still keeps the job in its set."""
    loose = [
        msgspec.structs.replace(each, soft=True) if is_balanced([each]) else each for each in rules.host_constraints
    ]
    return msgspec.structs.replace(rules, host_constraints=tuple(loose))


def counting_rules(rules: Rules, nodes: Nodes, weight: float) -> Iterator[tuple[DomainRule, Callable[[Rules], bool]]]:
    """Yield the constraints that other jobs can change, each with the test for those jobs. `weight` is the score's."""
    soft_count = sum(each.soft for each in rules.host_constraints)
    for each in rules.host_constraints:
        if each.kind == "HostAttrValue" or (each.soft and not weight):
            continue
        rivals = _rivals(each, rules, nodes)
        if each.soft:
            yield _soft_rule(each, nodes, rivals, 100 * weight / soft_count), _counted(each, rules)
        else:
            yield _hard_rule(each, nodes, rivals, _usable(each, rules, nodes)), _counted(each, rules)


def clashes_with_held(rules: Rules, held: Rules, row: int, nodes: Nodes) -> Iterator[Mask]:
    """Yield the nodes where a job could not live with one for which the node `row` is kept."""
    for owner, other in ((rules, held), (held, rules)):
        for each in owner.host_constraints:
            if each.soft or each.kind == "HostAttrValue" or not _counted(each, owner)(other):
                continue
            codes, _ = domains(nodes, each.attribute)
            if codes[row] == NO_DOMAIN:
                continue
            if each.kind == "BalancedHostAttr":
                # Only if one more member there would leave the holder's value too full.
                crowded = np.append(_rivals(each, held, nodes), row)
                if owner is not held or meets(each, nodes, crowded, _usable(each, held, nodes))[row]:
                    continue
            yield codes == codes[row]


def _count(constraint: HostConstraint, nodes: Nodes, rivals: Ints) -> tuple[Ints, Ints]:
    codes, size = domains(nodes, constraint.attribute)
    taken = codes[rivals]
    return codes, np.bincount(taken[taken != NO_DOMAIN], minlength=size)


def _hard_rule(constraint: HostConstraint, nodes: Nodes, rivals: Ints, usable: Mask | None) -> DomainRule:
    codes, counts = _count(constraint, nodes, rivals)
    if constraint.kind != "BalancedHostAttr":
        return DomainRule(Kind.APART, codes, counts)
    expected = constraint.expected
    if not expected:
        known = codes != NO_DOMAIN if usable is None else usable & (codes != NO_DOMAIN)
        expected = int(np.count_nonzero(counts + np.bincount(codes[known], minlength=len(counts))))
    return DomainRule(Kind.BALANCED, codes, counts, expected)


def _soft_rule(constraint: HostConstraint, nodes: Nodes, rivals: Ints, worth: float) -> DomainRule:
    kind = Kind.PREFER_BALANCED if constraint.kind == "BalancedHostAttr" else Kind.PREFER_APART
    return DomainRule(kind, *_count(constraint, nodes, rivals), worth)


def _counted(constraint: HostConstraint, owner: Rules) -> Callable[[Rules], bool]:
    if constraint.kind == "ExclusiveHost":
        # Pods that are not Berth's have no pool. Counting them would rule out every node that runs a DaemonSet.
        return lambda pod: bool(pod.pool)
    name = constraint.set_name
    return lambda pod: pod.pool == owner.pool and any(each.set_name == name for each in pod.host_constraints)


def _rivals(constraint: HostConstraint, rules: Rules, nodes: Nodes) -> Ints:
    if constraint.kind == "HostAttrValue":
        return _NOBODY
    return np.repeat(np.arange(len(nodes)), pods_per_node(nodes, _counted(constraint, rules)))


def _usable(constraint: HostConstraint, rules: Rules, nodes: Nodes) -> Mask | None:
    """Return the nodes whose values a balance expects. One that the job can never reach would stall its set."""
    if constraint.kind != "BalancedHostAttr" or constraint.expected:
        return None
    usable: Mask = nodes.label(POOL_LABEL).map(lambda pool: (pool or nodes.catalog.default_pool) == rules.pool)
    usable &= node_affinity_mask(rules, nodes)
    for each in rules.host_constraints:
        if each.kind == "HostAttrValue" and not each.soft:
            usable &= meets(each, nodes, _NOBODY)
    return usable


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
