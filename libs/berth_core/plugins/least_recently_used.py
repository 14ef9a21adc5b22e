"""Prefers the node that has gone longest without a new job."""

import numpy as np

from berth_core.framework.interface import Score
from berth_core.framework.node_table import Floats, Nodes
from berth_core.model import Shape


class LeastRecentlyUsedNode(Score):
    ignores_amounts = True

    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        idle = nodes.idle_seconds
        return idle if len(idle) and idle.min() < idle.max() else 100.0

    def normalize_scores(self, scores: Floats) -> Floats:
        longest = scores.max(initial=0.0)
        if longest == 0:
            return np.full_like(scores, 100.0)
        # In floating point, 100 * x / x can fall just short of 100.
        return np.where(scores == longest, 100.0, np.floor(100 * np.maximum(scores, 0) / longest))
