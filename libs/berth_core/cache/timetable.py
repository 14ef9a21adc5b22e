"""When the holders that lend are to start, and what other jobs may use until then."""

from collections.abc import Iterable, Sequence, Set

import numpy as np

from berth_core.cache.ends import Timeline
from berth_core.cache.held_room import less_held, needs_of
from berth_core.cache.lent_gpus import GpuOutlook
from berth_core.framework.gpu_shares import plus, settle, share_rows
from berth_core.framework.lending import Lending
from berth_core.framework.node_table import Floats, Ints, Kept, Mask, Needs
from berth_core.model import WHOLE_GPU, Hold

# While runs with no limit are in a holder's way, only jobs this short borrow its room. It loses no more than that.
LONGEST_BLIND_LOAN_SECONDS = 3600


class Timetable:
    """For one set of holds. Where holders share a node, the older job is first, and the younger needs room for both."""

    def __init__(self, holds: Sequence[tuple[int, Hold]], resources: Sequence[str], node_count: int) -> None:
        self._resources = resources
        self.holder_ids = sorted({hold.holder_id for _, hold in holds})
        places = {holder_id: place for place, holder_id in enumerate(self.holder_ids)}
        self._places = {hold.job_id: places[hold.holder_id] for _, hold in holds}
        self.held = np.zeros(node_count, dtype=bool)
        self.held[[row for row, _ in holds]] = True
        self._rows = np.flatnonzero(self.held)
        self._columns = {row: column for column, row in enumerate(self._rows.tolist())}
        self._holds = [(self._columns[row], hold) for row, hold in holds]
        self._known_needs: dict[tuple[int, ...], Needs] = {}
        own = [self._needs_of([place]) for place in range(len(places))]
        self._needs = np.array([each.amounts for each in own])
        self._wanted = self._needs > 0
        if rows := share_rows(resources):
            self._wanted[:, rows.gpu] |= np.array([each.shares.any(axis=0) for each in own])
        self._present: Mask = np.logical_or.reduce(self._wanted, axis=1)
        self.counter = -1  # That of the cache when `update` was last called.

    def update(self, free: Ints, timeline: Timeline, counter: int) -> None:
        """Work out the start times from the actual room and the runs of the held nodes."""
        self.counter = counter
        self._timeline = timeline = self._on_columns(timeline)
        # Each node as it is now, and as it is after each end.
        nodes = np.concatenate([np.arange(len(self._rows)), timeline.rows])
        times = np.concatenate([np.full(len(self._rows), -np.inf), timeline.times])
        now = free[:, self._rows]
        room = np.hstack([now, plus(self._resources, now[:, timeline.rows], timeline.freed())])
        lacking = self._needs.cumsum(axis=0).take(nodes, axis=2) > room
        if rows := share_rows(self._resources):
            for place, own in enumerate(lacking):
                needs = self._needs_of(range(place + 1)).on(nodes)
                own[rows.gpu] = less_held(self._resources, room, needs)[rows.gpu] < 0
        holders, states = np.nonzero(~(lacking & self._wanted.take(nodes, axis=2)).any(axis=1))
        ready = np.full(self._present.shape, np.inf)
        np.minimum.at(ready, (holders, nodes[states]), times[states])
        self.starts: Floats = ready.max(axis=1)

    def lending(
        self, free: Ints, kept: Kept, now: float, holders: Set[int], staying: Timeline | None = None
    ) -> Lending | None:
        """Return what may be used beyond `free`, which hides all held room but that of these jobs.

        `staying` has the runs that are left, if `free` counts some as gone already.
        """
        own = sorted({self._places[job_id] for job_id in holders if job_id in self._places})
        if len(own) == len(self.holder_ids):
            return None
        timeline = self._timeline if staying is None else self._on_columns(staying)
        starts = np.where(self.starts < np.inf, np.maximum(self.starts, now), now + LONGEST_BLIND_LOAN_SECONDS)
        waits = np.where(self.starts < np.inf, starts - now, LONGEST_BLIND_LOAN_SECONDS)
        others = [place for place in range(len(starts)) if place not in own]
        due = np.where(self._present[others], starts[others, None], np.inf).min(axis=0)
        left, lent = free[:, self._rows], self._needs[others].sum(axis=0)
        spare = timeline.freed_by(due[timeline.rows], len(self._rows))
        if own:  # Younger holders' times allow for what is held for this one, so they do not stand in its way.
            lacking = self._needs[own].sum(axis=0) - left - spare
            spare += np.clip(lacking, 0, self._needs[own[-1] + 1 :].sum(axis=0))
        if rows := share_rows(self._resources):
            firm = [
                (self._columns[row], hold)
                for row, hold in kept.holds
                if row in self._columns and self._places.get(hold.job_id) not in others
            ]
            actual = left + kept.amounts[:, self._rows]
            room = less_held(self._resources, actual, needs_of(firm, self._resources, len(self._rows)))
            later = self._gpus_to_spare(GpuOutlook(self._resources, rows, room, timeline, due), own, others)
            shared = (room[rows.share + 1 :] < WHOLE_GPU).any(axis=0) | self._needs_of(range(len(starts))).shares.any(0)
            summed = left + spare
            summed[rows.gpu, shared], summed[rows.share :] = later[rows.gpu, shared], later[rows.share :]
            lent, spare = room - left, settle(self._resources, summed) - left
        lending = Lending(np.full(len(self.held), np.inf), np.zeros_like(free), np.zeros_like(free))
        lending.seconds[self._rows] = np.where(self._present[others], waits[others, None], np.inf).min(axis=0)
        lending.lent[:, self._rows] = lent
        lending.spare[:, self._rows] = spare
        return lending

    def _gpus_to_spare(self, outlook: GpuOutlook, own: Sequence[int], others: Sequence[int]) -> Ints:
        later = outlook.beside(self._needs_of(others))
        if own and (older := [place for place in others if place < own[-1]]) != others:
            holds = [(column, hold.shape) for column, hold in self._holds if self._places[hold.job_id] in own]
            barred = outlook.too_small(later, holds)
            later[:, barred] = outlook.beside(self._needs_of(older))[:, barred]
        return later

    def _needs_of(self, places: Iterable[int]) -> Needs:
        if (key := tuple(places)) not in self._known_needs:
            holds = [each for each in self._holds if self._places[each[1].job_id] in key]
            self._known_needs[key] = needs_of(holds, self._resources, len(self._rows))
        return self._known_needs[key]

    def _on_columns(self, timeline: Timeline) -> Timeline:
        return timeline._replace(rows=np.searchsorted(self._rows, timeline.rows))
