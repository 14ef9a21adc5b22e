"""Keeps a job near a place on Earth."""

import math
from collections.abc import Iterable

import numpy as np

from berth_core.errors import InputError
from berth_core.framework.interface import Filter, Rejection, Score
from berth_core.framework.node_table import Floats, Nodes
from berth_core.model import Node, Shape
from berth_core.syntax.edge_labels import (
    LOCATION,
    MAX_DISTANCE,
    TARGET_LOCATION,
    Location,
    parse_distance,
    parse_location,
)

_EARTH_RADIUS_KM = 6371
_DEFAULT_DISTANCE_KM = "10"
_NOWHERE = Location(math.nan, math.nan)


class GeoLocation(Filter, Score):
    """Scores from 100 at the job's target down to 1 at the greatest distance that it allows."""

    static = True
    ignores_amounts = True

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        return any(key == TARGET_LOCATION for key, _ in shape.rules.labels)

    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        if not self.applies(shape, nodes):
            return
        distances, limit = _distances_and_limit(shape, nodes)
        yield Rejection(
            np.isnan(distances), "have no valid location", f"Give a node the label {LOCATION}=LATITUDE_LONGITUDE."
        )
        yield Rejection(
            distances > limit,
            f"are more than {limit:g} km from the job's target",
            f"Raise the job's label {MAX_DISTANCE}.",
        )

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        if not self.applies(shape, nodes) or not len(nodes):
            return 100.0
        distances, limit = _distances_and_limit(shape, nodes)
        scores = np.where(distances <= limit, np.ceil(100 - 99 * distances / limit), 0.0)
        return float(scores[0]) if scores.min() == scores.max() else scores


def _distances_and_limit(shape: Shape, nodes: Nodes) -> tuple[Floats, float]:
    """Return each node's great-circle distance from the target, NaN where unknown, and the most that is allowed."""
    labels = dict(shape.rules.labels)
    target_latitude, target_longitude = np.radians(parse_location(labels[TARGET_LOCATION]))
    column = nodes.catalog.column("location", _location_of)
    latitude, longitude = np.radians(np.array(column.values, dtype=np.float64).reshape(-1, 2)).T
    haversine = (
        np.sin((latitude - target_latitude) / 2) ** 2
        + np.cos(latitude) * np.cos(target_latitude) * np.sin((longitude - target_longitude) / 2) ** 2
    )
    distances = 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
    return distances[column.codes], parse_distance(labels.get(MAX_DISTANCE, _DEFAULT_DISTANCE_KM))


def _location_of(node: Node) -> Location:
    try:
        return parse_location(node.labels[LOCATION])
    except (KeyError, InputError):
        return _NOWHERE
