"""Running totals of what the moves in a batch, or under way, use of each constraint."""

from collections import Counter
from collections.abc import Iterable, Sequence

from berth_core.moves.model import Constraint, Move, NoOrderError
from berth_core.moves.ordering.constraints import BatchLimit, CountLimit

# Pairs of a counter and an amount, sorted. A counter stands for one key of one CountLimit.
Demand = tuple[tuple[int, int], ...]


class BudgetUsage:
    def __init__(self, constraints: Sequence[Constraint]) -> None:
        self._constraints = constraints
        self._limits: list[tuple[CountLimit, dict[str, int]]] = []
        self.opaque: list[Constraint] = []
        for constraint in constraints:
            # One that overrides `refusal` may refuse more than its counts say.
            if isinstance(constraint, CountLimit) and type(constraint).refusal is CountLimit.refusal:
                self._limits.append((constraint, {}))
            else:
                self.opaque.append(constraint)
        self.room: list[int] = []
        self._most: list[int] = []
        self._batch_limit: int | None = None

    def demands(self, moves: Iterable[Move], *, elsewhere: bool = False) -> list[Demand]:
        """What each move uses. Equal demands are one object."""
        limits = [(limit, counters) for limit, counters in self._limits if limit.spans_plans or not elsewhere]
        shared: dict[Demand, Demand] = {}
        demands = []
        for move in moves:
            pairs = []
            for limit, counters in limits:
                if (key := limit.key(move)) is not None:
                    if (counter := counters.get(key)) is None:
                        counter = counters[key] = self._new_counter(limit, key)
                    pairs.append((counter, 1))
            demand = tuple(sorted(pairs))
            demands.append(shared.setdefault(demand, demand))
        return demands

    def _new_counter(self, limit: CountLimit, key: str) -> int:
        if type(limit) is BatchLimit:
            self._batch_limit = len(self.room)
        self._most.append(limit.most(key))
        self.room.append(self._most[-1])
        return len(self.room) - 1

    def without_slack(self, demands: list[Demand]) -> list[Demand]:
        """Leave out the counters that all these demands together cannot exhaust, so that more demands are alike."""
        totals = [0] * len(self.room)
        distinct = Counter(demands)
        for demand, times in distinct.items():
            for counter, amount in demand:
                totals[counter] += amount * times
        tight = {demand: tuple(pair for pair in demand if totals[pair[0]] > self._most[pair[0]]) for demand in distinct}
        return [tight[demand] for demand in demands]

    @property
    def full(self) -> bool:
        return self._batch_limit is not None and self.room[self._batch_limit] <= 0

    def shortage(self, demand: Demand) -> tuple[int, int] | None:
        for pair in demand:
            if self.room[pair[0]] < pair[1]:
                return pair
        return None

    def use(self, demand: Demand) -> None:
        for counter, amount in demand:
            self.room[counter] -= amount

    def release(self, demand: Demand) -> None:
        for counter, amount in demand:
            self.room[counter] += amount

    def require_possible(self, moves: Sequence[Move], demand: Demand) -> None:
        """Raise unless these moves could go with nothing else under way."""
        if self.opaque or any(amount > self._most[counter] for counter, amount in demand):
            for constraint in self._constraints:
                if (reason := constraint.refusal(moves)) is not None:
                    raise NoOrderError(moves, constraint, reason)


def total(demands: Sequence[Demand]) -> Demand:
    if len(demands) == 1:
        return demands[0]
    amounts: dict[int, int] = {}
    for demand in demands:
        for counter, amount in demand:
            amounts[counter] = amounts.get(counter, 0) + amount
    return tuple(sorted(amounts.items()))
