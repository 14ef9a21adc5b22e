"""A private copy of a cluster, on which moves are tried and taken back."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from berth_core.cache.what_if import Load, keeping, kept_by
from berth_core.framework.fit import MAX_COLUMN_AMOUNT, fits, request_matrix
from berth_core.framework.node_table import Catalog, Floats, Ints, Mask, Nodes
from berth_core.framework.residents import Residents
from berth_core.model import PODS, Hold, Shape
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
        self.movable_room = load.per_node(len(nodes))  # What has not moved yet and could.
        self.largest = np.zeros_like(self.movable_room)  # The most that one move could free of each resource.
        for largest, amounts in zip(self.largest, load.amounts, strict=True):
            np.maximum.at(largest, load.rows, amounts)
        sized = np.array([resource != PODS for resource in nodes.resources])
        self._per_capacity = np.where(nodes.capacity > 0, 1 / np.maximum(nodes.capacity, 1), 0) * sized[:, None]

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
        return float(self.amounts(occupant.charged)[:, 0] @ self._per_capacity[:, occupant.row])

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
        rows = np.flatnonzero(among)
        left: Floats = ((self.nodes.free[:, rows] - self.amounts(shape)) * self._per_capacity[:, rows]).sum(axis=0)
        liking = self.pipeline_of(shape.rules.pool).fixed_scores(shape, self.nodes, among)
        return int(rows[np.argmax(liking - 100 * left / len(self.nodes.resources))])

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
        self._charge(occupant.charged, occupant.row, -1)
        self._undo.append(partial(self._charge, occupant.charged, occupant.row, 1))

    def put(self, occupant: Occupant, row: int) -> None:
        """Make a step of an occupant that has been lifted."""
        freed = self.amounts(occupant.charged)[:, 0]
        self._charge(occupant.shape, row, 1)
        self.steps.append((occupant, row))
        self._moved.add(occupant)
        self._senders.setdefault(row, []).append(occupant.row)
        self.movable_room[:, occupant.row] -= freed

        def undo() -> None:
            self._charge(occupant.shape, row, -1)
            self.steps.pop()
            self._moved.remove(occupant)
            self._senders[row].pop()
            self.movable_room[:, occupant.row] += freed

        self._undo.append(undo)

    def hold(self, hold: Hold, row: int) -> None:
        self._undo.append(partial(self._set_holds, self.holds()))
        self._set_holds([*self.holds(), (row, hold)])

    def holds(self) -> Sequence[tuple[int, Hold]]:
        return self.nodes.kept.holds if self.nodes.kept else ()

    def with_holds(self, holds: Sequence[tuple[int, Hold]]) -> Nodes:
        """Return a view with these in place of the holds that there are."""
        nodes = self.nodes
        bare = replace(nodes, free=nodes.free + (nodes.kept.amounts if nodes.kept else 0), kept=None)
        return keeping(bare, kept_by(holds, nodes.resources, len(nodes)))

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

    def _set_holds(self, holds: Sequence[tuple[int, Hold]]) -> None:
        self.nodes = self.with_holds(holds)

    def _request(self, shape: Shape) -> tuple[Ints, bool]:
        """Also say whether the cluster knows all of the resources."""
        if (found := self._amounts.get(shape)) is None:
            requests, unlisted = request_matrix([shape], self.nodes.resources)
            found = self._amounts[shape] = np.minimum(requests, MAX_COLUMN_AMOUNT), not unlisted
        return found

    def _charge(self, shape: Shape, row: int, sign: int) -> None:
        self.nodes.free[:, row] -= sign * self.amounts(shape)[:, 0]
        self._residents.add(shape.rules, {row: sign})
