"""Which shared GPUs of held nodes are open to the jobs that would still run when a holder is to start."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from berth_core.cache.ends import Timeline
from berth_core.cache.held_room import less_held
from berth_core.framework.fit import request_matrix
from berth_core.framework.gpu_shares import ShareRows, plus, settle, take_each
from berth_core.framework.node_table import Floats, Ints, Mask, Needs
from berth_core.model import WHOLE_GPU, Shape


class GpuOutlook(NamedTuple):
    resources: Sequence[str]
    rows: ShareRows
    room: Ints  # What there is now, less the holds that lend nothing.
    timeline: Timeline
    due: Floats  # When a holder is to start on each node.

    def beside(self, needs: Needs) -> Ints:
        """Return the room that holders leave at that time. If they still wait then, only some devices are closed."""
        then = self._room_at(self.due[self.timeline.rows])
        left, gpu, slots = less_held(self.resources, then, needs), self.rows.gpu, slice(self.rows.share + 1, None)
        # Which devices would do for a share together with other holds is a packing problem, so there all stay closed.
        sharers = (needs.shares > 0).sum(axis=0)
        simple = (sharers == 0) | ((sharers == 1) & (needs.amounts[gpu] == 0))
        short = (left[gpu] < 0) & simple & (then[gpu] >= 0) & (then[slots] < WHOLE_GPU).any(axis=0)
        if short.any():
            wanted = np.where(sharers, needs.shares.sum(axis=0), WHOLE_GPU)
            awaited = self._turns(then[slots] < WHOLE_GPU, wanted) < -left[gpu]
            left[slots, short] = np.where(awaited, 0, then[slots])[:, short]
            left[gpu, short] = 0
        return settle(self.resources, left)

    def too_small(self, later: Ints, pods: Sequence[tuple[int, Shape]]) -> Mask:
        """Say on which nodes these pods would find too few devices, now or in the `later` room."""
        rows, nodes = self.rows, np.array([node for node, _ in pods], dtype=np.int64)
        requests, both = request_matrix([shape for _, shape in pods], self.resources)[0], np.vstack([self.room, later])
        take_each(self.resources, both, nodes, np.vstack([requests, requests]))
        asking = np.zeros(len(self.due), dtype=bool)
        asking[nodes[requests[[rows.gpu, rows.share]].any(axis=0)]] = True
        lacking: Mask = asking & (both[rows.gpu :: rows.size] < 0).any(axis=0)
        return lacking

    def _room_at(self, time: Floats | float) -> Ints:
        return plus(self.resources, self.room, self.timeline.freed_by(time, len(self.due)))

    def _turns(self, shared: Mask, wanted: Ints) -> Floats:
        """Return how many of its node's devices in use will have the wanted room before each of the `shared` slots.

        Slots that never will go by what stays on them for ever. Loans do not change that, so the choice is steady.
        """
        timeline, first = self.timeline, self.rows.share + 1
        slots, runs = np.nonzero(self.room[first:, timeline.rows] + timeline.freed()[first:] >= wanted[timeline.rows])
        ready = np.full(shared.shape, np.inf)
        np.minimum.at(ready, (slots, timeline.rows[runs]), timeline.times[runs])
        order = np.lexsort((-self._room_at(np.inf)[first:], ready, ~shared), axis=0)
        turns = order.argsort(axis=0).astype(np.float64)
        wholes = timeline.amounts[self.rows.gpu] * (timeline.times > self.due[timeline.rows])
        np.add.at(turns.T, timeline.rows, (wholes * (timeline.times <= ready[:, timeline.rows])).T)
        return np.where(shared, turns, np.inf)
