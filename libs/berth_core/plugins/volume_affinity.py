"""The node affinity of the volumes to which a job's claims are bound."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from berth_core.framework.interface import Filter, Rejection
from berth_core.framework.node_table import Mask, Nodes
from berth_core.model import TEMPLATE_NODE_PREFIX, VOLUME_CLAIM, NodeTerm, Shape
from berth_core.syntax.selectors import requirement_matches


class VolumeAffinity(Filter):
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return bool(nodes.volumes) and bool(shape.rules.prerequisites)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        for kind, claim in shape.rules.prerequisites:
            if kind == VOLUME_CLAIM and (terms := nodes.volumes.get((shape.rules.namespace, claim))):
                yield Rejection(
                    ~np.logical_or.reduce([_reaching(term, nodes) for term in terms]),
                    f'cannot reach the volume of the claim "{claim}"',
                    'Make room on a node that meets the volume\'s node affinity, which "kubectl describe pv" shows.',
                )


def _reaching(term: NodeTerm, nodes: Nodes) -> Mask:
    """What cannot be judged is left to the cluster's scheduler: `matchFields`, and labels that a new node may get."""
    is_template = nodes.catalog.column("is_template", lambda node: node.name.startswith(TEMPLATE_NODE_PREFIX)).map(bool)
    mask = np.ones(len(nodes), dtype=np.bool_)
    for requirement in term.labels:
        label = nodes.label(requirement.key)
        unstated = is_template & label.map(lambda value: value is None)
        mask &= label.map(partial(requirement_matches, requirement)) | unstated
    return mask
