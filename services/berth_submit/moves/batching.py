"""Puts a proposal's moves in order under its limits."""

from collections.abc import Mapping, Sequence

from berth_core.errors import RefusedError
from berth_core.moves.model import Move, NoOrderError
from berth_core.moves.ordering.batches import order
from berth_core.moves.ordering.constraints import BatchLimit, DisruptionBudget
from berth_ledger.moves.plans import PlannedMove
from berth_submit.moves.proposals import Proposal


def budgets_of(proposal: Proposal, per_workload: int) -> dict[str, int]:
    """Return the tighter of each workload's own budget and the plan's limit, where 0 is no limit."""
    if not per_workload:
        return dict(proposal.budgets)
    workloads = {move.workload for move in proposal.moves}
    return {workload: min(per_workload, proposal.budgets.get(workload, per_workload)) for workload in workloads}


def in_batches(moves: Sequence[PlannedMove], per_batch: int, budgets: Mapping[str, int]) -> list[PlannedMove]:
    try:
        ordered = order(
            (Move(move.pod, move.workload, move.source, move.target) for move in moves),
            (BatchLimit(per_batch), DisruptionBudget(budgets)),
        )
    except NoOrderError as error:
        raise RefusedError("NO_ORDER", f"nothing was stored: {error}") from None
    planned = {move.pod: move for move in moves}
    rings = {move.pod: number for number, ring in enumerate(ordered.rings, 1) for move in ring}
    return [
        planned[move.pod]._replace(batch=number, ring=rings.get(move.pod, 0))
        for number, batch in enumerate(ordered.batches, 1)
        for move in batch
    ]
