"""Which of a plan's moves may start now, and what the others wait for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_api.v1.workloads_pb2 import DisruptionBudget as LiveBudget
from berth_core.moves.model import Constraint, Move
from berth_core.moves.ordering.constraints import BatchLimit, CountLimit, DisruptionBudget
from berth_core.moves.ordering.stream import startable
from berth_ledger.db.database import Transaction
from berth_ledger.moves import execution, plans
from berth_ledger.moves.execution import Subject, UnderWay
from berth_ledger.moves.plans import MovePlan, MoveState, PlannedMove, StoredMove
from berth_ledger.sharing import holds
from berth_ledger.sharing.holds import ClusterHold


class Situation(NamedTuple):
    """One reading of the ledger."""

    plan: MovePlan
    moves: list[StoredMove]
    due: list[StoredMove]  # Those that wait: in a stream all, and otherwise the current batch's.
    under_way: list[UnderWay]  # In all plans.
    subjects: dict[str, Subject]
    budgets: dict[str, int]
    holds: list[ClusterHold]


class Wait(NamedTuple):
    reason: str
    has_deadline: bool  # Waiting for another plan, or for an operator to resume a pool, has none.


def read_situation(transaction: Transaction, plan_id: int) -> Situation:
    plan, moves = plans.load(transaction, plan_id), plans.moves_of(transaction, plan_id)
    batch = min((move.planned.batch for move in moves if move.state <= MoveState.MOVING), default=0)
    due = [m for m in moves if m.state is MoveState.WAITING and (plan.streaming or m.planned.batch == batch)]
    under_way = execution.under_way(transaction, plan.draft.cluster)
    return Situation(
        plan,
        moves,
        due,
        under_way,
        execution.subjects(transaction, [move.planned for move in due]),
        execution.budgets_in_force(transaction, plan, under_way),
        holds.in_cluster(transaction, plan.draft.cluster),
    )


def choose(now: Situation, live: Sequence[LiveBudget]) -> tuple[list[StoredMove], dict[int, Wait]]:
    """Return the moves to start together, and by number why others whose turn has come cannot."""
    due = {move.planned.uid: move for move in now.due}
    waiting = [_edge(move.planned) for move in now.due]
    here = [_edge(each.move) for each in now.under_way if each.plan_id == now.plan.id]
    elsewhere = [_edge(each.move) for each in now.under_way if each.plan_id != now.plan.id]
    barred = _Barred(_bars(now))
    # The cluster has counted the pods that are leaving, and guards their eviction itself. It may not have seen a stop.
    uncounted = {*due, *(each.move.uid for each in now.under_way if each.move.job_id)}
    constraints: list[Constraint] = [barred, DisruptionBudget(now.budgets), _LiveBudgets(live, uncounted)]
    if now.plan.draft.moves_per_batch:
        constraints.append(BatchLimit(now.plan.draft.moves_per_batch))

    def refusal(moves: Sequence[Move]) -> str | None:
        reasons = (each.refusal([*(elsewhere if each.spans_plans else ()), *here, *moves]) for each in constraints)
        return next(filter(None, reasons), None)

    if not now.plan.streaming and refusal(waiting) is None:
        return now.due, {}
    rings = {move.planned.ring for move in now.moves if move.state is MoveState.MOVING} - {0}
    done = [_edge(move.planned) for move in now.moves if move.state is MoveState.DONE and move.planned.ring in rings]
    if units := startable(waiting, constraints, under_way=here, done=done, elsewhere=elsewhere):
        return [due[move.pod] for unit in units for move in unit], {}
    waits: dict[int, Wait] = {}
    shared = {move.workload for move in elsewhere}
    for unit in () if here else startable(waiting, ()):
        excused = any(barred.key(move) or move.workload in shared for move in unit)
        wait = Wait(refusal(unit) or "waiting for its turn", has_deadline=not excused)
        waits |= {due[move.pod].number: wait for move in unit}
    return [], waits


def _edge(move: PlannedMove) -> Move:
    return Move(move.uid, move.workload, move.source, move.target)


def _bars(now: Situation) -> dict[str, str]:
    movers = {each.move.job_id or each.move.uid: each.plan_id for each in now.under_way}
    bars = {}
    for move in (each.planned for each in now.due):
        if (plan_id := movers.get(move.job_id or move.uid)) is not None:
            bars[move.uid] = f"plan {plan_id} is moving {move.pod}"
        elif (subject := now.subjects.get(move.uid)) and subject.closed_pool:
            bars[move.uid] = subject.closed_pool
    return bars


class _Barred(CountLimit):
    """Refuses some moves outright. The key is the reason."""

    def __init__(self, reasons: Mapping[str, str]) -> None:
        self._reasons = reasons

    def key(self, move: Move) -> str | None:
        return self._reasons.get(move.pod)

    def most(self, key: str) -> int:
        return 0

    def refusal(self, batch: Sequence[Move]) -> str | None:
        return next(filter(None, map(self.key, batch)), None)


class _LiveBudgets(CountLimit):
    """What the cluster's own budgets allow at this moment."""

    spans_plans = True

    def __init__(self, budgets: Sequence[LiveBudget], uids: set[str]) -> None:
        self._allowed = {budget.name: budget.allowed for budget in budgets}
        tightest_last = sorted(budgets, key=lambda budget: -budget.allowed)
        self._names = {uid: budget.name for budget in tightest_last for uid in budget.uids if uid in uids}

    def key(self, move: Move) -> str | None:
        return self._names.get(move.pod)

    def most(self, key: str) -> int:
        return self._allowed[key]

    def describe(self, key: str) -> str:
        return f"the number of disruptions that {key} allows"
