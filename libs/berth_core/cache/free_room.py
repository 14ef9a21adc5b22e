"""What is free on each node of a cluster, and which free GPUs are stranded."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from berth_core.framework.gpu_shares import real_resources, share_rows
from berth_core.framework.node_table import Floats, Ints, Kept, Mask, Nodes
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU, Shape

COMPANIONS = (CPU, MEMORY)
_LEAST_PART = 0.5  # Of the mean. With less, LeastStranded too counts a device as wholly stranded.


class FreeRoom(NamedTuple):
    resources: tuple[str, ...]
    free: Ints  # Shape (resources, nodes). GPU is the untouched devices, and GPU_SHARE what is left of shared ones.
    stranded: Ints
    lacking: Ints  # Where some are stranded, the index in COMPANIONS of what is shortest.
    held: Mask
    is_open: Mask


def free_room(nodes: Nodes, residents: Iterable[Shape], kept: Kept | None) -> FreeRoom:
    """`nodes` must be a view with no regard to holds."""
    resources = real_resources(nodes.resources)
    free = np.maximum(nodes.free[: len(resources)], 0)
    if rows := share_rows(nodes.resources):
        slots = np.maximum(nodes.free[rows.share + 1 :], 0)
        resources, free = (*resources, GPU_SHARE), np.vstack([free, slots.sum(axis=0, where=slots < WHOLE_GPU)])
    is_open = nodes.catalog.column("takes jobs", lambda node: not (node.cordoned or node.trouble)).map(bool)
    held = np.zeros(len(nodes), dtype=bool)
    held[[row for row, _ in kept.holds] if kept else []] = True
    stranded = lacking = np.zeros(len(nodes), dtype=np.int64)
    if GPU in resources and (gpus := free[resources.index(GPU)] * is_open).any():
        needed = _LEAST_PART * _per_gpu(nodes, residents)[:, None]
        room = free[[resources.index(name) for name in COMPANIONS]]
        enough_for = np.divide(room, needed, out=np.full(room.shape, np.inf), where=needed > 0)
        usable = np.minimum(enough_for.min(axis=0), gpus).astype(np.int64)
        stranded, lacking = np.maximum(gpus - usable, 0), enough_for.argmin(axis=0)
    return FreeRoom(resources, free, stranded, lacking, held, is_open)


def _per_gpu(nodes: Nodes, residents: Iterable[Shape]) -> Floats:
    """Return the CPU and memory that residents have with each GPU, or if none has a GPU, that the median node has."""
    gpus, companions = 0.0, np.zeros(len(COMPANIONS))
    for requests, count in Counter(shape.requests for shape in residents).items():
        amounts = dict(requests)
        if devices := amounts.get(GPU, 0) + amounts.get(GPU_SHARE, 0) / WHOLE_GPU:
            gpus += devices * count
            companions += [float(amounts.get(name, 0) * count) for name in COMPANIONS]
    if gpus:
        return companions / gpus
    capacity = nodes.capacity[[nodes.resources.index(name) for name in (GPU, *COMPANIONS)]]
    having = capacity[:, capacity[0] > 0]
    median: Floats = np.sort(having[1:] / having[0])[:, having.shape[1] // 2]
    return median
