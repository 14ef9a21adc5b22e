"""Groups. Each is a row of `jobs` that never runs, a row of `groups`, and members with consecutive ids.

Members beyond its parallelism are queued but gated, and no pool's queue sees them until they are released.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from berth_core.lifecycle.group import after_members, why_it_fails
from berth_core.lifecycle.job import Transition
from berth_core.model import EndReason, GroupPolicy, JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Kind, Stopping
from berth_ledger.events import event_log
from berth_ledger.jobs import transitions
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.jobs.transitions import Where
from berth_ledger.sharing import holds

_TRACED_MEMBERS = 10
_UNFINISHED = "group_id = ? AND finished_at IS NULL"
_QUEUED = f"{_UNFINISHED} AND state = {JobState.QUEUED:d}"


class Group(NamedTuple):
    id: int
    policy: GroupPolicy
    first_member: int
    failed_runs: int
    failed_members: int
    stopping: int

    @property
    def members(self) -> tuple[int, int]:
        """The first and the last id, for BETWEEN."""
        return self.first_member, self.first_member + self.policy.size - 1


def load(transaction: Transaction, group_id: int) -> Group:
    ((policy, *rest),) = transaction.query(
        """SELECT g.plan, g.first_member, g.failed_runs, g.failed_members, j.stopping
        FROM job_groups g JOIN jobs j ON j.id = g.id WHERE g.id = ?""",
        group_id,
    )
    return Group(group_id, msgspec.json.decode(policy, type=GroupPolicy), *rest)


def create(transaction: Transaction, group_id: int, policy: GroupPolicy) -> None:
    """Make a job that was just stored into a group."""
    members = transaction.take_numbers("job", policy.size)
    row = group_id, msgspec.json.encode(policy).decode(), members.start, _deadline(transaction, policy)
    transaction.insert("job_groups", ("id", "plan", "first_member", "deadline_at"), [row])
    transaction.execute(f"UPDATE jobs SET kind = {Kind.GROUP:d}, held = ? WHERE id = ?", int(not policy.gang), group_id)
    transaction.execute(
        f"""WITH RECURSIVE places (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM places WHERE i + 1 < ?)
        INSERT INTO jobs (id, name, owner, pool, template_id, submitted_at,
            submitted_with, kind, group_id, member_index, held)
        SELECT CAST(? AS BIGINT) + i, substr(name, 1, 245) || '-' || i, owner, pool, template_id, submitted_at,
            submitted_with,
            {Kind.INDEXED_MEMBER if policy.indexed else Kind.MEMBER:d}, id, i, CASE WHEN i < ? THEN 0 ELSE 1 END
        FROM jobs CROSS JOIN places WHERE id = ?""",
        policy.size,
        members.start,
        0 if policy.gang else policy.parallelism,
        group_id,
    )
    if traceparent := transaction.value("SELECT traceparent FROM jobs WHERE id = ?", group_id):
        transaction.execute(
            "UPDATE jobs SET traceparent = ? WHERE id IN ?", traceparent, list(members[:_TRACED_MEMBERS])
        )
    event_log.emit(transaction, JobState.QUEUED, members)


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
        if not group.stopping and not group.policy.gang:
            if group.policy.one_success_is_enough and _first_in_state(transaction, group, JobState.SUCCEEDED):
                _fail_those_between_retries(transaction, group_id)
            elif why := why_it_fails(group.policy, group.failed_runs, group.failed_members):
                give_up(transaction, group, why)
            else:
                _release(transaction, group)
        if not transaction.value(f"SELECT 1 FROM jobs WHERE {_UNFINISHED} LIMIT 1", group_id):
            _finish(transaction, load(transaction, group_id))


def cancel_members(transaction: Transaction, group_id: int, user: str, reason: str, token: str) -> None:
    cause = {"cancelled_at": transaction.now, "cancelled_by": user, "cancel_reason": reason, "cancelled_with": token}
    _stop_members(transaction, group_id, EndReason.CANCELLED, Stopping.BY_USER, cause)


def give_up(transaction: Transaction, group: Group, why: str) -> None:
    transaction.execute(f"UPDATE jobs SET stopping = {Stopping.BY_BERTH:d}, message = ? WHERE id = ?", why, group.id)
    _fail_those_between_retries(transaction, group.id)
    lead = "stopped by Berth, since its gang has failed" if group.policy.gang else "its group has failed"
    _stop_members(transaction, group.id, EndReason.GROUP_FAILED, Stopping.BY_BERTH, {"message": f"{lead}: {why}"})


def finish_jobs(transaction: Transaction, transition: Transition, jobs: list[int] | Where, **columns: object) -> None:
    """End jobs that have no open run, and free the room that was held for them. The caller advances their groups."""
    if transitions.apply(transaction, transition, jobs, "id", **columns):
        holds.release_finished(transaction)


def reset_limits(transaction: Transaction, group: Group) -> None:
    transaction.execute(
        "UPDATE job_groups SET failed_runs = 0, failed_members = 0, deadline_at = ? WHERE id = ?",
        _deadline(transaction, group.policy),
        group.id,
    )


def reopen(transaction: Transaction, group: Group) -> None:
    """Start afresh with the members that a retry has queued again."""
    reset_limits(transaction, group)
    finished = Where("id = ? AND finished_at IS NOT NULL", [group.id])
    transitions.apply(transaction, Transition.REQUEUE_GROUP, finished, stopping=0, message=None)
    _release(transaction, group)


def overdue(transaction: Transaction) -> list[int]:
    return [row[0] for row in transaction.query("SELECT id FROM job_groups WHERE deadline_at <= ?", transaction.now)]


def enforce_deadlines(transaction: Transaction) -> None:
    for group_id in overdue(transaction):
        transaction.execute("UPDATE job_groups SET deadline_at = NULL WHERE id = ?", group_id)
        group = load(transaction, group_id)
        if not group.stopping:
            give_up(transaction, group, f"it has passed its deadline of {group.policy.deadline_seconds:,} s")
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


def _deadline(transaction: Transaction, policy: GroupPolicy) -> float | None:
    return transaction.now + policy.deadline_seconds if policy.deadline_seconds else None


def _release(transaction: Transaction, group: Group) -> None:
    gated = f"SELECT id FROM jobs WHERE {_UNFINISHED} AND held = 1 ORDER BY id LIMIT ?"
    if not transaction.query(gated, group.id, 1):
        return
    under_way = transaction.value(f"SELECT count(*) FROM jobs WHERE {_UNFINISHED} AND held = 0", group.id)
    released = [row[0] for row in transaction.query(gated, group.id, max(group.policy.parallelism - under_way, 0))]
    transaction.execute("UPDATE jobs SET held = 0 WHERE id IN ?", released)
    event_log.emit(transaction, event_log.RELEASED, released)


def _stop_members(
    transaction: Transaction, group_id: int, reason: EndReason, by: Stopping, cause: Mapping[str, object]
) -> None:
    """Cancel the queued members, and ask for the others' runs to be stopped. `cause` has the columns that say why."""
    finish_jobs(transaction, Transition.CANCEL, Where(_UNFINISHED, [group_id]), stopping=int(by), **cause)
    columns = ", ".join(f"{name} = ?" for name in cause)
    sql = f"UPDATE jobs SET stopping = {by:d}, {columns} WHERE {_UNFINISHED} AND stopping = 0 RETURNING id, runs"
    stop_runs(transaction, transaction.query(sql, *cause.values(), group_id), reason)


def _fail_those_between_retries(transaction: Transaction, group_id: int) -> None:
    """A member that waits for a retry which will not come has failed, and not been stopped."""
    finish_jobs(transaction, Transition.REJECT, Where(f"{_UNFINISHED} AND failures > 0", [group_id]))


def _finish(transaction: Transaction, group: Group) -> None:
    cancelled, gave_up = group.stopping == Stopping.BY_USER, group.stopping == Stopping.BY_BERTH
    transition = after_members(group.policy, counts(transaction, group), cancelled=cancelled, gave_up=gave_up)
    transaction.execute("UPDATE job_groups SET deadline_at = NULL WHERE id = ?", group.id)
    transitions.apply(transaction, transition, [group.id], gated=1)
