"""Finds other nodes for occupants: directly, by a chain that first clears the target, or by a swap."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import combinations, islice

import numpy as np
from msgspec.structs import replace

from berth_core.cache.what_if import Load, without
from berth_core.framework.fit import fits
from berth_core.framework.gpu_shares import plus, share_rows
from berth_core.framework.node_table import Mask
from berth_core.model import NO_SLOT, Shape
from berth_core.moves.planning.cluster_snapshot import ClusterSnapshot, Occupant

# Packing is NP-hard, so every search is bounded.
_SETS_EXAMINED = 500  # Of each size, on one node.
_SETS_OF_A_SIZE = 6
_LARGEST_SET_SEARCHED = 4  # Beyond this, only the set that takes the largest first is tried.
_CLEARINGS_TRIED = 48  # For one chain or swap.
_LARGEST_RING = 4  # The default limit of a batch, which a ring must fit.
_LOOKS_FOR_DETOURS = 30_000  # For all chains, and again for all swaps.


class Reach(IntEnum):
    """How far to go for one occupant. Each includes those before it."""

    DIRECT = 1
    CHAIN = 2
    SWAP = 3


class Relocator:
    """A method that returns False has left the layout as it was."""

    def __init__(self, layout: ClusterSnapshot, budgets: Mapping[str, int]) -> None:
        self._layout = layout
        self._budgets = budgets
        self._looks_left = dict.fromkeys((Reach.CHAIN, Reach.SWAP), _LOOKS_FOR_DETOURS)

    def is_spent(self, reach: Reach) -> bool:
        return self._looks_left.get(reach, 1) <= 0

    def move_all(self, occupants: Sequence[Occupant], targets: Mask, reach: Reach) -> bool:
        mark = self._layout.mark()
        if self.move_most(occupants, targets, reach, all_or_none=True):
            self._layout.take_back(mark)
            return False
        return True

    def move_most(
        self, occupants: Sequence[Occupant], targets: Mask, reach: Reach, *, all_or_none: bool = False
    ) -> list[Occupant]:
        """Return those that found no place. The large ones go first, since the small ones fit the gaps."""
        layout = self._layout
        left = sorted(occupants, key=layout.share, reverse=True)
        if all_or_none and reach is Reach.DIRECT and not any(layout.looks_at_load(each.shape) for each in left):
            return next(([each] for each in left if not self._directly(each, targets)), [])
        before = len(left) + 1
        while len(left) < before:  # A rule between pods may let one in only after another.
            before = len(left)
            left = [each for each in left if not self._directly(each, targets)]
        stuck = []
        for each in left:
            if not self._by_detour(each, targets, reach):
                stuck.append(each)
                if all_or_none:
                    break
        return stuck

    def clearable(self, shape: Shape, among: Mask) -> list[tuple[int, int]]:
        """Return the nodes that moves might open to a shape, each after the fewest moves that could, best first."""
        layout = self._layout
        asked, nodes = layout.amounts(shape), layout.nodes
        passing = layout.passing(shape)
        if layout.looks_at_load(shape):
            rows = np.flatnonzero(layout.movable_room.any(axis=0)).tolist()
            movable = [(row, each.charged) for row in rows for each in layout.movable_on(row)]
            emptied = without(nodes, Load.of(movable, nodes.resources))
            # The pods that it must be near may be movable too, so only the try itself settles such rules.
            passing |= layout.passing(shape, emptied)
            if shape.rules.pod_affinity or shape.rules.spread:
                passing |= layout.passing(_without_neighbours(shape), emptied)
        found = np.flatnonzero(among & passing & fits(asked, plus(nodes.resources, nodes.free, layout.movable_room)))
        lacking = np.maximum(asked - nodes.free[:, found], 0) * (asked > 0)
        fewest = (-(-lacking // np.maximum(layout.largest[:, found], 1))).max(axis=0)
        order = np.lexsort(((lacking / np.maximum(asked, 1)).sum(axis=0), fewest))
        return list(zip(fewest[order].tolist(), found[order].tolist(), strict=True))

    def clearings(self, shape: Shape, row: int) -> Iterator[Sequence[Occupant]]:
        """Yield sets of a node's occupants without which it would take the shape, the smallest sets first."""
        layout = self._layout
        asked, free = layout.amounts(shape), layout.nodes.free[:, [row]]
        by_rules = layout.looks_at_load(shape)
        lacking = np.maximum(asked - free, 0) * (asked > 0)
        if rows := share_rows(layout.nodes.resources):  # Whole GPUs and shares stand in each other's way.
            lacking[[rows.gpu, rows.share]] = lacking[[rows.gpu, rows.share]].max()
        useful = [
            each for each in layout.movable_on(row) if by_rules or layout.amounts(each.charged)[lacking > 0].any()
        ]

        def is_enough(occupants: Sequence[Occupant]) -> bool:
            if not fits(asked, layout.room_without(occupants, row))[0]:
                return False
            if not by_rules:
                return True
            with layout.what_if():
                for each in occupants:
                    layout.lift(each)
                return bool(layout.passing(shape)[row])

        if is_enough(()):
            yield ()
            return
        useful.sort(key=layout.share)  # Small ones find a place more easily.
        found: list[set[Occupant]] = []
        for size in range(1, min(len(useful), _LARGEST_SET_SEARCHED) + 1):
            sets = islice(combinations(_few_of_a_kind(useful, size), size), _SETS_EXAMINED)
            needed = (each for each in sets if not any(smaller.issubset(each) for smaller in found))
            for clearing in islice(filter(is_enough, needed), _SETS_OF_A_SIZE):
                found.append(set(clearing))
                yield clearing
        if is_enough(useful):
            for order in (*_by_device(useful), useful, useful[::-1]):
                kept = list(useful)
                for spared in order:
                    if is_enough(rest := [each for each in kept if each is not spared]):
                        kept = rest
                if set(kept) not in found:
                    found.append(set(kept))
                    yield kept

    def _directly(self, occupant: Occupant, targets: Mask, to: int | None = None) -> bool:
        layout = self._layout
        mark = layout.mark()
        layout.lift(occupant)
        eligible = layout.eligible(occupant.shape) & targets
        eligible[layout.upstream(occupant.row)] = False
        while layout.is_sure(occupant.row) and (eligible.any() if to is None else eligible[to]):
            row = layout.best(occupant.shape, eligible) if to is None else to
            if layout.is_sure(row, occupant.shape):
                layout.put(occupant, row)
                return True
            eligible[row] = False
        layout.take_back(mark)
        return False

    def _by_detour(self, occupant: Occupant, targets: Mask, reach: Reach) -> bool:
        layout = self._layout
        for kind, attempt in ((Reach.CHAIN, self._chain), (Reach.SWAP, self._swap)):
            if kind > reach or self.is_spent(kind):
                continue
            looks, among = layout.looks, targets.copy()
            among[layout.upstream(occupant.row)] = False
            rows = [row for _, row in self.clearable(occupant.shape, among)[:_CLEARINGS_TRIED]]
            tries = ((row, others) for row in rows for others in self.clearings(occupant.shape, row))
            moved = False
            for row, others in sorted(islice(tries, _CLEARINGS_TRIED), key=lambda each: len(each[1])):
                mark = layout.mark()
                if moved := attempt(occupant, row, others, among):
                    break
                layout.take_back(mark)
            self._looks_left[kind] -= layout.looks - looks
            if moved:
                return True
        return False

    def _chain(self, occupant: Occupant, row: int, others: Sequence[Occupant], targets: Mask) -> bool:
        return self.move_all(others, targets, Reach.DIRECT) and self._directly(occupant, targets, row)

    def _swap(self, occupant: Occupant, row: int, others: Sequence[Occupant], targets: Mask) -> bool:
        layout = self._layout
        ring = [(occupant, row), *((each, occupant.row) for each in others)]
        workloads = Counter(each.workload for each, _ in ring)
        if len(ring) > _LARGEST_RING or any(
            count > self._budgets.get(name, count) for name, count in workloads.items()
        ):
            return False
        if layout.has_received(row):  # Earlier steps would be drawn into the ring.
            return False
        for each, _ in ring:
            layout.lift(each)
        for each, target in ring:
            if not (layout.eligible(each.shape)[target] and layout.is_sure(target, each.shape)):
                return False
            layout.put(each, target)
        return True


def _few_of_a_kind(occupants: Sequence[Occupant], most: int) -> list[Occupant]:
    """Leave out those that only repeat others, so that a bounded search sees every shape."""
    seen: Counter[tuple[Shape, int]] = Counter()
    few = []
    for each in occupants:
        seen[each.shape, each.gpu_slot] += 1
        if seen[each.shape, each.gpu_slot] <= most:
            few.append(each)
    return few


def _by_device(occupants: Sequence[Occupant]) -> Iterator[list[Occupant]]:
    """Yield orders in which to spare them that keep each shared GPU's together, with each of the emptiest last."""
    crowds = Counter(each.gpu_slot for each in occupants if each.gpu_slot != NO_SLOT)
    for last in sorted(crowds, key=crowds.__getitem__)[:_SETS_OF_A_SIZE]:
        yield sorted(occupants, key=lambda each: (each.gpu_slot == last, -crowds[each.gpu_slot], each.gpu_slot))


def _without_neighbours(shape: Shape) -> Shape:
    return replace(shape, rules=replace(shape.rules, pod_affinity=(), spread=()))
