"""Groups. Each is a row of `jobs` that never runs, a row of `groups`, and members with consecutive ids.

Members beyond its parallelism are queued but `held`, and no pool's queue sees them until they are released.
"""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from berth_core.lifecycle.group import final_state, why_it_fails
from berth_core.model import EndReason, GroupPolicy, JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Kind, Stopping
from berth_ledger.events import event_log
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.sharing import holds

_TRACED_MEMBERS = 10
_UNFINISHED = "group_id = ? AND finished_at IS NULL"
_QUEUED = f"{_UNFINISHED} AND state = {JobState.QUEUED:d}"


class Group(NamedTuple):
    id: int
    plan: GroupPolicy
    first_member: int
    failed_runs: int
    failed_members: int
    stopping: int

    @property
    def members(self) -> tuple[int, int]:
        """The first and the last id, for BETWEEN."""
        return self.first_member, self.first_member + self.plan.size - 1


def load(transaction: Transaction, group_id: int) -> Group:
    ((plan, *rest),) = transaction.query(
        """SELECT g.plan, g.first_member, g.failed_runs, g.failed_members, j.stopping
        FROM job_groups g JOIN jobs j ON j.id = g.id WHERE g.id = ?""",
        group_id,
    )
    return Group(group_id, msgspec.json.decode(plan, type=GroupPolicy), *rest)


def create(transaction: Transaction, group_id: int, plan: GroupPolicy) -> None:
    """Make a job that was just stored into a group."""
    members = transaction.take_numbers("job", plan.size)
    row = group_id, msgspec.json.encode(plan).decode(), members.start, _deadline(transaction, plan)
    transaction.insert("job_groups", ("id", "plan", "first_member", "deadline_at"), [row])
    transaction.execute(f"UPDATE jobs SET kind = {Kind.GROUP:d}, held = ? WHERE id = ?", int(not plan.gang), group_id)
    transaction.execute(
        f"""WITH RECURSIVE places (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM places WHERE i + 1 < ?)
        INSERT INTO jobs (id, name, owner, pool, template_id, submitted_at,
            submitted_with, kind, group_id, member_index, held)
        SELECT CAST(? AS BIGINT) + i, substr(name, 1, 245) || '-' || i, owner, pool, template_id, submitted_at,
            submitted_with,
            {Kind.INDEXED_MEMBER if plan.indexed else Kind.MEMBER:d}, id, i, CASE WHEN i < ? THEN 0 ELSE 1 END
        FROM jobs CROSS JOIN places WHERE id = ?""",
        plan.size,
        members.start,
        0 if plan.gang else plan.parallelism,
        group_id,
    )
    if traceparent := transaction.value("SELECT traceparent FROM jobs WHERE id = ?", group_id):
        transaction.execute(
            "UPDATE jobs SET traceparent = ? WHERE id IN ?", traceparent, list(members[:_TRACED_MEMBERS])
        )
    event_log.emit(transaction, JobState.QUEUED, members)


def note_started(transaction: Transaction, group_ids: list[int]) -> None:
    rows = transaction.query(
        f"UPDATE jobs SET state = {JobState.RUNNING:d} WHERE id IN ? AND state = {JobState.QUEUED:d} RETURNING id",
        group_ids,
    )
    event_log.emit(transaction, JobState.RUNNING, [group_id for (group_id,) in rows])


def note_failures(transaction: Transaction, group_id: int, runs: int, members: int) -> None:
    transaction.execute(
        "UPDATE job_groups SET failed_runs = failed_runs + ?, failed_members = failed_members + ? WHERE id = ?",
        runs,
        members,
        group_id,
    )


def advance(transaction: Transaction, group_ids: Iterable[int]) -> None:
    """Do what follows from changes to these groups' members: give up, release more, or finish."""
    for group_id in group_ids:
        group = load(transaction, group_id)
        if not group.stopping and not group.plan.gang:
            if group.plan.one_success_is_enough and _first_in_state(transaction, group, JobState.SUCCEEDED):
                _end_queued(transaction, group_id, JobState.FAILED, "failures > 0")
            elif why := why_it_fails(group.plan, group.failed_runs, group.failed_members):
                give_up(transaction, group, why)
            else:
                _release(transaction, group)
        if not transaction.value(f"SELECT 1 FROM jobs WHERE {_UNFINISHED} LIMIT 1", group_id):
            _finish(transaction, load(transaction, group_id))


def cancel_members(transaction: Transaction, group_id: int, user: str, reason: str, token: str) -> None:
    marks = f"stopping = {Stopping.BY_USER:d}, cancelled_at = ?, cancelled_by = ?, cancel_reason = ?"
    marks += ", cancelled_with = ?"
    _stop_members(transaction, group_id, EndReason.CANCELLED, marks, transaction.now, user, reason, token)


def give_up(transaction: Transaction, group: Group, why: str) -> None:
    marks = f"stopping = {Stopping.BY_BERTH:d}, message = ?"
    transaction.execute(f"UPDATE jobs SET {marks} WHERE id = ?", why, group.id)
    # A member that waits for its retry has failed, not been stopped.
    _end_queued(transaction, group.id, JobState.FAILED, "failures > 0")
    lead = "stopped by Berth, since its gang has failed" if group.plan.gang else "its group has failed"
    _stop_members(transaction, group.id, EndReason.GROUP_FAILED, marks, f"{lead}: {why}")


def finish_jobs(transaction: Transaction, job_ids: list[int], state: JobState) -> None:
    """End jobs that have no open run. The caller must advance their groups."""
    if job_ids:
        transaction.execute(
            "UPDATE jobs SET state = ?, finished_at = ? WHERE id IN ?", int(state), transaction.now, job_ids
        )
        event_log.emit(transaction, state, job_ids)
        holds.release_finished(transaction)


def reset_limits(transaction: Transaction, group: Group) -> None:
    transaction.execute(
        "UPDATE job_groups SET failed_runs = 0, failed_members = 0, deadline_at = ? WHERE id = ?",
        _deadline(transaction, group.plan),
        group.id,
    )


def reopen(transaction: Transaction, group: Group) -> None:
    """Start afresh with the members that a retry has queued again."""
    reset_limits(transaction, group)
    if transaction.query(
        f"""UPDATE jobs SET state = {JobState.QUEUED:d}, finished_at = NULL, stopping = 0, message = NULL
        WHERE id = ? AND finished_at IS NOT NULL RETURNING id""",
        group.id,
    ):
        event_log.emit(transaction, JobState.QUEUED, [group.id])
    _release(transaction, group)


def overdue(transaction: Transaction) -> list[int]:
    return [row[0] for row in transaction.query("SELECT id FROM job_groups WHERE deadline_at <= ?", transaction.now)]


def enforce_deadlines(transaction: Transaction) -> None:
    for group_id in overdue(transaction):
        transaction.execute("UPDATE job_groups SET deadline_at = NULL WHERE id = ?", group_id)
        group = load(transaction, group_id)
        if not group.stopping:
            give_up(transaction, group, f"it has passed its deadline of {group.plan.deadline_seconds:,} s")
            advance(transaction, [group_id])


def counts(transaction: Transaction, group: Group) -> dict[int, int]:
    return dict(
        transaction.query("SELECT state, count(*) FROM jobs WHERE id BETWEEN ? AND ? GROUP BY state", *group.members)
    )


def count_unfinished(transaction: Transaction, group_id: int) -> int:
    return int(transaction.value(f"SELECT count(*) FROM jobs WHERE {_UNFINISHED}", group_id))


def first_failure(transaction: Transaction, group: Group) -> int | None:
    return _first_in_state(transaction, group, JobState.FAILED)


def first_released(transaction: Transaction, group_id: int) -> int | None:
    """Return the lowest member that waits for a node rather than for its turn."""
    found: int | None = transaction.value(
        f"SELECT id FROM jobs WHERE {_QUEUED} AND held = 0 ORDER BY id LIMIT 1", group_id
    )
    return found


def _first_in_state(transaction: Transaction, group: Group, state: JobState) -> int | None:
    found: int | None = transaction.value(
        "SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND state = ? ORDER BY finished_at, id LIMIT 1",
        *group.members,
        int(state),
    )
    return found


def _deadline(transaction: Transaction, plan: GroupPolicy) -> float | None:
    return transaction.now + plan.deadline_seconds if plan.deadline_seconds else None


def _release(transaction: Transaction, group: Group) -> None:
    held = f"SELECT id FROM jobs WHERE {_UNFINISHED} AND held = 1 ORDER BY id LIMIT ?"
    if not transaction.query(held, group.id, 1):
        return
    under_way = transaction.value(f"SELECT count(*) FROM jobs WHERE {_UNFINISHED} AND held = 0", group.id)
    released = [row[0] for row in transaction.query(held, group.id, max(group.plan.parallelism - under_way, 0))]
    transaction.execute("UPDATE jobs SET held = 0 WHERE id IN ?", released)
    event_log.emit(transaction, event_log.RELEASED, released)


def _stop_members(transaction: Transaction, group_id: int, reason: EndReason, marks: str, *values: object) -> None:
    _end_queued(transaction, group_id, JobState.CANCELLED, "1 = 1", f", {marks}", *values)
    live = transaction.query(
        f"UPDATE jobs SET {marks} WHERE {_UNFINISHED} AND stopping = 0 RETURNING id, runs", *values, group_id
    )
    stop_runs(transaction, live, reason)


def _end_queued(
    transaction: Transaction, group_id: int, state: JobState, condition: str, marks: str = "", *values: object
) -> None:
    rows = transaction.query(
        f"UPDATE jobs SET state = {state:d}, finished_at = ?{marks} WHERE {_QUEUED} AND {condition} RETURNING id",
        transaction.now,
        *values,
        group_id,
    )
    event_log.emit(transaction, state, [job_id for (job_id,) in rows])
    if rows:
        holds.release_finished(transaction)


def _finish(transaction: Transaction, group: Group) -> None:
    cancelled, gave_up = group.stopping == Stopping.BY_USER, group.stopping == Stopping.BY_BERTH
    state = final_state(group.plan, counts(transaction, group), cancelled=cancelled, gave_up=gave_up)
    transaction.execute("UPDATE job_groups SET deadline_at = NULL WHERE id = ?", group.id)
    transaction.execute(
        "UPDATE jobs SET state = ?, finished_at = ?, held = 1 WHERE id = ?", int(state), transaction.now, group.id
    )
    event_log.emit(transaction, state, [group.id])
