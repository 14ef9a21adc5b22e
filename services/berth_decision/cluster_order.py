"""Reads how loaded each sampled cluster is, for the batches in which that matters."""

from collections.abc import Sequence

import numpy as np

from berth_api.v1.attempt_pb2 import ClusterSample
from berth_core.model import Shape
from berth_core.placement.cluster_load import Load
from berth_core.placement.cluster_order import ClusterOrder
from berth_core.placement.decision import Source


def cluster_order(
    samples: Sequence[ClusterSample], sources: Sequence[Source], shapes: Sequence[Shape], rank_all: bool
) -> ClusterOrder | None:
    if not any(sample.HasField("load") for sample in samples):
        return None
    loads = [_load(sample, source) for sample, source in zip(samples, sources, strict=True)]
    return ClusterOrder(loads, [rank_all or bool(shape.rules.plan) for shape in shapes])


def _load(sample: ClusterSample, source: Source) -> Load | None:
    if not sample.HasField("load"):
        return None
    load = Load(sample.cluster, dict(sample.load.allocatable), sample.load.instances, sample.load.capped)
    for assumed in source.assumed:
        for index, jobs in enumerate(np.bincount(assumed.shape_indexes).tolist()):
            load.charge(assumed.shapes[index].requests, jobs)
    return load
