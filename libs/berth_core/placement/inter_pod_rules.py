"""Works out, at the agent, how placing one job of a batch changes where the others may go."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from berth_core.framework.node_table import Ints, Nodes
from berth_core.framework.pod_queries import ByLabels, FeatureIndex, PodQuery, features_of, is_exclusive
from berth_core.framework.residents import Domains
from berth_core.framework.topology_domains import CountedRule, DomainRule, Kind, by_label, by_node
from berth_core.model import Rules, Shape
from berth_core.plugins import host_constraints, pod_affinity
from berth_core.plugins.host_ports import UsingPorts
from berth_core.plugins.topology_spread import spread_rules
from berth_core.syntax.steps import Steps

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


def batch_rules(shapes: Sequence[Shape], nodes: Nodes, weights: Mapping[str, float]) -> Steps[list[BatchRule]]:
    """Shapes that have the same rule share it. `weights` are those of the score plugins, by name."""
    places: dict[Rules, list[int]] = {}
    for index, shape in enumerate(shapes):
        places.setdefault(shape.rules, []).append(index)
    if not (choosy := list(filter(is_choosy, places))):
        return []
    batch = _Batch(places, nodes)
    shared: dict[Hashable, BatchRule] = {}
    repelling: dict[tuple[PodQuery, Domains], list[int]] = {}
    for rules in choosy:
        repeats: dict[Hashable, int] = {}  # A preference that is stated twice counts twice.
        for rule, query in _own_rules(rules, nodes, weights):
            adding = batch.selected_by(query)
            # The sample lets a spread's full domains through, so that rule is needed even if nothing adds to it.
            if adding or rule.kind in (Kind.SPREAD, Kind.BALANCED):
                # A gang places the members that count towards their own affinity before those that do not.
                leads = rule.kind is Kind.TOGETHER and query.selects(rules, nodes.namespaces)
                same = rule.kind, id(rule.codes), query, rule.amount, rule.lowest_is_zero, leads
                repeats[same] = repeats.get(same, 0) + 1
                if (key := (same, repeats[same])) not in shared:
                    rule.counts = rule.counts.copy()
                    shared[key] = BatchRule(rule, [], adding)
                shared[key].binds.extend(places[rules])
        repels: list[tuple[PodQuery, Domains]] = [
            (ByLabels.of(term, rules), by_label(nodes, term.topology_key)) for term in rules.pod_anti_affinity
        ]
        if is_exclusive(rules.host_constraints):
            repels.append((PodQuery(), by_node(nodes)))
        for each in dict.fromkeys(repels):
            repelling.setdefault(each, []).extend(places[rules])
        yield
    found = list(shared.values())
    for (query, domains), owners in repelling.items():
        # Where a term selects just the shapes that have it, their own rule says the same.
        if (repelled := batch.selected_by(query)) and repelled != sorted(owners):
            found.append(BatchRule(_from_zero(Kind.APART, domains), repelled, owners))
    return found


def on_nodes(rules: Iterable[BatchRule], rows: Ints) -> list[BatchRule]:
    """Return the rules for a table of only these nodes. Those that shared their codes still do."""
    codes: dict[int, Ints] = {}
    found = []
    for rule, binds, counts in rules:
        if id(rule.codes) not in codes:
            codes[id(rule.codes)] = rule.codes[rows]
        narrowed = DomainRule(rule.kind, codes[id(rule.codes)], rule.counts, rule.amount, rule.lowest_is_zero)
        found.append(BatchRule(narrowed, binds, counts))
    return found


class _Batch:
    """Finds the shapes of a batch that a query selects."""

    def __init__(self, places: Mapping[Rules, list[int]], nodes: Nodes) -> None:
        self._places = places
        self._namespaces = nodes.namespaces
        self._selected: dict[PodQuery, list[int]] = {}
        self._index = FeatureIndex[Rules]()
        for rules in places:
            self._index.add(rules, features_of(rules))

    def selected_by(self, query: PodQuery) -> list[int]:
        found = self._selected.get(query)
        if found is None:
            pods = [pod for pod in self._index.candidates(query) if query.selects(pod, self._namespaces)]
            found = self._selected[query] = sorted(index for pod in pods for index in self._places[pod])
        return found


def _own_rules(rules: Rules, nodes: Nodes, weights: Mapping[str, float]) -> Iterator[CountedRule]:
    if rules.host_ports:
        yield CountedRule(_from_zero(Kind.APART, by_node(nodes)), UsingPorts(rules.host_ports))
    if rules.host_constraints:
        yield from host_constraints.counting_rules(rules, nodes, weights.get("HostConstraints", 0))
    yield from pod_affinity.together_rules(rules, nodes)
    yield from pod_affinity.apart_rules(rules, nodes)
    for _, counted in spread_rules(rules, nodes, required=True):
        yield counted
    # Within a batch, each pod moves a preference by as much as a first one would.
    if weight := weights.get("InterPodAffinity"):
        for term in rules.preferred_pods:
            step = weight * pod_affinity.FIRST_POD_SCORE * term.weight / pod_affinity.preferred_weight(rules)
            yield CountedRule(
                _from_zero(Kind.PREFER, by_label(nodes, term.topology_key), step), ByLabels.of(term, rules)
            )
    if weight := weights.get("PodTopologySpread"):
        for spread, (_, query) in spread_rules(rules, nodes, required=False):
            step = -weight * _FIRST_POD_SPREAD_SCORE / spread.max_skew
            yield CountedRule(_from_zero(Kind.PREFER, by_label(nodes, spread.topology_key), step), query)


def _from_zero(kind: Kind, domains: Domains, amount: float = 0) -> DomainRule:
    return DomainRule(kind, domains.codes, domains.zeros(), amount)
