"""Keeps a job off nodes whose battery is too low or too small for it."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from berth_core.errors import InputError
from berth_core.framework.interface import Filter, Rejection
from berth_core.framework.node_table import Nodes
from berth_core.model import Shape
from berth_core.syntax.edge_labels import (
    BATTERY_CAPACITY,
    BATTERY_LEVEL,
    MIN_BATTERY_CAPACITY,
    MIN_BATTERY_LEVEL,
    parse_battery_capacity,
    parse_battery_level,
)


class BatteryLevel(Filter):
    """A node with no battery level is on mains power, and passes."""

    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return any(key in (MIN_BATTERY_LEVEL, MIN_BATTERY_CAPACITY) for key, _ in shape.rules.labels)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        if not self.applies(shape, nodes):
            return
        labels = dict(shape.rules.labels)
        min_level = parse_battery_level(labels.get(MIN_BATTERY_LEVEL, "0"))
        min_capacity = parse_battery_capacity(labels.get(MIN_BATTERY_CAPACITY, "0"))
        on_battery = nodes.label(BATTERY_LEVEL).map(lambda text: text is not None)
        level = nodes.label(BATTERY_LEVEL).map(partial(_number_or_nan, parse_battery_level), np.float64)
        capacity = nodes.label(BATTERY_CAPACITY).map(partial(_number_or_nan, parse_battery_capacity), np.float64)
        yield Rejection(
            on_battery & (np.isnan(level) | np.isnan(capacity)),
            "have missing or unreadable battery labels",
            f"Set the nodes' labels {BATTERY_LEVEL} and {BATTERY_CAPACITY} to numbers.",
        )
        yield Rejection(
            on_battery & (capacity < min_capacity),
            f"have a battery smaller than {min_capacity:g} mAh",
            f"Lower the job's label {MIN_BATTERY_CAPACITY}.",
        )
        yield Rejection(
            level < min_level,
            f"have a battery level below {min_level:g}%",
            f"Wait for a node to charge, or lower the job's label {MIN_BATTERY_LEVEL}.",
        )


def _number_or_nan(parse: Callable[[str], float], text: str | None) -> float:
    try:
        return parse(text or "")
    except InputError:
        return math.nan
