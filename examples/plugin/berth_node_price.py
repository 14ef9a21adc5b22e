"""Prefers cheap nodes, and keeps jobs off those that cost more than `maxPrice`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from berth.plugins import Filter, Floats, Nodes, Rejection, Score, Shape

PRICE_LABEL = "example.com/price"


class NodePrice(Filter, Score):
    static = True  # Prices are labels, so Berth may cache the answers until a node changes.

    def __init__(self, config: Mapping[str, Any]) -> None:
        if unknown := config.keys() - {"maxPrice"}:
            raise ValueError(f'it has no setting "{min(unknown)}"; its only setting is maxPrice')
        self.max_price = config.get("maxPrice", math.inf)
        if not isinstance(self.max_price, int | float) or not self.max_price >= 0:
            raise ValueError(f"maxPrice is {self.max_price!r}; set it to a number, 0 or more")

    def filter(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        yield Rejection(
            nodes=_prices(nodes) > self.max_price,
            reason=f"cost more than {self.max_price:g} an hour",
            remedy="Raise maxPrice in the settings of NodePrice.",
        )

    def score(self, shape: Shape, nodes: Nodes) -> Floats:
        # A fixed scale, unlike one stretched over each sample, keeps the scores of different clusters comparable.
        return 100 / (1 + _prices(nodes))


def _prices(nodes: Nodes) -> Floats:
    return nodes.label(PRICE_LABEL).map(_read_price, np.float64)


def _read_price(label: str | None) -> float:
    """A node with no readable price counts as dearer than any other."""
    try:
        price = float(label or "")
    except ValueError:
        return math.inf
    return price if price >= 0 else math.inf
