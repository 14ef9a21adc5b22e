"""Stored plans as the API shows them."""

from collections.abc import Mapping

from berth_api.v1 import moves_pb2 as pb
from berth_ledger.db.database import Transaction
from berth_ledger.moves import plans
from berth_ledger.moves.plans import MovePlan, MoveState, StoredMove
from berth_submit.reply_size import fitting
from berth_submit.views import write_time


def review_of(plan: MovePlan) -> pb.MovePlan:
    """Return the fields that only Submit reads: the gain, what is fixed and the limit per workload."""
    return pb.MovePlan.FromString(plan.draft.details)


def whole(transaction: Transaction, plan_id: int, skipped: int = 0) -> pb.MovePlan:
    """Return a plan with as many moves as fit in a reply."""
    message = _summary(plans.load(transaction, plan_id), plans.count_moves(transaction, [plan_id])[plan_id])
    moves = sorted(plans.moves_of(transaction, plan_id), key=lambda each: each.planned.batch)
    message.moves.extend(fitting(map(_move, moves[skipped:]), message.ByteSize()))
    return message


def page(transaction: Transaction, size: int, before: int) -> pb.ListPlansResponse:
    found = plans.newest(transaction, size + 1, before)
    counts = plans.count_moves(transaction, [plan.id for plan in found])
    summaries = [_summary(plan, counts[plan.id]) for plan in found[:size]]
    for summary in summaries:
        summary.ClearField("fixed")
    shown = fitting(summaries)
    return pb.ListPlansResponse(plans=shown, next_page_token=shown[-1].id if len(found) > len(shown) else "")


def _move(stored: StoredMove) -> pb.PlannedMove:
    move = stored.planned
    return pb.PlannedMove(
        subject=move.pod,
        workload=move.workload,
        source=move.source,
        target=move.target,
        batch=move.batch,
        ring=move.ring,
        state=pb.MoveState.ValueType(stored.state),
        message=stored.message,
    )


def _summary(plan: MovePlan, counts: Mapping[MoveState, int]) -> pb.MovePlan:
    message = pb.MovePlan(
        id=str(plan.id),
        cluster=plan.draft.cluster,
        purpose=plan.draft.purpose,
        state=pb.PlanState.ValueType(plan.state),
        message=plan.reason,
        stream=plan.streaming,
        move_count=sum(counts.values()),
        done_count=counts.get(MoveState.DONE, 0) + counts.get(MoveState.SKIPPED, 0),
        max_per_batch=plan.draft.moves_per_batch or 0,
        user=plan.draft.created_by,
        create_time=write_time(plan.created_at),
        finish_time=write_time(plan.finished_at),
        trace_id=plan.traceparent.split("-")[1] if plan.traceparent else "",
    )
    message.MergeFrom(review_of(plan))
    return message
