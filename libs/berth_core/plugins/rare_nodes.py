"""The part of LeastStranded that keeps room on a fleet's few largest nodes for the jobs that fit nowhere else."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from berth_core.framework.node_table import Floats, Ints, Mask

Size = tuple[int, ...]  # Devices, CPU and memory.
NO_KINDS: Ints = np.zeros((4, 0), dtype=np.int64)
_MOST_KINDS = 64
_SIZES_KEPT = 4
_RARE_SUPPLY = 0.25  # Of the fleet's devices.
_HIGHEST_PRESSURE = 0.25
_NEARLY_ALL = 0.95  # Daemons take some of a node's CPU and memory.


class KeptRoom(NamedTuple):
    size: Size
    price: float  # In devices, for leaving a node without this much room.


def node_kinds(capacity: Ints) -> Ints:
    """Return a column for each size of node with devices: the size, and then the devices of all such nodes.

    If there are many sizes, neighbours count as the largest among them.
    """
    nodes = capacity[:, capacity[0] > 0]
    if not nodes.size:
        return NO_KINDS
    nodes = nodes[:, np.lexsort(nodes[::-1])]
    ends = np.flatnonzero(np.append(np.diff(nodes).any(axis=0), True))
    ends = ends[:: -math.ceil(len(ends) / _MOST_KINDS)][::-1]
    return np.vstack([nodes[:, ends], np.diff(nodes[0].cumsum()[ends], prepend=0)])


def rooms_to_keep(kinds: Ints, sizes: Sequence[Size], asked: Sequence[float], all_asked: float) -> list[KeptRoom]:
    """Price the sizes of job that few nodes can hold. `asked` has the devices that the jobs of each size asked for."""
    if kinds.shape[1] < 2:
        return []
    # The first job that needs the largest node may come when that is long taken, so one counts as seen.
    devices, *others = max(kinds[:-1].T.tolist())
    sizes, asked = [*sizes, (devices, *(int(_NEARLY_ALL * amount) for amount in others))], [*asked, devices]
    fits: Mask = np.logical_and.reduce(np.array(sizes).T[:, :, None] <= kinds[:-1, None])
    supplies: Floats = fits @ (kinds[-1] / kinds[-1].sum(dtype=float))
    # Sizes that differ a little, and so fit the same nodes, add up.
    alike: dict[tuple[int, bytes], list[int]] = {}
    for index in np.flatnonzero((supplies > 0) & (supplies < _RARE_SUPPLY)).tolist():
        alike.setdefault((sizes[index][0], fits[index].tobytes()), []).append(index)
    kept = []
    for group in alike.values():
        size = tuple(map(max, zip(*(sizes[index] for index in group), strict=True)))
        pressure = sum(asked[index] for index in group) / all_asked / supplies.item(group[0])
        kept.append(KeptRoom(size, size[0] * min(pressure, _HIGHEST_PRESSURE)))
    return sorted(kept, key=lambda room: -room.price)[:_SIZES_KEPT]
