"""Orders moves between nodes, in batches or as a stream, with no server. See docs/policy/move-order.md."""

from berth_core.moves.model import Constraint, InvalidMovesError, Move, NoOrderError, Order
from berth_core.moves.ordering.batches import order
from berth_core.moves.ordering.constraints import BatchLimit, CountLimit, DisruptionBudget
from berth_core.moves.ordering.stream import Stream

__all__ = [
    "BatchLimit",
    "Constraint",
    "CountLimit",
    "DisruptionBudget",
    "InvalidMovesError",
    "Move",
    "NoOrderError",
    "Order",
    "Stream",
    "order",
]
