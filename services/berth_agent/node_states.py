"""Sorts a cluster's nodes and GPUs into the states of its map."""

import numpy as np

from berth_api.v1 import fleet_pb2 as pb
from berth_connectors.interface import MOST_GPUS_LISTED
from berth_core.cache.free_room import FreeRoom
from berth_core.framework.gpu_shares import share_rows
from berth_core.framework.node_table import Ints, Mask, Nodes
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU

_MARGIN = 0.05  # Few nodes are filled to the byte, and on Kubernetes none is quite empty.


def node_states(nodes: Nodes, room: FreeRoom, silent: Mask, closed: Mask) -> Ints:
    """Return a NodeState for each row."""
    rows = [nodes.resources.index(name) for name in (CPU, MEMORY, "pods") if name in nodes.resources]
    capacity = nodes.capacity[rows]
    most = ((capacity - nodes.free[rows]) / np.maximum(capacity, 1)).max(axis=0, where=capacity > 0, initial=0)
    count, untouched = _gpus(nodes, room)
    has_share = room.free[-1] > 0 if GPU_SHARE in room.resources else np.zeros_like(silent)
    conditions = {
        pb.NODE_STATE_SILENT: silent,
        pb.NODE_STATE_CORDONED: closed,
        pb.NODE_STATE_HELD: room.held,
        pb.NODE_STATE_STRANDED: room.stranded > 0,
        pb.NODE_STATE_FULL: (most >= 1 - _MARGIN) | ((count > 0) & (untouched == 0) & ~has_share),
        pb.NODE_STATE_PARTIAL: (most >= _MARGIN) | (untouched < count),
    }
    return np.select(list(conditions.values()), list(conditions), pb.NODE_STATE_FREE)


def count_gpus(nodes: Nodes, room: FreeRoom, states: Ints) -> list[int]:
    """Return how many GPUs are in each state, by its number. The idle GPUs of a closed node share its state."""
    count, untouched = _gpus(nodes, room)
    counts, heard = [0] * len(pb.NodeState.values()), states != pb.NODE_STATE_SILENT
    stranded = np.minimum(room.stranded, untouched)
    if rows := share_rows(nodes.resources):
        slots = nodes.free[rows.share + 1 :, heard]
        counts[pb.NODE_STATE_PARTIAL] = int(((slots > 0) & (slots < WHOLE_GPU)).sum())
    counts[pb.NODE_STATE_SILENT] = int(count[~heard].sum())
    counts[pb.NODE_STATE_FULL] = max(int((count - untouched)[heard].sum()) - counts[pb.NODE_STATE_PARTIAL], 0)
    counts[pb.NODE_STATE_STRANDED] = int(stranded[heard].sum())
    for state in (pb.NODE_STATE_CORDONED, pb.NODE_STATE_HELD):
        counts[state] = int((untouched - stranded)[states == state].sum())
    counts[pb.NODE_STATE_FREE] = int(count.sum()) - sum(counts)
    return counts


def _gpus(nodes: Nodes, room: FreeRoom) -> tuple[Ints, Ints]:
    """Return how many GPUs each node has, and how many of them no run touches."""
    if GPU not in room.resources:
        return np.zeros_like(room.stranded), np.zeros_like(room.stranded)
    row = room.resources.index(GPU)
    count = np.minimum(nodes.capacity[row], MOST_GPUS_LISTED)
    return count, np.minimum(room.free[row], count)
