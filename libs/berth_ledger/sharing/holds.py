"""Holds: room on a node that is kept for a named job, even while others still use it."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from berth_ledger.db.database import Transaction
from berth_ledger.events import event_log


class HoldKind(IntEnum):
    """Stored by number."""

    PASSED_OVER = 1
    PREEMPTION = 2
    MOVE = 3  # The target of a job that is being moved.
    MADE_ROOM = 4  # What a plan of moves clears for a waiting job.


PLANNED = (HoldKind.MOVE, HoldKind.MADE_ROOM)  # Only their plan ends or replaces these.


class Hold(NamedTuple):
    job_id: int
    holder_id: int  # The job's gang, or the job itself.
    kind: int
    pool: str
    cluster: str
    node: str
    made_at: float


class ClusterHold(NamedTuple):
    """A hold as its agent needs it."""

    job_id: int
    holder_id: int
    node: str
    shape: bytes
    kind: int

    @property
    def gang_id(self) -> int:
        return 0 if self.holder_id == self.job_id else self.holder_id

    @property
    def lends(self) -> bool:
        return self.kind == HoldKind.PASSED_OVER


def put(transaction: Transaction, holds: Sequence[Hold]) -> None:
    """Replace whatever is kept for these holders."""
    transaction.execute("DELETE FROM holds WHERE holder_id IN ?", list({hold.holder_id for hold in holds}))
    transaction.insert("holds", Hold._fields, holds)
    _note_change(transaction)


def release(transaction: Transaction, ids: list[int]) -> None:
    """Drop the holds of these jobs or gangs."""
    if transaction.query("DELETE FROM holds WHERE job_id IN ? OR holder_id IN ? RETURNING job_id", ids, ids):
        _note_change(transaction)


def release_kind(transaction: Transaction, holder_ids: list[int], kind: HoldKind) -> None:
    """Drop the holds of these jobs or gangs, unless they have since been kept for another reason."""
    sql = "DELETE FROM holds WHERE holder_id IN ? AND kind = ? RETURNING job_id"
    if transaction.query(sql, holder_ids, int(kind)):
        _note_change(transaction)


def is_planned(transaction: Transaction, holder_id: int) -> bool:
    sql = "SELECT 1 FROM holds WHERE holder_id = ? AND kind IN ?"
    return bool(transaction.value(sql, holder_id, [int(kind) for kind in PLANNED]))


def release_finished(transaction: Transaction) -> None:
    """Drop the holds of jobs that have ended."""
    sql = "SELECT job_id FROM holds WHERE (SELECT finished_at FROM jobs WHERE id = job_id) IS NOT NULL"
    if rows := transaction.query(sql):
        release(transaction, [job_id for (job_id,) in rows])


def of_pool(transaction: Transaction, pool: str) -> list[Hold]:
    rows = transaction.query(f"SELECT {', '.join(Hold._fields)} FROM holds WHERE pool = ? ORDER BY job_id", pool)
    return [Hold(*row) for row in rows]


def version(transaction: Transaction) -> int:
    """Return a number that grows with every change to any hold."""
    return transaction.last_number("hold")


def in_cluster(transaction: Transaction, cluster: str) -> list[ClusterHold]:
    rows = transaction.query(
        """SELECT h.job_id, h.holder_id, h.node, t.shape, h.kind FROM holds h JOIN jobs j ON j.id = h.job_id
        JOIN templates t ON t.id = j.template_id WHERE h.cluster = ?""",
        cluster,
    )
    return [ClusterHold(*row) for row in rows]


def _note_change(transaction: Transaction) -> None:
    transaction.execute("UPDATE counters SET value = value + 1 WHERE name = 'hold'")
    event_log.signal(transaction, event_log.HOLDS_CHANGED)
    transaction.announce("orders")
