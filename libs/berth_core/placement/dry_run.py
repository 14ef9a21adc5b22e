"""Where a job or a gang would fit: now, or after preemption."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from berth_core.cache.what_if import Load, room_after, without
from berth_core.framework.fit import fits, request_matrix
from berth_core.framework.gpu_shares import settle
from berth_core.framework.lending import room_rows, start_times
from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.model import Shape
from berth_core.placement.gang_packing import Space, assignments, domains_of, is_valid_assignment
from berth_core.placement.inter_pod_rules import may_await_others
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.sampling import eligible_together
from berth_core.running_sums import sums_within

_TRIED_ONE_BY_ONE = 64  # Victims. Each try looks at every node.


class PendingJobs(NamedTuple):
    """A job, or the members of a gang, that room is sought for. The protos call it a Seeker."""

    shapes: Sequence[Shape]
    members: Sequence[int]  # Each job's index in `shapes`, by rank.
    topology_key: str = ""


class Room(NamedTuple):
    """Explained in the protos."""

    nodes: Sequence[str] = ()
    victims: Sequence[int] = ()
    shortfall: float = 0.0
    start_in: float = math.inf


class Victims(NamedTuple):
    runs: Load
    indexes: Ints  # For each run, its victim's place in the order of choice.

    def only(self, indexes: Sequence[int]) -> "Victims":
        chosen = np.isin(self.indexes, indexes)
        return Victims(self.runs.only(chosen), self.indexes[chosen])


class DryRun:
    """Answers for one job or gang. `nodes` is the cluster with others' holds, and without the runs that are leaving."""

    def __init__(self, pipeline: Pipeline, pending: PendingJobs, nodes: Nodes, barred: Collection[str] = ()) -> None:
        self._pipeline = pipeline
        self._shapes = pending.shapes
        self._members = np.array(pending.members, dtype=np.int64)
        self._nodes = nodes
        self._domains = domains_of(nodes, pending.topology_key)
        self._open: Mask | bool = ~nodes.attribute("name").map(barred.__contains__) if barred else True

    def now(self) -> Room:
        rows = next(self._assignments(self._nodes), None)
        return Room() if rows is None else Room(self._names(rows))

    def preempting(self, victims: Victims) -> Room:
        """Take the fewest victims from the front that make room, then spare all that the room does not need."""
        if (room := self.now()).nodes:
            return room
        room_only = not any(self._pipeline.looks_at_load(shape, self._nodes) for shape in self._shapes)
        order: list[int] = np.unique(victims.indexes).tolist()

        def view(stopped: Sequence[int]) -> Nodes:
            return without(self._nodes, victims.only(stopped).runs, room_only=room_only)

        def place(stopped: Sequence[int]) -> Ints | None:
            return next(self._assignments(view(stopped)), None)

        # Stopping more can take away a pod that the jobs must be near, or unbalance its spread.
        fickle = any(may_await_others(shape.rules) for shape in self._shapes)
        tried = range(1, _TRIED_ONE_BY_ONE + 1 if fickle else 1)
        if room_only and not fickle and len(self._members) == 1 and order:
            if (last := self._first_to_make_room(victims)) is None:
                return Room()
            length = order.index(last) + 1
            tried = range(length, length + 1)
        found = _shortest(len(order), lambda length: place(order[:length]), tried)
        if found is None:
            return Room()
        length, rows = found
        victims = victims.only(order[:length])
        if room_only:
            victims = victims.only(victims.indexes[np.isin(victims.runs.rows, rows)].tolist())
        needed = _needed(
            np.unique(victims.indexes).tolist(), lambda stopped: is_valid_assignment(self._space(view(stopped)), rows)
        )
        # Other nodes may do with only some of these.
        untried = needed[:] if 1 < len(needed) <= _TRIED_ONE_BY_ONE else []
        while untried:
            spared = untried.pop()
            fewer = [victim for victim in needed if victim != spared]
            if (elsewhere := place(fewer)) is not None:
                needed, rows, untried = fewer, elsewhere, fewer[:] if fickle else untried
        return Room(self._names(rows), needed)

    def _first_to_make_room(self, victims: Victims) -> int | None:
        """Return the first victim after which a node has room for a single job, from running sums on each node."""
        space = self._space(without(self._nodes, victims.runs, room_only=True))
        order = np.lexsort((victims.indexes, victims.runs.rows))
        rows, amounts = victims.runs.rows[order], victims.runs.amounts[:, order]
        freed = sums_within(rows, amounts)
        enough = space.eligible[self._members[0], rows] & fits(
            space.requests[:, self._members], room_after(self._nodes, rows, freed)
        )
        return int(victims.indexes[order][enough].min()) if enough.any() else None

    def _space(self, view: Nodes) -> Space:
        eligible, requests, rules = eligible_together(self._pipeline, self._shapes, view, {})
        free = view.free
        if times := start_times(view.lending):
            requests, _ = request_matrix(self._shapes, view.resources, times)
            free = settle(view.resources, room_rows(free, view.lending, times))
        return Space(self._members, requests, eligible & self._open, free, rules, self._domains, view.resources)

    def _assignments(self, view: Nodes, nearly_free: Floats | None = None) -> Iterator[Ints]:
        space = self._space(view)
        in_use = view.free - (self._nodes.free if nearly_free is None else self._nodes.free + nearly_free)
        asked = space.requests[: len(in_use), :, None]

        def nearness(columns: Ints, free: Ints) -> Floats:
            lacking = np.maximum(asked - (free[: len(in_use)] - in_use[:, columns])[:, None, :], 0) / np.maximum(
                asked, 1
            )
            lacking *= asked > 0
            scores: Floats = -lacking.max(axis=0) - lacking.mean(axis=0) / 1000
            return scores

        return assignments(space, nearness)

    def _names(self, rows: Ints) -> list[str]:
        names: list[str] = self._nodes.catalog.names[rows].tolist()
        return names


def _shortest(most: int, place: Callable[[int], Ints | None], one_by_one: range) -> tuple[int, Ints] | None:
    """Return the least length up to `most` that gives an assignment, with that assignment.

    None below `one_by_one` gives one. Those past it are searched by halves.
    """
    low = min(one_by_one.stop - 1, most)
    for length in range(one_by_one.start, low + 1):
        if (rows := place(length)) is not None:
            return length, rows
    if low == most or (best := place(most)) is None:
        return None
    while most - low > 1:
        middle = (low + most) // 2
        if (rows := place(middle)) is None:
            low = middle
        else:
            most, best = middle, rows
    return most, best


def _needed(victims: list[int], is_enough: Callable[[list[int]], bool]) -> list[int]:
    """Spare victims in ever smaller groups, the last choices first."""
    groups = [victims]
    while groups:
        group = groups.pop()
        spared = set(group)
        if is_enough(rest := [victim for victim in victims if victim not in spared]):
            victims = rest
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return victims
