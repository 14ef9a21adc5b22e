"""When the holders that lend are to start, and what other jobs may use until then."""

from collections.abc import Sequence, Set

import numpy as np

from berth_core.cache.ends import Timeline
from berth_core.cache.what_if import Load
from berth_core.framework.lending import Lending
from berth_core.framework.node_table import Floats, Ints
from berth_core.model import Hold

# While runs with no limit are in a holder's way, only jobs this short borrow its room. It loses no more than that.
LONGEST_BLIND_LOAN_SECONDS = 3600


class Timetable:
    """For one set of holds. Where holders share a node, the older job is first, and the younger needs room for both."""

    def __init__(self, holds: Sequence[tuple[int, Hold]], resources: Sequence[str], node_count: int) -> None:
        load = Load.of([(row, hold.shape) for row, hold in holds], resources)
        self.holder_ids = sorted({hold.holder_id for _, hold in holds})
        places = {holder_id: place for place, holder_id in enumerate(self.holder_ids)}
        self._places = {hold.job_id: places[hold.holder_id] for _, hold in holds}
        self.held = np.zeros(node_count, dtype=bool)
        self.held[load.rows] = True
        self._rows = np.flatnonzero(self.held)
        self._needs = np.zeros((len(places), len(resources), len(self._rows)), dtype=np.int64)
        owners = np.array([places[hold.holder_id] for _, hold in holds])
        np.add.at(self._needs.swapaxes(1, 2), (owners, np.searchsorted(self._rows, load.rows)), load.amounts.T)
        self._present = self._needs.any(axis=1)
        self.counter = -1  # That of the cache when `update` was last called.

    def update(self, free: Ints, timeline: Timeline, counter: int) -> None:
        """Work out the start times from the actual room and the runs of the held nodes."""
        self.counter = counter
        self._timeline = timeline = timeline._replace(rows=np.searchsorted(self._rows, timeline.rows))
        lacking = np.where(self._needs > 0, self._needs.cumsum(axis=0) - free[:, self._rows], 0)
        ready = np.where((lacking <= 0).all(axis=1), -np.inf, np.inf)
        holders, runs = np.nonzero((timeline.freed() >= lacking[:, :, timeline.rows]).all(axis=1))
        np.minimum.at(ready, (holders, timeline.rows[runs]), timeline.times[runs])
        self.starts: Floats = ready.max(axis=1)

    def lending(self, free: Ints, now: float, holders: Set[int]) -> Lending | None:
        """Return what may be used beyond `free`, which hides all held room but that of these jobs."""
        own = sorted({self._places[job_id] for job_id in holders if job_id in self._places})
        if len(own) == len(self.holder_ids):
            return None
        starts = np.where(self.starts < np.inf, np.maximum(self.starts, now), now + LONGEST_BLIND_LOAN_SECONDS)
        waits = np.where(self.starts < np.inf, starts - now, LONGEST_BLIND_LOAN_SECONDS)
        others = np.ones(len(starts), dtype=bool)
        others[own] = False
        present = self._present & others[:, None]
        due = np.where(present, starts[:, None], np.inf).min(axis=0)
        spare = self._timeline.freed_by(due[self._timeline.rows], len(self._rows))
        if own:  # Younger holders' times allow for what is held for this one, so they do not stand in its way.
            lacking = self._needs[own].sum(axis=0) - free[:, self._rows] - spare
            spare += np.clip(lacking, 0, self._needs[own[-1] + 1 :].sum(axis=0))
        lending = Lending(np.full(len(self.held), np.inf), np.zeros_like(free), np.zeros_like(free))
        lending.seconds[self._rows] = np.where(present, waits[:, None], np.inf).min(axis=0)
        lending.lent[:, self._rows] = self._needs[others].sum(axis=0)
        lending.spare[:, self._rows] = spare
        return lending
