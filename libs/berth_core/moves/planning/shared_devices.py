"""The GPUs of a snapshot in which some are shared, where room is no plain sum.

A plan names nodes. The agent picks a share's device when it arrives, which is after the node's own work has left, and
in no fixed order among the others that come.
"""

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from berth_core.framework.gpu_shares import ShareRows, plus, remainders, take_listed
from berth_core.framework.node_table import Ints
from berth_core.model import WHOLE_GPU

_MOST_STATES = 2000  # Of one node. Past that, its arrivals count as not sure to fit.


class SharedDevices:
    def __init__(self, resources: Sequence[str], rows: ShareRows, free: Ints) -> None:
        """`free` has no regard to holds."""
        self.rows = rows
        self._resources = resources
        self._vacated = free  # With the departures, and none of the arrivals.
        self._arrivals: dict[int, list[list[int]]] = {}

    def leave(self, row: int, amounts: Ints) -> None:
        """Give back what a run has in its slot, or with negative amounts take it again."""
        self._vacated[:, row] = plus(self._resources, self._vacated[:, row], amounts)

    def arrivals(self, row: int) -> list[list[int]]:
        """Return the requests of what comes to a node, as a list to change."""
        return self._arrivals.setdefault(row, [])

    def room(self, row: int, held: Iterable[list[int]] = (), freed: Ints | None = None) -> Ints:
        """Return what a node has free after its arrivals and these holds, if `freed` has left it too."""
        vacated = self._vacated[:, row]
        column = (vacated if freed is None else plus(self._resources, vacated, freed)).tolist()
        for asked in (*self.arrivals(row), *held):
            take_listed(self.rows, column, asked)
        return np.array(column, dtype=np.int64)

    def is_sure(self, row: int, held: Sequence[list[int]], newcomers: Sequence[list[int]] = ()) -> bool:
        """Say whether the shares among a node's arrivals and holds fit in any order."""
        gpu, share, _ = self.rows
        moving = [*self.arrivals(row), *newcomers]
        sizes = tuple(sorted(asked[share] for asked in (*moving, *held) if asked[share]))
        if not sizes or not any(asked[gpu] or asked[share] for asked in moving):
            return True
        untouched = self._vacated.item(gpu, row) - sum(asked[gpu] for asked in (*moving, *held))
        devices = [
            *remainders(self._resources, self._vacated[:, row]).tolist(),
            *[WHOLE_GPU] * min(untouched, len(sizes)),
        ]
        return untouched >= 0 and _fit_in_any_order(tuple(sorted(devices)), sizes)


@functools.lru_cache(maxsize=4096)
def _fit_in_any_order(devices: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """Both are sorted, so the first device that is enough is the one that the agent picks."""
    unseen, seen = [(devices, sizes)], set()
    while unseen:
        devices, sizes = unseen.pop()
        if max(sizes, default=0) > max(devices, default=0):
            return False
        # To shut a share out, the others must leave less than its size on every device.
        if all(sum(max(free - size + 1, 0) for free in devices) > sum(sizes) - size for size in set(sizes)):
            continue
        for size in set(sizes):
            at, turn = next(at for at, free in enumerate(devices) if free >= size), sizes.index(size)
            left = tuple(sorted([*devices[:at], devices[at] - size, *devices[at + 1 :]]))
            if (state := (left, sizes[:turn] + sizes[turn + 1 :])) not in seen:
                seen.add(state)
                unseen.append(state)
        if len(seen) > _MOST_STATES:
            return False
    return True
