"""A job's node selector and node affinity."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from berth_core.framework.interface import Filter, Rejection, Score
from berth_core.framework.node_table import Floats, Mask, Nodes
from berth_core.model import NodeTerm, Rules, Selector, Shape
from berth_core.syntax.selectors import requirement_matches


class NodeAffinity(Filter, Score):
    """Scores the share of the preferred terms' weight that a node matches, which compares across clusters."""

    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(shape.rules.node_selector) or shape.rules.required_nodes is not None

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        rules = shape.rules
        if rules.node_selector:
            yield Rejection(
                ~_selector_mask(rules.node_selector, nodes),
                "do not match the node selector",
                "Loosen the job's node selector, or label a node to match it.",
            )
        if rules.required_nodes is not None:
            yield Rejection(
                ~_any_term_mask(rules.required_nodes, nodes),
                "do not match the node selector or affinity",
                "Loosen the job's node selector, required node affinity or nodeName, or label a node to match.",
            )

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        terms = shape.rules.preferred_nodes
        if not terms or not len(nodes):
            return 100.0
        matched = np.zeros(len(nodes))
        for term in terms:
            matched += term.weight * _term_mask(term, nodes)
        scores = 100 * matched / sum(term.weight for term in terms)
        return float(scores[0]) if scores.min() == scores.max() else scores


def node_affinity_mask(rules: Rules, nodes: Nodes) -> Mask:
    """Return True for each node that meets both the node selector and the required affinity."""
    mask = _selector_mask(rules.node_selector, nodes)
    if rules.required_nodes is not None:
        mask &= _any_term_mask(rules.required_nodes, nodes)
    return mask


def _selector_mask(selector: Selector, nodes: Nodes) -> Mask:
    mask = np.ones(len(nodes), dtype=np.bool_)
    for requirement in selector:
        mask &= nodes.label(requirement.key).map(partial(requirement_matches, requirement))
    return mask


def _term_mask(term: NodeTerm, nodes: Nodes) -> Mask:
    if not term.labels and not term.names:
        return np.zeros(len(nodes), dtype=np.bool_)
    mask = _selector_mask(term.labels, nodes)
    for requirement in term.names:
        mask &= nodes.attribute("name").map(partial(requirement_matches, requirement))
    return mask


def _any_term_mask(terms: tuple[NodeTerm, ...], nodes: Nodes) -> Mask:
    mask = np.zeros(len(nodes), dtype=np.bool_)
    for term in terms:
        mask |= _term_mask(term, nodes)
    return mask
