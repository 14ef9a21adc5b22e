"""Plans of moves as they are stored: their rows, and how to read them."""

import json
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from berth_core.errors import NotFoundError
from berth_ledger.db.database import Row, Transaction


class PlanState(IntEnum):
    """Stored by number."""

    PROPOSED = 1
    RUNNING = 2
    PAUSED = 3
    STOPPING = 4  # It was cancelled or has failed, and sees the moves under way to their end.
    SUCCEEDED = 5
    HALTED = 6
    CANCELLED = 7


class MoveState(IntEnum):
    """Stored by number."""

    WAITING = 1
    MOVING = 2
    DONE = 3
    SKIPPED = 4  # Its subject had ended or left by itself.
    FAILED = 5
    CANCELLED = 6  # Its plan ended before it began.


class Draft(NamedTuple):
    """What a plan is made with."""

    cluster: str
    purpose: str
    created_by: str
    moves_per_batch: int | None = None  # In a stream, moves at a time.
    budgets: Mapping[str, int] = {}  # Moves at a time, by workload.
    drain: Sequence[str] = ()  # Nodes that applying cordons.
    room_for: int = 0  # A waiting job or gang,
    room: Mapping[int, str] = {}  # and the node that applying holds for it, or for each member.
    details: bytes = b""  # For the review: the gain, what is fixed. The ledger does not read it.


class MovePlan(NamedTuple):
    id: int
    draft: Draft
    state: PlanState
    reason: str  # Why it halted, was cancelled, or succeeded early.
    streaming: bool
    created_at: float
    applied_by: str
    applied_at: float | None
    finished_at: float | None
    traceparent: str
    version: int  # Grows with every change to the plan or its moves.


class PlannedMove(NamedTuple):
    pod: str  # A name that is unique in the plan. For a workload pod, namespace/name.
    workload: str
    source: str
    target: str
    uid: str  # Of the run or the pod.
    job_id: int = 0  # 0 for a workload pod.
    batch: int = 0
    ring: int = 0  # The moves of a ring share a number above 0.


class StoredMove(NamedTuple):
    number: int  # From 1 within its plan.
    planned: PlannedMove
    state: MoveState
    message: str  # What it waits for, or why it ended as it did.
    started_at: float | None
    finished_at: float | None


_PLAN_COLUMNS = f"draft, details, id, {', '.join(MovePlan._fields[2:])}"
MOVE_COLUMNS = f"number, state, message, started_at, finished_at, {', '.join(PlannedMove._fields)}"


def store(transaction: Transaction, draft: Draft, moves: Sequence[PlannedMove]) -> int:
    """Return the new plan's id. Nothing else changes until it is applied."""
    (plan_id,) = transaction.take_numbers("plan", 1)
    transaction.insert(
        "plans",
        ("id", "cluster", "draft", "details", "created_at"),
        [(plan_id, draft.cluster, encode_draft(draft), draft.details, transaction.now)],
    )
    insert_moves(transaction, plan_id, moves)
    return plan_id


def insert_moves(transaction: Transaction, plan_id: int, moves: Sequence[PlannedMove]) -> None:
    last = transaction.value("SELECT max(number) FROM moves WHERE plan_id = ?", plan_id) or 0
    rows = [(plan_id, number, *move) for number, move in enumerate(moves, last + 1)]
    transaction.insert("moves", ("plan_id", "number", *PlannedMove._fields), rows)


def encode_draft(draft: Draft) -> str:
    return json.dumps({key: value for key, value in draft._asdict().items() if key != "details"})


def load(transaction: Transaction, plan_id: int) -> MovePlan:
    for row in transaction.query(f"SELECT {_PLAN_COLUMNS} FROM plans WHERE id = ?", plan_id):
        return _read_plan(row)
    if 0 < plan_id <= transaction.last_number("plan"):
        message = f"plan {plan_id} is no longer kept. retention.jobSeconds sets how long plans stay."
    else:
        message = f'there is no plan {plan_id}. "berth moves list" shows the plans.'
    raise NotFoundError("NO_SUCH_PLAN", message)


def newest(transaction: Transaction, limit: int, before: int = 0) -> list[MovePlan]:
    """Return a page of plans, newest first. `before` is the last id of the page before."""
    sql = f"SELECT {_PLAN_COLUMNS} FROM plans WHERE id < ? ORDER BY id DESC LIMIT ?"
    return [_read_plan(row) for row in transaction.query(sql, before or 2**62, limit)]


def active(transaction: Transaction) -> list[MovePlan]:
    """Return the plans that have been applied and have not ended, oldest first."""
    sql = f"SELECT {_PLAN_COLUMNS} FROM plans WHERE applied_at IS NOT NULL AND finished_at IS NULL ORDER BY id"
    return [_read_plan(row) for row in transaction.query(sql)]


def moves_of(transaction: Transaction, plan_id: int) -> list[StoredMove]:
    sql = f"SELECT {MOVE_COLUMNS} FROM moves WHERE plan_id = ? ORDER BY number"
    return [read_move(row) for row in transaction.query(sql, plan_id)]


def count_moves(transaction: Transaction, plan_ids: list[int]) -> dict[int, dict[MoveState, int]]:
    counts: dict[int, dict[MoveState, int]] = {plan_id: {} for plan_id in plan_ids}
    sql = "SELECT plan_id, state, count(*) FROM moves WHERE plan_id IN ? GROUP BY plan_id, state"
    for plan_id, state, count in transaction.query(sql, plan_ids):
        counts[plan_id][MoveState(state)] = count
    return counts


def note_change(transaction: Transaction, plan_id: int) -> None:
    """Wakes those who listen for "orders"."""
    transaction.execute("UPDATE plans SET version = version + 1 WHERE id = ?", plan_id)
    transaction.announce("orders")


def read_move(row: Row) -> StoredMove:
    number, state, message, started_at, finished_at, *planned = row
    return StoredMove(number, PlannedMove(*planned), MoveState(state), message, started_at, finished_at)


def _read_plan(row: Row) -> MovePlan:
    encoded, details, plan_id, state, reason, streaming, *rest = row
    draft = Draft(**json.loads(encoded), details=bytes(details))
    draft = draft._replace(room={int(job_id): node for job_id, node in draft.room.items()})
    return MovePlan(plan_id, draft, PlanState(state), reason, bool(streaming), *rest)
