"""The fenced writes by which a Rebalancer starts and ends moves, and what it reads to decide on them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_core.model import EndReason, JobState
from berth_ledger import clusters, leases
from berth_ledger.db.database import LeaseLostError, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.jobs import writes
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.moves import plan_control, plans
from berth_ledger.moves.plans import MovePlan, MoveState, PlannedMove, PlanState, StoredMove
from berth_ledger.sharing import holds
from berth_ledger.sharing.holds import Hold, HoldKind
from berth_ledger.sharing.pools import PoolState

LEASE_KIND = "moves"


class Lease(NamedTuple):
    cluster: str
    fence: int


class Progress(NamedTuple):
    state: MoveState
    message: str = ""


class UnderWay(NamedTuple):
    plan_id: int
    cluster: str
    move: PlannedMove


class Subject(NamedTuple):
    """A job that is still in the run that was planned."""

    run_number: int
    pool: str
    closed_pool: str  # Says so if the pool is paused or stopped.
    shape: bytes


def busy_clusters(transaction: Transaction) -> list[str]:
    sql = "SELECT DISTINCT cluster FROM plans WHERE applied_at IS NOT NULL AND finished_at IS NULL"
    return [cluster for (cluster,) in transaction.query(sql)]


def under_way(transaction: Transaction, cluster: str) -> list[UnderWay]:
    """Return this cluster's moves, and those of jobs anywhere, since a sweep's budget spans clusters."""
    rows = transaction.query(
        f"""SELECT m.plan_id, p.cluster, {", ".join(PlannedMove._fields)} FROM moves m JOIN plans p ON p.id = m.plan_id
        WHERE m.state = {MoveState.MOVING:d} AND (p.cluster = ? OR m.job_id != 0)""",
        cluster,
    )
    return [UnderWay(plan_id, where, PlannedMove(*move)) for plan_id, where, *move in rows]


def subjects(transaction: Transaction, moves: Sequence[PlannedMove]) -> dict[str, Subject]:
    """By UID. A run that has ended, or has been asked to for any reason but a move, is left out."""
    rows = transaction.query(
        f"""SELECT r.uid, j.runs, j.pool, p.state, t.shape
        FROM jobs j JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs
        JOIN templates t ON t.id = j.template_id LEFT JOIN pools p ON p.name = j.pool
        WHERE j.id IN ? AND r.ended_at + 0 IS NULL AND coalesce(r.stop_reason, ?) = ? AND j.stopping = 0""",
        [move.job_id for move in moves if move.job_id],
        int(EndReason.MOVED),
        int(EndReason.MOVED),
    )
    planned = {move.uid for move in moves}
    return {
        uid: Subject(number, pool, _closed(pool, state), bytes(shape))
        for uid, number, pool, state, shape in rows
        if uid in planned
    }


def _closed(pool: str, state: int | None) -> str:
    return f'the pool "{pool}" is {PoolState(state).name.lower()}' if state and state != PoolState.ACTIVE else ""


def budgets_in_force(transaction: Transaction, plan: MovePlan, others: Sequence[UnderWay]) -> dict[str, int]:
    """A plan obeys its own budgets, and another's for as long as that one is moving the workload."""
    budgets = dict(plan.draft.budgets)
    theirs = {each: plans.load(transaction, each).draft.budgets for each in {other.plan_id for other in others}}
    for plan_id, _, move in others:
        if (limit := theirs[plan_id].get(move.workload)) is not None:
            budgets[move.workload] = min(limit, budgets.get(move.workload, limit))
    return budgets


def start(transaction: Transaction, lease: Lease, plan_id: int, numbers: list[int]) -> str | None:
    """Hold the targets of these moves and stop their runs, all or none. Return what stands in the way, if anything."""
    _check(transaction, lease)
    plan = plans.load(transaction, plan_id)
    if plan.state is not PlanState.RUNNING:
        return "the plan is not running"
    moves = _waiting(transaction, plan_id, "number", numbers)
    found = subjects(transaction, moves)
    if len(moves) < len(numbers) or any(move.job_id and move.uid not in found for move in moves):
        return "the plan has changed"
    if obstacle := _obstacle(transaction, plan, moves, found):
        return obstacle
    runs = [(move.job_id, found[move.uid].run_number) for move in moves if move.job_id]
    transaction.execute(
        f"""UPDATE moves SET state = {MoveState.MOVING:d}, message = '', started_at = ?,
        run_number = (SELECT runs FROM jobs WHERE id = job_id) WHERE plan_id = ? AND number IN ?""",
        transaction.now,
        plan_id,
        numbers,
    )
    # The room that these leave is meant for later moves, and the queue would take it in between.
    later = _waiting(transaction, plan_id, "target", list({move.source for move in moves}))
    claimed = {job_id for job_id, *_ in holds.in_cluster(transaction, lease.cluster)} if later else set()
    later = [move for move in later if move.job_id not in claimed]
    found |= subjects(transaction, later)
    kept = [
        Hold(move.job_id, move.job_id, int(HoldKind.MOVE), subject.pool, lease.cluster, move.target, transaction.now)
        for move in (*moves, *later)
        if (subject := found.get(move.uid))
    ]
    if kept:
        holds.put(transaction, kept)
    stop_runs(transaction, runs, EndReason.MOVED)
    plans.note_change(transaction, plan_id)
    return None


def _obstacle(
    transaction: Transaction, plan: MovePlan, moves: Sequence[PlannedMove], found: Mapping[str, Subject]
) -> str | None:
    for subject in found.values():
        if subject.closed_pool:
            return subject.closed_pool
    closed = clusters.cordons(transaction, plan.draft.cluster)
    others = under_way(transaction, plan.draft.cluster)
    moving = {other.move.job_id or other.move.uid: other.plan_id for other in others}
    budgets = budgets_in_force(transaction, plan, others)
    counts = Counter(move.workload for move in (*moves, *(other.move for other in others)))
    for move in moves:
        if closed & {clusters.WHOLE_CLUSTER, move.target}:
            return f"{move.target} is cordoned"
        if (other_id := moving.get(move.job_id or move.uid)) is not None:
            return f"plan {other_id} is moving {move.pod}"
        if counts[move.workload] > budgets.get(move.workload, counts[move.workload]):
            return f"the budget of {move.workload} allows {budgets[move.workload]} at a time"
    return None


def _waiting(transaction: Transaction, plan_id: int, column: str, values: Sequence[object]) -> list[PlannedMove]:
    sql = f"SELECT {', '.join(PlannedMove._fields)} FROM moves WHERE plan_id = ? AND state = ? AND {column} IN ?"
    return [PlannedMove(*row) for row in transaction.query(sql, plan_id, int(MoveState.WAITING), values)]


def job_progress(transaction: Transaction, plan: MovePlan, moves: Sequence[StoredMove]) -> dict[int, Progress]:
    """Say, by number, how far the moves of jobs have come, and which waiting moves have lost their point."""
    waiting = [move for move in moves if move.state is MoveState.WAITING]
    room_for = plan.draft.room_for
    if room_for and not plan_control.pool_of_waiting(transaction, room_for):
        found = {move.number: Progress(MoveState.SKIPPED, f"job {room_for} no longer waits") for move in waiting}
    else:
        there = subjects(transaction, [move.planned for move in waiting])
        gone = Progress(MoveState.SKIPPED, "its run has ended or is ending")
        found = {move.number: gone for move in waiting if move.planned.job_id and move.planned.uid not in there}
    sql = f"SELECT number, job_id, run_number, source, target FROM moves WHERE state = {MoveState.MOVING:d}"
    for number, *move in transaction.query(f"{sql} AND plan_id = ? AND job_id != 0", plan.id):
        found[number] = _follow(transaction, *move)
    return found


def _follow(transaction: Transaction, job_id: int, run_number: int, source: str, target: str) -> Progress:
    job = transaction.query(
        "SELECT j.state, j.pool, p.state FROM jobs j LEFT JOIN pools p ON p.name = j.pool WHERE j.id = ?", job_id
    )
    if not job:
        return Progress(MoveState.SKIPPED, "the job has ended")
    ((state, pool, pool_state),) = job
    later = transaction.query(
        "SELECT node, started_at, end_reason, message FROM runs WHERE id > ? AND id < ? ORDER BY id",
        job_id * RUNS_PER_JOB + run_number,
        (job_id + 1) * RUNS_PER_JOB,
    )
    for node, started_at, end_reason, message in later:
        if end_reason == EndReason.START_FAILED:
            return Progress(MoveState.FAILED, f"its new run on {node} could not start: {message or 'no cause given'}")
        if started_at is None and end_reason != EndReason.COMPLETED:
            continue
        if node == source:
            return Progress(MoveState.FAILED, f"{target} did not take it, and it runs on {source} again")
        return Progress(MoveState.DONE, "" if node == target else f"it runs on {node} instead")
    if state == JobState.FAILED and later:
        return Progress(MoveState.FAILED, f"the job failed before its new run on {later[-1][0]} was running")
    if state in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED):
        return Progress(MoveState.SKIPPED, "the job has ended")
    if state == JobState.QUEUED:
        return Progress(MoveState.MOVING, _closed(pool, pool_state) or f"waiting for the job to be placed on {target}")
    if later:
        return Progress(MoveState.MOVING, f"waiting for its new run on {later[-1][0]} to start")
    return Progress(MoveState.MOVING, f"waiting for its run on {source} to stop")


def record(transaction: Transaction, lease: Lease, plan_id: int, progress: Mapping[int, Progress]) -> list[StoredMove]:
    """Store how far moves have come, and return those that this ended. A failure halts the plan."""
    _check(transaction, lease)
    ended = []
    for number, (state, message) in progress.items():
        ends = state > MoveState.MOVING
        rows = transaction.query(
            f"""UPDATE moves SET state = ?, message = ?, finished_at = ?
            WHERE plan_id = ? AND number = ? AND state IN ? RETURNING {plans.MOVE_COLUMNS}""",
            int(state),
            writes.storable(message),
            transaction.now if ends else None,
            plan_id,
            number,
            [int(MoveState.WAITING), int(MoveState.MOVING)] if ends else [int(state)],
        )
        ended += [plans.read_move(row) for row in rows if ends]
    plan_control.release_targets(transaction, [move.planned.job_id for move in ended])
    for move in ended:
        if move.state is MoveState.FAILED:
            reason = f"cannot move {move.planned.pod} to {move.planned.target}: {move.message}"
            plan_control.stop(transaction, plan_id, PlanState.HALTED, reason)
    plans.note_change(transaction, plan_id)
    plan_control.finish_if_done(transaction, plan_id)
    return ended


def set_trace(transaction: Transaction, lease: Lease, plan_id: int, traceparent: str) -> None:
    _check(transaction, lease)
    transaction.execute("UPDATE plans SET traceparent = ? WHERE id = ?", traceparent, plan_id)
    plans.note_change(transaction, plan_id)


def _check(transaction: Transaction, lease: Lease) -> None:
    if not leases.is_current(transaction, LEASE_KIND, *lease):
        raise LeaseLostError("another Rebalancer has taken over the cluster")
