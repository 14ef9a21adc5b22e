"""Gives template nodes to the jobs for which no cluster has a real node with room."""

from collections.abc import Sequence

import numpy as np

from berth_core.framework.node_table import Mask
from berth_core.model import Shape
from berth_core.placement.cluster_order import ClusterOrder
from berth_core.placement.decision import NONE, Choices, Source, decide
from berth_core.placement.pipeline import Pipeline


def with_growth(
    choices: Choices,
    pipeline: Pipeline,
    shapes: Sequence[Shape],
    jobs: Sequence[int],
    roomless: Mask,
    sources: Sequence[Source],
    source_indexes: Sequence[int],
    random: np.random.Generator,
    order: ClusterOrder | None = None,
) -> Choices:
    """Decide again for the jobs of the roomless shapes. `source_indexes` are the places of the sources' clusters."""
    left = np.flatnonzero(roomless[list(jobs)])
    order = order and order._replace(loads=[order.loads[index] for index in source_indexes])
    width = choices.candidates.shape[1]
    more = decide(pipeline, shapes, [jobs[i] for i in left.tolist()], sources, width, random, order=order)
    candidates, scores = choices.candidates.copy(), choices.scores.copy()
    candidates[left] = np.where(more.candidates == NONE, NONE, more.candidates + len(choices.nodes))
    scores[left] = more.scores
    origins = np.append(choices.sources, np.array(source_indexes)[more.sources])
    passed = choices.passed | (more.passed & roomless)
    return Choices(candidates, scores, choices.nodes + more.nodes, origins, choices.sampled, passed, choices.headroom)
