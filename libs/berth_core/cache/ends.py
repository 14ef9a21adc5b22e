"""When the runs that have a time limit give their room back."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from berth_core.cache.what_if import Load
from berth_core.framework.node_table import Floats, Ints, Mask
from berth_core.model import Shape
from berth_core.running_sums import sums_within


class Timeline(NamedTuple):
    """Runs in the order of their nodes, and on each node in the order of their ends."""

    rows: Ints
    times: Floats
    amounts: Ints  # Shape (resources, runs).

    def freed(self) -> Ints:
        """Return what each run's node has got back once that run has ended."""
        return sums_within(self.rows, self.amounts)

    def freed_by(self, time: Floats | float, node_count: int) -> Ints:
        """Return what each node has got back by one time, or by a time for each run."""
        totals, over = np.zeros((len(self.amounts), node_count), dtype=np.int64), self.times <= time
        np.add.at(totals.T, self.rows[over], self.amounts.T[over])
        return totals


class Ends:
    """Runs are put in columns only when a timeline is asked for, so a cluster with no hold keeps just the times."""

    def __init__(self) -> None:
        self.times: dict[str, float] = {}  # By the resident's key.
        self.lay_out(0)

    def lay_out(self, resource_count: int) -> None:
        self._unlisted = set(self.times)
        self._slots: dict[str, int] = {}
        self._vacant: list[int] = []
        self._rows = np.zeros(0, dtype=np.int64)
        self._times = np.zeros(0)  # Infinity in a vacant slot.
        self._amounts = np.zeros((resource_count, 0), dtype=np.int64)

    def put(self, key: str, time: float) -> None:
        self.times[key] = time
        if (slot := self._slots.get(key)) is None:
            self._unlisted.add(key)
        else:
            self._times[slot] = time

    def remove(self, key: str) -> None:
        if self.times.pop(key, None) is not None:
            self._unlisted.discard(key)
            if (slot := self._slots.pop(key, None)) is not None:
                self._times[slot] = np.inf
                self._vacant.append(slot)

    def rename(self, old: str, new: str) -> None:
        if (time := self.times.get(old)) is not None:
            self.remove(old)
            self.put(new, time)

    def timeline(
        self,
        locate: Callable[[Iterable[str]], dict[str, tuple[int, Shape]]],
        resources: Sequence[str],
        among: Mask,
        but: Iterable[str],
    ) -> Timeline:
        if self._unlisted:
            self._list(locate(self._unlisted), resources)
            self._unlisted = set()
        wanted = self._times < np.inf
        wanted[[self._slots[key] for key in but if key in self._slots]] = False
        slots = np.flatnonzero(wanted)
        slots = slots[among[self._rows[slots]]]
        slots = slots[np.lexsort((self._times[slots], self._rows[slots]))]
        return Timeline(self._rows[slots], self._times[slots], self._amounts[:, slots])

    def _list(self, runs: dict[str, tuple[int, Shape]], resources: Sequence[str]) -> None:
        if len(runs) > len(self._vacant):
            size = len(self._times)
            more = max(len(runs), size)
            self._vacant += range(size, size + more)
            self._rows = np.pad(self._rows, (0, more))
            self._times = np.pad(self._times, (0, more), constant_values=np.inf)
            self._amounts = np.pad(self._amounts, ((0, 0), (0, more)))
        slots, load = [self._vacant.pop() for _ in runs], Load.of(list(runs.values()), resources)
        self._slots.update(zip(runs, slots, strict=True))
        self._rows[slots], self._amounts[:, slots] = load.rows, load.amounts
        self._times[slots] = [self.times[key] for key in runs]
