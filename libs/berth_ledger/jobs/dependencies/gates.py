"""Keeps queued jobs out of their pool's queue while they wait for others or are suspended, which users call held."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import BLOCKED, Gate, Kind, Waits
from berth_ledger.events import event_log
from berth_ledger.jobs import gangs, groups
from berth_ledger.sharing import holds


class Standing(NamedTuple):
    id: int
    kind: int
    group_id: int | None
    state: int
    stopping: int
    gate: int
    waits: int


def read(transaction: Transaction, ids: list[int]) -> list[Standing]:
    sql = "SELECT id, kind, group_id, state, stopping, held, waits FROM jobs WHERE id IN ?"
    return list(map(Standing._make, transaction.query(sql, ids)))


def suspend(transaction: Transaction, ids: list[int]) -> list[int]:
    """Keep queued jobs and groups out of the queue until `resume`. Return those that were not suspended before.

    A member of a gang stands for its gang. Whatever has a run or has finished is left alone, as is a running group.
    """
    return _set_suspended(transaction, ids, True)


def resume(transaction: Transaction, ids: list[int]) -> list[int]:
    """Return those that were suspended. They may still wait for other jobs."""
    return _set_suspended(transaction, ids, False)


def _set_suspended(transaction: Transaction, ids: list[int], suspended: bool) -> list[int]:
    changes = [
        (job, job.waits ^ Waits.SUSPENDED)
        for job in read(transaction, gangs.widen(transaction, ids))
        if job.state == JobState.QUEUED and not job.stopping and bool(job.waits & Waits.SUSPENDED) != suspended
    ]
    groups.admit(transaction, set_waits(transaction, changes))
    return sorted(job.id for job, _ in changes)


def set_waits(transaction: Transaction, changes: Iterable[tuple[Standing, int]]) -> set[int]:
    """Store queued jobs' new `waits`, with the gates that follow. Return the groups that are due `groups.admit`."""
    changes = list(changes)
    group_ids = {job.id for job, _ in changes if job.kind == Kind.GROUP}
    gang_ids = gangs.among(transaction, group_ids)
    alike = defaultdict(list)
    opened, closed = [], []
    for job, waits in changes:
        gate = job.gate
        if job.kind != Kind.GROUP or job.id in gang_ids:
            if waits & BLOCKED:
                gate = Gate.BLOCKED
            elif gate == Gate.BLOCKED:
                gate = Gate.BY_GROUP if job.group_id else Gate.OPEN
        if (gate, waits) != (job.gate, job.waits):
            alike[int(gate), waits].append(job.id)
        if gate != job.gate:
            if job.group_id:
                group_ids.add(job.group_id)
            if gate == Gate.OPEN:
                opened.append(job.id)
            elif job.gate == Gate.OPEN:
                closed.append(job.id)
    for (gate, waits), ids in alike.items():
        transaction.execute("UPDATE jobs SET held = ?, waits = ? WHERE id IN ?", gate, waits, ids)
    if closed:
        holds.release(transaction, closed)
    event_log.emit(transaction, event_log.RELEASED, opened + closed)
    return group_ids
