"""Keeps Decision's own choices from breaking rules between pods. The agent has the last word when it reserves."""

from collections.abc import Sequence

import numpy as np

from berth_core.model import Shape
from berth_core.nodes import Floats, Ints
from berth_core.plugins.host_ports import ports_clash


class Neighbours:
    def __init__(self, shapes: Sequence[Shape], size: int) -> None:
        self._shapes = shapes
        self._barred = {
            index: np.zeros(size, dtype=bool) for index, shape in enumerate(shapes) if shape.rules.host_ports
        }
        self.restricted = set(self._barred)  # Shapes whose scores need `restrict`.
        self.watched = set(self._barred)  # Shapes whose choices need `place`.

    def assume(self, shapes: Sequence[Shape], shape_indexes: Ints, nodes: Ints) -> None:
        if self._barred:
            for index, shape in enumerate(shapes):
                self._bar(shape, nodes[shape_indexes == index])

    def reorder(self, order: Ints) -> None:
        self._barred = {index: barred[order] for index, barred in self._barred.items()}

    def place(self, shape: int, node: int) -> None:
        self._bar(self._shapes[shape], node)

    def restrict(self, shape: int, scores: Floats) -> Floats:
        return np.where(self._barred[shape], -np.inf, scores)

    def _bar(self, placed: Shape, nodes: Ints | int) -> None:
        for index, barred in self._barred.items():
            if ports_clash(placed.rules.host_ports, self._shapes[index].rules.host_ports):
                barred[nodes] = True
