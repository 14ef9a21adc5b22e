"""Splits moves into batches, so that no move enters a node before those that leave it."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from berth_core.moves.model import Constraint, Move, Order
from berth_core.moves.ordering.budget_usage import BudgetUsage, Demand, total
from berth_core.moves.ordering.constraints import DEFAULT_CONSTRAINTS
from berth_core.moves.ordering.graph import MoveGraph, real_moves
from berth_core.moves.ordering.ready_set import ReadySet, Unit


def order(moves: Iterable[Move], constraints: Iterable[Constraint] = DEFAULT_CONSTRAINTS) -> Order:
    """Put the moves in batches that meet the constraints; by default, four moves to a batch.

    Raises InvalidMovesError if a pod is named twice, and NoOrderError if no valid order exists.
    """
    given = real_moves(moves)
    with _collector_paused():
        return _Ordering(given, tuple(constraints)).run()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Ordering makes many containers and no cycles, so the collector would walk the caller's whole heap for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Ordering:
    def __init__(self, moves: list[Move], constraints: Sequence[Constraint]) -> None:
        self._moves = moves
        self._graph = MoveGraph(moves)
        self._usage = BudgetUsage(constraints)
        self._demands = self._usage.without_slack(self._usage.demands(moves))
        self._batch: list[int] = []

    def run(self) -> Order:
        # If each ring and each other move can go alone, they can go one after another: nothing later can fail.
        rings = tuple(self._named(ring) for ring in self._graph.rings.values())
        for named, ring in zip(rings, self._graph.rings.values(), strict=True):
            self._usage.require_possible(named, self._demand(ring))
        for move in self._graph.crossings:
            self._usage.require_possible((self._moves[move],), self._demands[move])
        node_sets = [self._batches_of(levels) for levels in self._levels_by_node_set()]
        batches = node_sets[0] if len(node_sets) == 1 else self._merge(node_sets)
        return Order(tuple(map(self._named, batches)), rings)

    def _levels_by_node_set(self) -> Iterator[Iterator[list[int]]]:
        """For each NodeSet, the moves that end at each depth, deepest first. In a level, rings lead."""
        graph = self._graph
        depths, node_sets = graph.depths(), graph.node_sets()
        span = graph.component_count
        level_of = [node_sets[component] * span + span - 1 - depths[component] for component in graph.enters]
        moves = [move for ring in graph.rings.values() for move in ring] + graph.crossings
        moves.sort(key=level_of.__getitem__)
        for _, members in groupby(moves, lambda move: level_of[move] // span):
            yield (list(level) for _, level in groupby(members, level_of.__getitem__))

    def _batches_of(self, levels: Iterable[list[int]]) -> list[list[int]]:
        batches: list[list[int]] = []
        for level in levels:
            whole = Unit(0, level, self._demand(level))
            if not self._usage.shortage(whole.demand) and self._acceptable(whole):
                self._usage.use(whole.demand)
                self._batch += level
            elif len(level) == 1:
                batches.append(self._close())
                self._usage.use(whole.demand)
                self._batch += level
            else:
                batches += self._split(level)
        batches.append(self._close())
        return batches

    def _split(self, level: list[int]) -> Iterator[list[int]]:
        """Yield the batches that close while the level is cleared. The last one stays open."""
        graph = self._graph
        ready_set = ReadySet(self._usage, self._acceptable)
        behind_ring: dict[int, list[Unit]] = {}
        for move in level:
            component = graph.enters[move]
            if graph.leaves[move] != component:
                unit = Unit(len(self._moves) + move, (move,), self._demands[move])
                if component in behind_ring:
                    behind_ring[component].append(unit)
                else:
                    ready_set.add(unit)
            elif component not in behind_ring:
                behind_ring[component] = []
                ready_set.add(Unit(move, graph.rings[component], self._demand(graph.rings[component])))
        while ready_set:
            if (taken := ready_set.take()) is None:
                yield self._close()
                ready_set.wake()
                continue
            self._batch += taken.moves
            for unit in behind_ring.pop(graph.enters[taken.moves[0]], ()):
                ready_set.add(unit)

    def _merge(self, node_sets: list[list[list[int]]]) -> list[list[int]]:
        """Fill each batch from the NodeSets' next batches, largest first."""
        ready_set = ReadySet(self._usage, self._acceptable)
        successors: dict[int, list[int]] = {}
        for batches in node_sets:
            for place in range(1, len(batches)):
                successors[batches[place - 1][0]] = batches[place]
        arrivals = [batches[0] for batches in node_sets]
        merged = []
        while arrivals or ready_set:
            for batch in arrivals:
                ready_set.add(Unit(min(batch) - len(batch) * len(self._moves), batch, self._demand(batch)))
            arrivals = []
            while taken := ready_set.take():
                self._batch += taken.moves
                if successor := successors.get(taken.moves[0]):
                    arrivals.append(successor)
            merged.append(self._close())
            ready_set.wake()
        return merged

    def _close(self) -> list[int]:
        batch, self._batch = self._batch, []
        if not batch:
            raise RuntimeError(
                "a constraint refused moves that it had accepted; its answers must depend on the batch alone"
            )
        for move in batch:
            self._usage.release(self._demands[move])
        return batch

    def _acceptable(self, unit: Unit) -> bool:
        if not self._usage.opaque:
            return True
        batch = self._named([*self._batch, *unit.moves])
        return all(constraint.refusal(batch) is None for constraint in self._usage.opaque)

    def _demand(self, moves: Sequence[int]) -> Demand:
        return total([self._demands[move] for move in moves])

    def _named(self, moves: Sequence[int]) -> tuple[Move, ...]:
        return tuple(map(self._moves.__getitem__, moves))
