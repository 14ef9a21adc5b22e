"""Taints, and the cordon, which a job tolerates in the same way."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from berth_core.framework.interface import Filter, Rejection, Score
from berth_core.framework.node_table import Floats, Nodes
from berth_core.model import Shape, Taint, Toleration

_CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
_PREFERENCE = "PreferNoSchedule"
# Every node can have a taint of its own, and each rejection costs a mask over all of them.
_MAX_NAMED_TAINTS = 8


class TaintToleration(Filter, Score):
    """A node with n PreferNoSchedule taints that the job does not tolerate scores 100 / (1 + n)."""

    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return any(nodes.attribute("taints").values)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        column = nodes.attribute("taints")
        obstacles = [_first_obstacle(shape.rules.tolerations, taints) for taints in column.values]
        counts = Counter[Taint]()
        for obstacle, count in zip(obstacles, np.bincount(column.codes).tolist(), strict=True):
            if obstacle is not None:
                counts[obstacle] += count
        named = [taint for taint, _ in counts.most_common(_MAX_NAMED_TAINTS)]
        for taint in named:
            yield Rejection(
                np.array([obstacle == taint for obstacle in obstacles])[column.codes],
                f"have the taint {taint}",
                f"Give the job a toleration for {taint}, or remove that taint.",
            )
        if len(counts) > len(named):
            yield Rejection(
                np.array([obstacle is not None and obstacle not in named for obstacle in obstacles])[column.codes],
                "have other taints",
                "Give the job tolerations for those taints, or remove them.",
            )

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        tolerations = shape.rules.tolerations
        column = nodes.attribute("taints")
        scores = [
            100 / (1 + sum(taint.effect == _PREFERENCE and not tolerates(tolerations, taint) for taint in taints))
            for taints in column.values
        ]
        return np.array(scores)[column.codes] if len(set(scores)) > 1 else max(scores, default=100.0)


class NodeUnschedulable(Filter):
    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return any(nodes.attribute("cordoned").values)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        if not tolerates(shape.rules.tolerations, _CORDON):
            yield Rejection(nodes.attribute("cordoned").map(bool), "are cordoned", "Uncordon one of those nodes.")


def tolerates(tolerations: tuple[Toleration, ...], taint: Taint) -> bool:
    return any(
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
        for toleration in tolerations
    )


def _first_obstacle(tolerations: tuple[Toleration, ...], taints: tuple[Taint, ...]) -> Taint | None:
    return next((taint for taint in taints if taint.effect != _PREFERENCE and not tolerates(tolerations, taint)), None)
