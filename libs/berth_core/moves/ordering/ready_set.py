"""Finds the first waiting unit that fits, without looking at those that cannot.

Scanning every candidate for every batch is quadratic when a budget blocks most of them. Here, units with equal demands
form a kind, of which only the first is tried. A kind that does not fit joins a line for the counter that it is short
of, and the whole line sleeps until that counter has room again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from berth_core.moves.ordering.budget_usage import BudgetUsage, Demand


class Unit(NamedTuple):
    """Moves, by their place in the input, that are taken together or not at all. Ranks are unique; the lowest leads."""

    rank: int
    moves: Sequence[int]
    demand: Demand


@dataclass(slots=True)
class _Kind:
    units: list[Unit] = field(default_factory=list)
    ticket: int = 0  # Heap entries with any other ticket are out of date.


@dataclass(slots=True)
class _Line:
    counter: int
    amount: int
    kinds: list[tuple[int, int, _Kind]] = field(default_factory=list)
    ticket: int = 0
    asleep: bool = False


class ReadySet:
    def __init__(self, usage: BudgetUsage, acceptable: Callable[[Unit], bool]) -> None:
        """`acceptable` asks the constraints that `BudgetUsage` cannot count."""
        self._usage = usage
        self._acceptable = acceptable
        self._tickets = count(1)
        self._kinds: dict[Demand, _Kind] = {}
        self._lines: dict[tuple[int, int], _Line] = {}
        self._open: list[tuple[int, int, _Kind | _Line]] = []
        self._asleep: dict[int, list[_Line]] = {}
        self._refused: list[Unit] = []

    def __bool__(self) -> bool:
        return bool(self._kinds or self._refused)

    def add(self, unit: Unit) -> None:
        if (kind := self._kinds.get(unit.demand)) is None:
            kind = self._kinds[unit.demand] = _Kind()
        heappush(kind.units, unit)
        if kind.units[0] is unit:
            self._offer(kind, unit.rank)

    def take(self) -> Unit | None:
        """Remove the first unit that fits, and charge it to the budgets."""
        usage = self._usage
        while self._open and not usage.full:
            if (kind := self._next_kind()) is None:
                continue
            unit = kind.units[0]
            if shortage := usage.shortage(unit.demand):
                if (line := self._lines.get(shortage)) is None:
                    line = self._lines[shortage] = _Line(*shortage)
                heappush(line.kinds, (unit.rank, kind.ticket, kind))
                self._put_to_sleep(line)
                continue
            heappop(kind.units)
            if kind.units:
                self._offer(kind, kind.units[0].rank)
            else:
                del self._kinds[unit.demand]
            if not usage.opaque or self._acceptable(unit):
                usage.use(unit.demand)
                return unit
            self._refused.append(unit)
        return None

    def wake(self, counters: Iterable[int] | None = None) -> None:
        """Call after some of these counters were released; by default, of any."""
        for counter in list(self._asleep) if counters is None else counters:
            for line in self._asleep.pop(counter, ()):
                line.asleep = False
                self._offer(line, line.kinds[0][0])
        while self._refused:
            self.add(self._refused.pop())

    def _next_kind(self) -> _Kind | None:
        _, ticket, first = heappop(self._open)
        if first.ticket != ticket:
            return None
        if isinstance(first, _Kind):
            return first
        if self._usage.room[first.counter] < first.amount:
            self._put_to_sleep(first)
            return None
        _, ticket, kind = heappop(first.kinds)
        if first.kinds:
            self._offer(first, first.kinds[0][0])
        return kind if kind.ticket == ticket else None

    def _offer(self, waiter: _Kind | _Line, rank: int) -> None:
        waiter.ticket = next(self._tickets)
        heappush(self._open, (rank, waiter.ticket, waiter))

    def _put_to_sleep(self, line: _Line) -> None:
        line.ticket = 0
        if not line.asleep:
            line.asleep = True
            self._asleep.setdefault(line.counter, []).append(line)
