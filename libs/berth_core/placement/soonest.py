"""The nodes on which a job or a gang could start first, going by the time limits of the runs."""

import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from berth_core.cache.ends import Timeline
from berth_core.cache.node_cache import NodeCache
from berth_core.cache.what_if import Load, keeping, kept_by, room_after, with_only, without
from berth_core.framework.fit import count_slots
from berth_core.framework.gpu_shares import settle, share_rows
from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.framework.topology_domains import NO_DOMAIN
from berth_core.model import WHOLE_GPU, Hold
from berth_core.placement.dry_run import DryRun, PendingJobs, Room
from berth_core.placement.gang_packing import Space, assignments
from berth_core.placement.pipeline import Pipeline
from berth_core.running_sums import sums_within

_AS_SOON_SECONDS = 0.1
_DOMAINS_COMPARED = 4


class Outlook(NamedTuple):
    """What time limits say of the room to come."""

    now: float
    nodes: Nodes  # With only the holds that come before this job's.
    timeline: Callable[[Mask], Timeline]  # Of some nodes.
    held: Mask  # The nodes that are kept for the jobs now.


def soonest_room(
    cache: NodeCache,
    pipeline: Pipeline,
    pending: PendingJobs,
    job_ids: Sequence[int],
    now: float,
    *,
    emptied: Nodes | None = None,
    leaving: Collection[str] = (),
    barred: Collection[str] = (),
    newer: Sequence[Hold] = (),
) -> Room:
    """Answer SOONEST. `emptied` is the cluster with only the pods that never leave, if it has any.

    The cache must have been told to `expect` the shapes.
    """
    nodes, kept = cache.actual(now), cache.kept(set(job_ids), newer)
    if emptied is None:
        emptied = with_only(nodes, Load.of([], nodes.resources))
    if leaving:
        nodes = without(nodes, Load.of(list(cache.locate(leaving).values()), nodes.resources))
    before = view = keeping(nodes, kept)
    first = min(job_ids, default=0)
    # As in the timetable, a younger job's hold does not put this one's start off.
    earlier = [(row, each) for row, each in kept.holds if not each.lends or each.holder_id <= first] if kept else []
    if kept and len(earlier) < len(kept.holds):
        before = keeping(nodes, kept_by(earlier, nodes.resources, len(nodes)))
    held = np.zeros(len(nodes), dtype=bool)
    held[cache.held_rows(job_ids)] = True
    outlook = Outlook(now, before, lambda among: cache.timeline(among, leaving), held)
    return StartSearch(pipeline, pending, view, barred).soonest(keeping(emptied, kept), outlook)


def soonest_cluster(rooms: Mapping[str, Room], here: str) -> str | None:
    """Return the cluster whose room is ready first, or else lacks least. `here` has the hold now, and wins a tie."""
    found = {name: room for name, room in rooms.items() if room.nodes}
    if not found:
        return None
    best = min(found, key=lambda name: (found[name].start_in, found[name].shortfall, name != here))
    # Agents answer at slightly different moments, which must not move a hold back and forth.
    is_as_soon = here in found and 0 < found[here].start_in - found[best].start_in < _AS_SOON_SECONDS
    return here if is_as_soon else best


class StartSearch(DryRun):
    def soonest(self, emptied: Nodes, outlook: Outlook | None = None) -> Room:
        """Return the nodes with the earliest start time, among those that would hold the jobs in `emptied`.

        If none has a start time, return those that lack least now.
        """
        plain = len(self._shapes) == 1 and not self._pipeline.looks_at_load(self._shapes[0], self._nodes)
        if not (plain and outlook) and (room := self.now()).nodes:
            return room._replace(start_in=0.0)
        # The pods that it must be near may be runs, too.
        views = [emptied, replace(self._nodes, free=emptied.free)]
        for view in views if any(shape.rules.pod_affinity for shape in self._shapes) else views[:1]:
            space = self._space(view)
            if outlook and (first := _first_start(space, outlook)):
                start, rows = first
                shortfall = self._shortfall(space.taken(rows))
                return Room(self._names(rows), shortfall=shortfall, start_in=max(start - outlook.now, 0.0))
            found = islice(self._assignments(view, _nearly_free(outlook)), _DOMAINS_COMPARED)
            if rooms := [Room(self._names(rows), shortfall=self._shortfall(space.taken(rows))) for rows in found]:
                return min(rooms, key=lambda room: room.shortfall)
        return Room()

    def _shortfall(self, taken: Ints) -> float:
        lacking = np.maximum(taken - np.maximum(self._nodes.free, 0), 0).sum(axis=1, dtype=float)
        return float((lacking / np.maximum(taken.sum(axis=1, dtype=float), 1)).max())


def _nearly_free(outlook: Outlook | None) -> Floats | None:
    """Return, as room, the part of each node's emptiest shared GPU that is not taken for ever."""
    if outlook is None or not (rows := share_rows(outlook.nodes.resources)):
        return None
    slots = outlook.nodes.free[rows.share + 1 :]
    shared = slots < WHOLE_GPU
    freed = outlook.timeline(np.logical_or.reduce(shared)).freed_by(np.inf, len(outlook.nodes))[rows.share + 1 :]
    room = np.zeros(outlook.nodes.free.shape)
    room[rows.gpu] = ((slots + freed) * shared).max(axis=0) / (WHOLE_GPU + 1)
    return room


def _first_start(space: Space, outlook: Outlook) -> tuple[float, Ints] | None:
    """Return the earliest moment at which runs' ends leave room, and the nodes. `space` has the most there could be.

    Of the nodes that are ready by then, those that are busy longest are taken, so that idle ones stay open to all.
    """
    usable = space.eligible.any(axis=0) & (space.domains != NO_DOMAIN)
    timeline = outlook.timeline(usable)
    if len(space.eligible) == 1 and not space.rules:
        return _first_start_of_equals(space, outlook, timeline, usable)

    def place(time: float) -> Ints | None:
        last, over = np.zeros(len(usable)), timeline.times <= time
        np.maximum.at(last, timeline.rows[over], np.searchsorted(times, timeline.times[over]))
        merit = np.tile(last + outlook.held / 2, (len(space.eligible), 1))
        free = room_after(outlook.nodes, np.arange(len(usable)), timeline.freed_by(time, len(usable)))
        summed = slice(shares.share if (shares := share_rows(space.resources)) else None)
        np.minimum(free[summed], space.free[summed], out=free[summed])
        settle(space.resources, free)
        return next(assignments(replace(space, free=free), lambda columns, _: merit[:, columns]), None)

    times = np.unique(np.append(timeline.times, -np.inf))
    if place(times[-1]) is None:
        return None
    start = times.item(bisect.bisect_left(times, True, hi=len(times) - 1, key=lambda time: place(time) is not None))
    rows = place(start)
    return None if rows is None else (start, rows)


def _first_start_of_equals(
    space: Space, outlook: Outlook, timeline: Timeline, usable: Mask
) -> tuple[float, Ints] | None:
    """Count the slots that each node has now and that each end adds, with no search."""
    wanted, idle = len(space.members), np.flatnonzero(usable)
    rows = np.concatenate([idle, timeline.rows])
    times = np.concatenate([np.full(len(idle), -np.inf), timeline.times])
    free = np.hstack([outlook.nodes.free[:, idle], room_after(outlook.nodes, timeline.rows, timeline.freed())])
    if share_rows(space.resources):  # The two tables may give a device different numbers.
        slots = np.minimum(space.slots(rows, free), space.slots(rows, space.free[:, rows]))[0]
    else:
        slots = count_slots(space.requests, np.minimum(free, space.free[:, rows]), wanted)[0]
    order = np.argsort(rows, kind="stable")
    rows, times, slots = rows[order], times[order], slots[order]
    slots[1:] -= slots[:-1] * (rows[1:] == rows[:-1])
    gains = np.flatnonzero(slots > 0)
    gains = gains[np.lexsort((times[gains], space.domains[rows[gains]]))]
    rows, times, slots = rows[gains], times[gains], slots[gains]
    domains = space.domains[rows]
    enough = np.flatnonzero(sums_within(domains, slots) >= wanted)
    if not len(enough):
        return None
    start = times[enough].min()
    tied = domains[enough[times[enough] == start]]
    own = tied[np.isin(tied, space.domains[outlook.held])] if tied[0] != tied[-1] else tied
    ready = np.flatnonzero((domains == (own if len(own) else tied)[0]) & (times <= start))
    ready = ready[np.lexsort((~outlook.held[rows[ready]], -times[ready]))][:wanted]
    taken = np.diff(np.minimum(slots[ready].cumsum(), wanted), prepend=0)
    return float(start), np.sort(np.repeat(rows[ready], taken))
