"""Moves, what constrains them, and the ways in which ordering them fails."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

_MOVES_NAMED = 12


@dataclass(frozen=True, slots=True)
class Move:
    """Takes one pod or job from the node `source` to the node `target`. Budgets count moves by `workload`."""

    pod: str
    workload: str
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.pod} ({self.source} > {self.target})"


@dataclass(frozen=True, slots=True)
class Order:
    """Each batch finishes before the next starts. Each ring lies within one batch, and must start whole."""

    batches: tuple[tuple[Move, ...], ...]
    rings: tuple[tuple[Move, ...], ...]


class Constraint(ABC):
    """Says which moves may be under way at once. Any part of a batch that it accepts must be acceptable too."""

    spans_plans: bool = False
    """Whether, in a stream, it also sees the moves that other plans have under way."""

    @abstractmethod
    def refusal(self, batch: Sequence[Move]) -> str | None:
        """Return None to accept the batch, or else the reason, naming this constraint. Keep no reference to `batch`."""


class InvalidMovesError(ValueError):
    """The moves or their constraints make no sense as given."""


class NoOrderError(ValueError):
    """No valid order exists: `constraint` refuses `moves`, a ring or one move, even with nothing else under way."""

    def __init__(self, moves: Sequence[Move], constraint: Constraint, reason: str) -> None:
        super().__init__(moves, constraint, reason)
        self.moves = tuple(moves)
        self.constraint = constraint
        self.reason = reason

    def __str__(self) -> str:
        if len(self.moves) == 1:
            return f"the move {self.moves[0]} can never start: {self.reason}.\nRelax that, or leave the move out."
        named = ", ".join(map(str, self.moves[:_MOVES_NAMED]))
        if len(self.moves) > _MOVES_NAMED:
            named += f" and {len(self.moves) - _MOVES_NAMED:,} more"
        return (
            f"the ring of {named} must move in one batch, but {self.reason}.\n"
            "Relax that, or break the ring by sending one of its pods to a node outside it."
        )
