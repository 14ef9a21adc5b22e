"""Starts each move as soon as those that it depends on are done and the constraints allow.

A move into a component depends on every move out of it and inside it. A ring depends on every move out of its
component, and starts whole.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from berth_core.moves.model import Constraint, InvalidMovesError, Move
from berth_core.moves.ordering.budget_usage import BudgetUsage, Demand, total
from berth_core.moves.ordering.constraints import DEFAULT_CONSTRAINTS
from berth_core.moves.ordering.graph import MoveGraph, real_moves
from berth_core.moves.ordering.ready_set import ReadySet, Unit


@dataclass(slots=True, eq=False)
class _Departure:
    """A ring or a lone move that has started. Nothing may enter its nodes until all of it is done."""

    nodes: set[str]
    unfinished: int
    blocks: set[int] = field(default_factory=set)  # Components of the current graph.


class Stream:
    """The moves of one plan. It has no clock: call `start`, and again after each `finish` or `add`."""

    def __init__(self, moves: Iterable[Move] = (), constraints: Iterable[Constraint] = DEFAULT_CONSTRAINTS) -> None:
        self._usage = BudgetUsage(tuple(constraints))
        self._waiting: dict[str, Move] = {}
        self._under_way: dict[str, tuple[Move, Demand, _Departure]] = {}
        self._elsewhere: tuple[Move, ...] = ()
        self._used_elsewhere: Demand = ()
        self.add(moves)

    @property
    def waiting(self) -> tuple[Move, ...]:
        return tuple(self._waiting.values())

    @property
    def under_way(self) -> tuple[Move, ...]:
        return tuple(move for move, _, _ in self._under_way.values())

    @property
    def finished(self) -> bool:
        return not self._waiting and not self._under_way

    def add(self, moves: Iterable[Move]) -> None:
        """Let moves join, in time proportional to all that wait. They may form new rings with those.

        Raises as `order` does, and then nothing has joined.
        """
        unfinished = real_moves([*self.under_way, *self._waiting.values(), *moves])
        self._plan(unfinished[len(self._under_way) :], must_be_possible=True)

    def start(self, elsewhere: Iterable[Move] = ()) -> list[tuple[Move, ...]]:
        """Return the rings and lone moves to start now. `elsewhere` is what other plans have under way."""
        self._count_elsewhere(tuple(elsewhere))
        started = []
        while unit := self._ready.take():
            moves = tuple(self._moves[move] for move in unit.moves)
            departure = _Departure({move.source for move in moves}, len(moves), {self._graph.leaves[unit.moves[0]]})
            for place, move in zip(unit.moves, moves, strict=True):
                del self._waiting[move.pod]
                self._under_way[move.pod] = (move, self._demands[place], departure)
            started.append(moves)
        return started

    def finish(self, pod: str) -> None:
        """Record that this pod's move is done."""
        if pod not in self._under_way:
            raise InvalidMovesError(f'no move of "{pod}" is under way, so it cannot finish')
        _, demand, departure = self._under_way.pop(pod)
        self._release(demand)
        departure.unfinished -= 1
        if not departure.unfinished:
            for component in departure.blocks:
                self._blockers[component] -= 1
                self._admit(component)

    def _plan(self, moves: list[Move], *, must_be_possible: bool) -> None:
        # Moves under way wait for nothing, so they are in no ring with those that do.
        graph, demands = MoveGraph(moves), self._usage.demands(moves)
        depths = graph.depths()

        def unit(members: Sequence[int]) -> Unit:
            demand = total([demands[move] for move in members])
            if must_be_possible:
                self._usage.require_possible([moves[move] for move in members], demand)
            # The deepest have the longest line behind them. Among equals rings lead, being the hardest to fit.
            precedence = 2 * depths[graph.enters[members[0]]] + (len(members) > 1)
            return Unit(members[0] - precedence * len(moves), members, demand)

        rings = {component: unit(ring) for component, ring in graph.rings.items()}
        entering: dict[int, list[Unit]] = {}
        blockers = [0] * graph.component_count
        for move in graph.crossings:
            entering.setdefault(graph.enters[move], []).append(unit((move,)))
            blockers[graph.leaves[move]] += 1

        # Nothing below fails, so a refusal above leaves the stream as it was.
        for departure in {departure for _, _, departure in self._under_way.values()}:
            departure.blocks = {found for found in map(graph.component_of, departure.nodes) if found is not None}
            for component in departure.blocks:
                blockers[component] += 1
        self._moves, self._graph, self._demands = moves, graph, demands
        self._rings, self._entering, self._blockers = rings, entering, blockers
        self._waiting = {move.pod: move for move in moves}
        self._ready = ReadySet(self._usage, self._acceptable)
        for component in range(graph.component_count):
            self._admit(component)

    def _admit(self, component: int) -> None:
        """Once nothing is left to leave a component, its ring is ready; and after the ring, the moves into it."""
        if self._blockers[component]:
            return
        if ring := self._rings.pop(component, None):
            self._blockers[component] = 1
            self._ready.add(ring)
        else:
            for unit in self._entering.pop(component, ()):
                self._ready.add(unit)

    def _resume(self, under_way: Sequence[Move], done: Sequence[Move]) -> None:
        started = [*under_way, *done]
        graph = MoveGraph(started)
        rings = {
            component: _Departure({started[move].source for move in ring}, 0) for component, ring in graph.rings.items()
        }
        for place, (move, demand) in enumerate(zip(under_way, self._usage.demands(under_way), strict=True)):
            in_ring = graph.leaves[place] == graph.enters[place]
            departure = rings[graph.leaves[place]] if in_ring else _Departure({move.source}, 0)
            departure.unfinished += 1
            self._usage.use(demand)
            self._under_way[move.pod] = (move, demand, departure)

    def _count_elsewhere(self, moves: tuple[Move, ...]) -> None:
        if moves != self._elsewhere:
            self._release(self._used_elsewhere)
            self._elsewhere, self._used_elsewhere = moves, total(self._usage.demands(moves, elsewhere=True))
            self._usage.use(self._used_elsewhere)

    def _release(self, demand: Demand) -> None:
        self._usage.release(demand)
        self._ready.wake(counter for counter, _ in demand)

    def _acceptable(self, unit: Unit) -> bool:
        here = (*self.under_way, *(self._moves[move] for move in unit.moves))
        return all(
            constraint.refusal(self._elsewhere + here if constraint.spans_plans else here) is None
            for constraint in self._usage.opaque
        )


def startable(
    waiting: Iterable[Move],
    constraints: Iterable[Constraint] = DEFAULT_CONSTRAINTS,
    *,
    under_way: Sequence[Move] = (),
    done: Sequence[Move] = (),
    elsewhere: Iterable[Move] = (),
) -> list[tuple[Move, ...]]:
    """One step of a stream whose state is stored elsewhere: the rings and lone moves that may start now.

    `done` lets a ring that is partly done keep its nodes closed. Moves that the constraints refuse even alone just
    wait, since a live budget may grow; `order` says whether there are any.
    """
    stream = Stream((), constraints)
    stream._resume(under_way, done)
    stream._plan(real_moves(waiting), must_be_possible=False)
    return stream.start(elsewhere)
