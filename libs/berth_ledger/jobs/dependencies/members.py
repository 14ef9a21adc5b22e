"""Finding the member that speaks for a group, and the group that stands for a member."""

from collections.abc import Sequence

from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Gate, Stopping
from berth_ledger.jobs import groups


def wholes(transaction: Transaction, ids: Sequence[int]) -> dict[int, int]:
    """Return for those of the jobs that are kept their group, or else themselves."""
    return dict(transaction.query("SELECT id, coalesce(group_id, id) FROM jobs WHERE id IN ?", list(ids)))


def first_blocked(transaction: Transaction, group_id: int) -> int | None:
    """Return a member that waits or is suspended, unless another waits only for its turn in the group."""
    sql = "SELECT id FROM jobs WHERE group_id = ? AND finished_at IS NULL AND held = ? ORDER BY id LIMIT 1"
    if transaction.value(sql, group_id, int(Gate.BY_GROUP)):
        return None
    found: int | None = transaction.value(sql, group_id, int(Gate.BLOCKED))
    return found


def first_cancelled(transaction: Transaction, group: groups.Group) -> int | None:
    """Return a member that a condition cancelled."""
    sql = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND stopping = {Stopping.BY_DEPENDENCY:d} ORDER BY id LIMIT 1"
    found: int | None = transaction.value(sql, *group.members)
    return found
