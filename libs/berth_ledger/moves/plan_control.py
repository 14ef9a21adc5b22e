"""How a plan begins and ends: applying, pausing, resuming, cancelling and adding moves. Each is safe to repeat."""

from collections.abc import Mapping, Sequence

from berth_core.errors import RefusedError
from berth_core.model import JobState
from berth_ledger import clusters, leases
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import writes
from berth_ledger.moves import plans
from berth_ledger.moves.plans import MovePlan, MoveState, PlannedMove, PlanState
from berth_ledger.sharing import holds
from berth_ledger.sharing.holds import Hold, HoldKind

_LIVE = (PlanState.RUNNING, PlanState.PAUSED)
_PRESENCE_SECONDS = 30.0


def note_rebalancer(transaction: Transaction, seat: str, *, present: bool = True) -> None:
    """Say that a Rebalancer is there to run plans. It is believed for 30 s."""
    name = leases.name_of("rebalancer", seat)
    sql = "DELETE FROM leases WHERE name = ? OR (holder = 'rebalancer' AND expires_at <= ?)"
    transaction.execute(sql, name, transaction.now)
    if present:
        row = name, seat, "rebalancer", 0, transaction.now + _PRESENCE_SECONDS
        transaction.insert("leases", ("name", "seat", "holder", "fence", "expires_at"), [row])


def apply(transaction: Transaction, plan_id: int, by: str, *, streaming: bool = False, traceparent: str = "") -> None:
    """Hand a plan to the Rebalancers. Cordon what it drains, and hold the room that it makes."""
    plan = plans.load(transaction, plan_id)
    if plan.state is PlanState.RUNNING and plan.streaming == streaming:
        return
    _require(plan, "applied", PlanState.PROPOSED)
    if not transaction.value("SELECT 1 FROM leases WHERE holder = 'rebalancer' AND expires_at > ?", transaction.now):
        message = f'plan {plan_id} was not applied: no Rebalancer is running. Start one with "berth serve rebalancer".'
        raise RefusedError("NO_REBALANCER", message)
    for node in plan.draft.drain:
        clusters.set_cordon(transaction, plan.draft.cluster, node, True)
    if plan.draft.room_for:
        _hold_room(transaction, plan)
    transaction.execute(
        "UPDATE plans SET applied_by = ?, applied_at = ?, streaming = ?, traceparent = ? WHERE id = ?",
        by,
        transaction.now,
        int(streaming),
        traceparent,
        plan_id,
    )
    _set_state(transaction, plan_id, PlanState.RUNNING)


def pause(transaction: Transaction, plan_id: int) -> None:
    """No further move starts. Those under way go on."""
    _require(plans.load(transaction, plan_id), "paused", *_LIVE)
    _set_state(transaction, plan_id, PlanState.PAUSED)


def resume(transaction: Transaction, plan_id: int) -> None:
    _require(plans.load(transaction, plan_id), "resumed", *_LIVE)
    _set_state(transaction, plan_id, PlanState.RUNNING)


def cancel(transaction: Transaction, plan_id: int, by: str) -> None:
    """No further move starts, and the plan is STOPPING until those under way have ended."""
    plan = plans.load(transaction, plan_id)
    if plan.state in (PlanState.STOPPING, PlanState.CANCELLED):
        return
    _require(plan, "cancelled", PlanState.PROPOSED, *_LIVE)
    stop(transaction, plan_id, PlanState.CANCELLED, f"cancelled by {by}")


def joinable(transaction: Transaction, plan_id: int) -> MovePlan:
    """Return a plan, or refuse unless it runs as a stream."""
    plan = plans.load(transaction, plan_id)
    _require(plan, "joined", *_LIVE)
    if not plan.streaming:
        raise _refusal(f"plan {plan_id} runs batch by batch, and moves can join only a stream. Make a new plan.")
    return plan


def add_moves(
    transaction: Transaction, plan_id: int, moves: Sequence[PlannedMove], budgets: Mapping[str, int] | None = None
) -> None:
    """Let moves join a running stream, with their workloads' budgets."""
    plan = joinable(transaction, plan_id)
    sql = f"SELECT uid, target FROM moves WHERE plan_id = ? AND uid IN ? AND state <= {MoveState.MOVING:d}"
    known: dict[str, str] = dict(transaction.query(sql, plan_id, [move.uid for move in moves]))
    for move in moves:
        if known.get(move.uid, move.target) != move.target:
            raise _refusal(f"nothing was added: plan {plan_id} already moves {move.pod} to {known[move.uid]}.")
    last_batch, last_ring = transaction.query("SELECT max(batch), max(ring) FROM moves WHERE plan_id = ?", plan_id)[0]
    new = [move for move in moves if move.uid not in known]
    shift = (last_batch or 0) + 1 - min((move.batch for move in new), default=0)
    plans.insert_moves(
        transaction,
        plan_id,
        [move._replace(batch=move.batch + shift, ring=move.ring and move.ring + (last_ring or 0)) for move in new],
    )
    limits = dict(plan.draft.budgets)
    for workload, limit in (budgets or {}).items():
        limits[workload] = min(limit, limits.get(workload, limit))
    draft = plan.draft._replace(budgets=limits)
    transaction.execute("UPDATE plans SET draft = ? WHERE id = ?", plans.encode_draft(draft), plan_id)
    plans.note_change(transaction, plan_id)


def stop(transaction: Transaction, plan_id: int, outcome: PlanState, reason: str) -> None:
    """End a plan early, as soon as no move is under way. The first outcome and reason stand."""
    transaction.execute(
        f"UPDATE plans SET state = {PlanState.STOPPING:d}, outcome = ?, reason = ? WHERE id = ? AND outcome IS NULL",
        int(outcome),
        writes.storable(reason),
        plan_id,
    )
    dropped = transaction.query(
        f"""UPDATE moves SET state = {MoveState.CANCELLED:d}, message = '', finished_at = ?
        WHERE plan_id = ? AND state = {MoveState.WAITING:d} RETURNING job_id""",
        transaction.now,
        plan_id,
    )
    if plans.load(transaction, plan_id).applied_at is not None:
        release_targets(transaction, [job_id for (job_id,) in dropped])
    plans.note_change(transaction, plan_id)
    finish_if_done(transaction, plan_id)


def release_targets(transaction: Transaction, job_ids: list[int]) -> None:
    """Drop what moves hold for these jobs, unless another plan is moving them."""
    moving = {job_id for (job_id,) in transaction.query(f"SELECT job_id FROM moves WHERE state = {MoveState.MOVING:d}")}
    if idle := set(job_ids) - moving - {0}:
        holds.release_kind(transaction, list(idle), HoldKind.MOVE)


def pool_of_waiting(transaction: Transaction, job_id: int) -> str | None:
    sql = f"SELECT pool FROM jobs WHERE id = ? AND state = {JobState.QUEUED:d} AND held = 0"
    pool: str | None = transaction.value(sql, job_id)
    return pool


def finish_if_done(transaction: Transaction, plan_id: int) -> None:
    if transaction.value(f"SELECT 1 FROM moves WHERE plan_id = ? AND state <= {MoveState.MOVING:d} LIMIT 1", plan_id):
        return
    transaction.execute(
        f"""UPDATE plans SET state = coalesce(outcome, {PlanState.SUCCEEDED:d}),
        outcome = coalesce(outcome, {PlanState.SUCCEEDED:d}), finished_at = ? WHERE id = ? AND finished_at IS NULL""",
        transaction.now,
        plan_id,
    )
    plan = plans.load(transaction, plan_id)
    if plan.applied_at is not None and plan.draft.room_for and plan.state is not PlanState.SUCCEEDED:
        holds.release_kind(transaction, [plan.draft.room_for], HoldKind.MADE_ROOM)
    plans.note_change(transaction, plan_id)


def _hold_room(transaction: Transaction, plan: MovePlan) -> None:
    draft = plan.draft
    if (pool := pool_of_waiting(transaction, draft.room_for)) is None:
        raise _refusal(f"plan {plan.id} was not applied: job {draft.room_for} no longer waits, so it needs no room.")
    for other in plans.active(transaction):
        if other.draft.room_for == draft.room_for:
            raise _refusal(
                f"plan {plan.id} was not applied: plan {other.id} is making room for job {draft.room_for}. "
                "Wait for that one, or cancel it."
            )
    rest = int(HoldKind.MADE_ROOM), pool, draft.cluster
    holds.put(
        transaction, [Hold(job, draft.room_for, *rest, node, transaction.now) for job, node in draft.room.items()]
    )


def _set_state(transaction: Transaction, plan_id: int, state: PlanState) -> None:
    transaction.execute("UPDATE plans SET state = ? WHERE id = ?", int(state), plan_id)
    plans.note_change(transaction, plan_id)


def _require(plan: MovePlan, verb: str, *states: PlanState) -> None:
    if plan.state in states:
        return
    situation = {
        PlanState.PROPOSED: f'it has not been applied. Run "berth moves apply {plan.id}".',
        PlanState.RUNNING: "it is running already.",
        PlanState.PAUSED: f'it is paused. Run "berth moves resume {plan.id}".',
        PlanState.STOPPING: f"it is stopping ({plan.reason}). Make a new plan.",
        PlanState.SUCCEEDED: "it has succeeded. Make a new plan.",
        PlanState.HALTED: f"it has halted ({plan.reason}). Make a new plan.",
        PlanState.CANCELLED: f"it was {plan.reason}. Make a new plan.",
    }
    raise _refusal(f"plan {plan.id} cannot be {verb}: {situation[plan.state]}")


def _refusal(message: str) -> RefusedError:
    return RefusedError("WRONG_PLAN_STATE", message)
