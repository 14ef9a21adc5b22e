"""A private copy of a cluster, on which moves are tried and taken back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from berth_core.cache.what_if import Load, keeping, kept_by
from berth_core.framework.fit import MAX_COLUMN_AMOUNT, fits, request_matrix
from berth_core.framework.gpu_shares import (
    fractional_requests,
    fractional_room,
    in_slots,
    real_resources,
    remainders,
    share_rows,
)
from berth_core.framework.node_table import Catalog, Floats, Ints, Mask, Nodes
from berth_core.framework.residents import Residents
from berth_core.model import NO_SLOT, PODS, WHOLE_GPU, Hold, Shape
from berth_core.moves.planning.shared_devices import SharedDevices
from berth_core.placement.pipeline import Pipeline


@dataclass(frozen=True, slots=True, eq=False)
class Occupant:
    """A run or a pod that holds room on a node."""

    uid: str
    row: int
    charged: Shape  # As the node counts it, which may lack the rules that only matter to placing it.
    shape: Shape  # As it would be placed.
    workload: str = ""
    fixed: str = ""  # Why it may not be moved.
    part_of_node: bool = False  # Its node counts as empty with it.
    gpu_slot: int = NO_SLOT


# An occupant, and its target's index.
Step = tuple[Occupant, int]


class ClusterSnapshot:
    """`nodes` is the cluster with its holds, and without what is leaving. Nothing that changes is shared with it."""

    def __init__(
        self,
        nodes: Nodes,
        occupants: Sequence[Occupant],
        pipeline_of: Callable[[str], Pipeline],
        barred: Collection[str] = (),
        barred_for: Mapping[Shape, Collection[str]] | None = None,
    ) -> None:
        self._residents = Residents(nodes.residents)
        self.nodes = replace(
            nodes,
            catalog=Catalog(nodes.catalog.nodes, nodes.catalog.default_pool),
            free=nodes.free.copy(),
            residents=self._residents,
            choosy=self._residents.choosy,
            unbound={rules: set(names) for rules, names in nodes.unbound.items()},
        )
        self.pipeline_of = pipeline_of
        self.names = [node.name for node in nodes.catalog.nodes]
        self._open = ~self.mask(barred)
        self._open_to = {shape: ~self.mask(names) for shape, names in (barred_for or {}).items()}
        self.occupants = occupants
        self.steps: list[Step] = []
        self.looks = 0  # How often the nodes were scanned, by which searches are bounded.
        self.on_look: Callable[[], None] = lambda: None  # May raise, to end the search.

        self._amounts: dict[Shape, tuple[Ints, bool]] = {}
        self._undo: list[Callable[[], object]] = []
        self._senders: dict[int, list[int]] = {}  # By target, the sources of the steps.
        self._moved: set[Occupant] = set()
        movable = [each for each in occupants if not each.fixed]
        self._movable: dict[int, list[Occupant]] = {}
        for each in movable:
            self._movable.setdefault(each.row, []).append(each)
        load = Load.of([(each.row, each.charged) for each in movable], nodes.resources)
        places, asked = load.rows, np.hstack([nodes.free[:, :0], *map(self.amounts, load.shapes)])[:, load.kinds]
        # What has not moved yet and could, and the most that one move could free of each resource.
        self.movable_room, self.largest = np.zeros_like(nodes.free), np.zeros_like(nodes.free)
        np.add.at(self.movable_room.T, places, in_slots(nodes.resources, asked, [each.gpu_slot for each in movable]).T)
        np.maximum.at(self.largest.T, places, asked.T)
        self._shared: SharedDevices | None = None
        if rows := share_rows(nodes.resources):
            self._shared = SharedDevices(nodes.resources, rows, self._without_holds().free)
            self._set_holds(self.holds())  # Their amounts change with the devices, so they must be its own.
            whole, part = self.largest[rows.gpu], self.largest[rows.share]
            part[whole > 0] = WHOLE_GPU
            np.maximum(whole, part > 0, out=whole)
        sized = np.array([resource != PODS for resource in real_resources(nodes.resources)])
        capacity = nodes.capacity[: len(sized)]
        self._per_capacity = np.where(capacity > 0, 1 / np.maximum(capacity, 1), 0) * sized[:, None]

    def mask(self, names: Iterable[str]) -> Mask:
        wanted = set(names)
        return np.array([name in wanted for name in self.names], dtype=bool)

    def movable_on(self, row: int) -> list[Occupant]:
        return [each for each in self._movable.get(row, ()) if each not in self._moved]

    def amounts(self, shape: Shape) -> Ints:
        """Return the requests as one column."""
        return self._request(shape)[0]

    def share(self, occupant: Occupant) -> float:
        """Return the sum of the parts that it takes of its node's resources."""
        asked = fractional_requests(self.nodes.resources, self.amounts(occupant.charged))
        return float(asked[:, 0] @ self._per_capacity[:, occupant.row])

    def room_without(self, occupants: Sequence[Occupant], row: int) -> Ints:
        """Return as one column what a node would have free if these left it."""
        freed = sum(map(self._occupied, occupants), np.zeros(len(self.nodes.resources), dtype=np.int64))
        room = self._shared.room(row, self._held(row), freed) if self._shared else self.nodes.free[:, row] + freed
        return room[:, None]

    def is_sure(self, row: int, *newcomers: Shape) -> bool:
        """Say whether the shares of GPUs that go to a node fit it in whatever order they come."""
        if self._shared is None:
            return True
        return self._shared.is_sure(row, self._held(row), [self.amounts(each)[:, 0].tolist() for each in newcomers])

    def looks_at_load(self, shape: Shape) -> bool:
        return self.pipeline_of(shape.rules.pool).looks_at_load(shape, self.nodes)

    def open_to(self, shape: Shape) -> Mask:
        return self._open & self._open_to.get(shape, True)

    def passing(self, shape: Shape, nodes: Nodes | None = None) -> Mask:
        """Return the open nodes that pass every filter but that of room."""
        self.looks += 1
        self.on_look()
        passing = self.open_to(shape) & self._request(shape)[1]
        allowed = self.pipeline_of(shape.rules.pool).allowed(shape, self.nodes if nodes is None else nodes)
        return passing if allowed is None else passing & allowed

    def eligible(self, shape: Shape) -> Mask:
        return self.passing(shape) & fits(self.amounts(shape), self.nodes.free)

    def best(self, shape: Shape, among: Mask) -> int:
        """Return the node that the job's preferences favour and that it fills most, so that large gaps stay whole."""
        rows, resources, asked = np.flatnonzero(among), self.nodes.resources, self.amounts(shape)
        free = self.nodes.free[:, rows]
        after = fractional_room(resources, free) - fractional_requests(resources, asked)
        left: Floats = (after * self._per_capacity[:, rows]).sum(axis=0)
        if self._shared and (part := asked.item(self._shared.rows.share, 0)):  # An untouched GPU is such a gap.
            left += len(after) * (remainders(resources, free).max(axis=0) < part)
        liking = self.pipeline_of(shape.rules.pool).fixed_scores(shape, self.nodes, among)
        return int(rows[np.argmax(liking - 100 * left / len(after))])

    def upstream(self, row: int) -> list[int]:
        """Return this node and those whose steps lead to it. A move from it to any of them would close a ring."""
        found, seen = [row], {row}
        for each in found:
            found += (fresh := [sender for sender in dict.fromkeys(self._senders.get(each, ())) if sender not in seen])
            seen.update(fresh)
        return found

    def has_received(self, row: int) -> bool:
        return bool(self._senders.get(row))

    def lift(self, occupant: Occupant) -> None:
        self._vacate(occupant, 1)
        self._undo.append(partial(self._vacate, occupant, -1))

    def put(self, occupant: Occupant, row: int) -> None:
        """Make a step of an occupant that has been lifted."""
        freed = self._occupied(occupant)
        self._receive(occupant.shape, row, 1)
        self.steps.append((occupant, row))
        self._moved.add(occupant)
        self._senders.setdefault(row, []).append(occupant.row)
        self.movable_room[:, occupant.row] -= freed

        def undo() -> None:
            self._receive(occupant.shape, row, -1)
            self.steps.pop()
            self._moved.remove(occupant)
            self._senders[row].pop()
            self.movable_room[:, occupant.row] += freed

        self._undo.append(undo)

    def hold(self, hold: Hold, row: int) -> None:
        self.replace_holds([*self.holds(), (row, hold)])

    def replace_holds(self, holds: Sequence[tuple[int, Hold]]) -> None:
        self._undo.append(partial(self._set_holds, self.holds()))
        self._set_holds(holds)

    def holds(self) -> Sequence[tuple[int, Hold]]:
        return self.nodes.kept.holds if self.nodes.kept else ()

    def with_holds(self, holds: Sequence[tuple[int, Hold]]) -> Nodes:
        """Return a view with these in place of the holds that there are."""
        nodes = self._without_holds()
        return keeping(nodes, kept_by(holds, nodes.resources, len(nodes)))

    def mark(self) -> int:
        return len(self._undo)

    def take_back(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    @contextmanager
    def what_if(self) -> Iterator[None]:
        """Take back all that the block does."""
        mark = self.mark()
        yield
        self.take_back(mark)

    def _without_holds(self) -> Nodes:
        nodes = self.nodes
        return replace(nodes, free=nodes.free + (nodes.kept.amounts if nodes.kept else 0), kept=None)

    def _held(self, row: int) -> list[list[int]]:
        return [self.amounts(hold.shape)[:, 0].tolist() for at, hold in self.holds() if at == row]

    def _set_holds(self, holds: Sequence[tuple[int, Hold]]) -> None:
        self.nodes = self.with_holds(holds)

    def _request(self, shape: Shape) -> tuple[Ints, bool]:
        """Also say whether the cluster knows all of the resources."""
        if (found := self._amounts.get(shape)) is None:
            requests, unlisted = request_matrix([shape], self.nodes.resources)
            found = self._amounts[shape] = np.minimum(requests, MAX_COLUMN_AMOUNT), not unlisted
        return found

    def _occupied(self, occupant: Occupant) -> Ints:
        return in_slots(self.nodes.resources, self.amounts(occupant.charged), [occupant.gpu_slot])[:, 0]

    def _vacate(self, occupant: Occupant, sign: int) -> None:
        row, amounts = occupant.row, sign * self._occupied(occupant)
        self._residents.add(occupant.charged.rules, {row: -sign})
        if self._shared:
            self._shared.leave(row, amounts)
            self._follow(self._shared, row)
        else:
            self.nodes.free[:, row] += amounts

    def _receive(self, shape: Shape, row: int, sign: int) -> None:
        """With -1, take back the node's latest arrival."""
        self._residents.add(shape.rules, {row: sign})
        if self._shared:
            if sign > 0:
                self._shared.arrivals(row).append(self.amounts(shape)[:, 0].tolist())
            else:
                self._shared.arrivals(row).pop()
            self._follow(self._shared, row)
        else:
            self.nodes.free[:, row] -= sign * self.amounts(shape)[:, 0]

    def _follow(self, shared: SharedDevices, row: int) -> None:
        self.nodes.free[:, row] = free = shared.room(row, self._held(row))
        if self.nodes.kept:
            self.nodes.kept.amounts[:, row] = shared.room(row) - free
