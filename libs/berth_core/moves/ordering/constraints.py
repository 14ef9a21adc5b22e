"""Constraints that count moves. Ordering keeps running totals for these, so their cost does not grow with a batch."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence

from berth_core.moves.model import Constraint, InvalidMovesError, Move

DEFAULT_MOVES_PER_BATCH = 4


class CountLimit(Constraint):
    """Allows at most `most(key)` moves with the same `key(move)` at once."""

    @abstractmethod
    def key(self, move: Move) -> str | None:
        """What the move counts against, or None if this constraint ignores it."""

    @abstractmethod
    def most(self, key: str) -> int: ...

    def describe(self, key: str) -> str:
        """The constraint's name in an error."""
        return f'{type(self).__name__} for "{key}"'

    def refusal(self, batch: Sequence[Move]) -> str | None:
        for key, count in Counter(map(self.key, batch)).items():
            if key is not None and count > self.most(key):
                return f"{self.describe(key)} is {self.most(key):,}, and this needs {count:,}"
        return None


class BatchLimit(CountLimit):
    """At most this many of a plan's moves at once."""

    def __init__(self, moves: int = DEFAULT_MOVES_PER_BATCH) -> None:
        if moves < 1:
            raise InvalidMovesError(f"the limit on moves per batch must be 1 or more, not {moves}")
        self.moves = moves

    def key(self, move: Move) -> str:
        return ""

    def most(self, key: str) -> int:
        return self.moves

    def describe(self, key: str) -> str:
        return "the limit on moves per batch"


class DisruptionBudget(CountLimit):
    """At most this many moves of each listed workload at once, in all plans. `names` says what errors call a budget."""

    spans_plans = True

    def __init__(self, per_workload: Mapping[str, int], names: Mapping[str, str] | None = None) -> None:
        for workload, most in per_workload.items():
            if most < 0:
                raise InvalidMovesError(f'the disruption budget of workload "{workload}" must be 0 or more, not {most}')
        self.per_workload = dict(per_workload)
        self._names = dict(names or {})

    def key(self, move: Move) -> str | None:
        return move.workload if move.workload in self.per_workload else None

    def most(self, key: str) -> int:
        return self.per_workload[key]

    def describe(self, key: str) -> str:
        name = f' "{self._names[key]}"' if key in self._names else ""
        return f'the disruption budget{name} of workload "{key}"'


DEFAULT_CONSTRAINTS: tuple[Constraint, ...] = (BatchLimit(),)
