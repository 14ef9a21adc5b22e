"""Groups. Each is a row of `jobs` that never runs, a row of `groups`, and members with consecutive ids.

Members beyond its parallelism are queued but gated, and no pool's queue sees them until they are released.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from berth_core.jobspec.grids.values import Values
from berth_core.lifecycle.group import after_members, why_it_fails
from berth_core.lifecycle.job import Transition
from berth_core.lifecycle.rules import add_successes, why_it_succeeds
from berth_core.model import EndReason, GroupPolicy, JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import BLOCKED, Gate, Kind, Stopping
from berth_ledger.events import event_log
from berth_ledger.jobs import grids, transitions
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.jobs.transitions import Where
from berth_ledger.sharing import holds

TRACED_MEMBERS = 10
_COUNTED_BY_LIST = 1000  # The members of a larger group are too many to name one by one.
_MEMBER_COLUMNS = "id, name, template_id, kind, member_index, held, traceparent"
_INHERITED = "owner, pool, submitted_at, submitted_with, submitted_by"
_UNFINISHED = "group_id = ? AND finished_at IS NULL"
_QUEUED = f"{_UNFINISHED} AND state = {JobState.QUEUED:d}"


class Group(NamedTuple):
    id: int
    policy: GroupPolicy
    first_member: int
    failed_runs: int
    failed_members: int
    stopping: int
    successes: str | None = None  # The tally of its success rules, as JSON.

    @property
    def tally(self) -> list[int]:
        return msgspec.json.decode(self.successes, type=list[int]) if self.successes else []

    @property
    def members(self) -> tuple[int, int]:
        """The first and the last id, for BETWEEN."""
        return self.first_member, self.first_member + self.policy.size - 1

    @property
    def member_ids(self) -> range:
        return range(self.first_member, self.first_member + self.policy.size)


class Member(NamedTuple):
    """One that differs from its group."""

    name: str
    template_id: int


def load(transaction: Transaction, group_id: int) -> Group:
    return load_many(transaction, [group_id])[group_id]


def load_many(transaction: Transaction, group_ids: Collection[int]) -> dict[int, Group]:
    if not group_ids:
        return {}
    rows = transaction.query(
        """SELECT g.id, g.plan, g.first_member, g.failed_runs, g.failed_members, j.stopping, g.successes
        FROM job_groups g JOIN jobs j ON j.id = g.id WHERE g.id IN ?""",
        list(group_ids),
    )
    return {group_id: Group(group_id, _decode_policy(policy), *rest) for group_id, policy, *rest in rows}


def span_of(transaction: Transaction, job_id: int) -> tuple[int, int, bool]:
    """Return a group's first and last member, or else the job's own id twice, and whether it is a group."""
    if transaction.value("SELECT kind FROM jobs WHERE id = ?", job_id) == Kind.GROUP:
        return *load(transaction, job_id).members, True
    return job_id, job_id, False


def sizes_and_deadlines(transaction: Transaction, group_ids: Collection[int]) -> dict[int, tuple[int, float]]:
    """A deadline is in seconds since 1970, or 0."""
    rows = transaction.query("SELECT id, plan, deadline_at FROM job_groups WHERE id IN ?", list(group_ids))
    return {group_id: (_decode_policy(policy).size, deadline or 0.0) for group_id, policy, deadline in rows}


def grid_values(transaction: Transaction, group_of: Mapping[int, int]) -> dict[int, Values]:
    """Given each member's group, return the values of those that are in a grid."""
    members: dict[int, list[int]] = {}
    for job_id, group_id in group_of.items():
        members.setdefault(group_id, []).append(job_id)
    if not members:
        return {}
    found = {}
    sql = "SELECT id, plan, first_member FROM job_groups WHERE id IN ?"
    for group_id, policy, first in transaction.query(sql, list(members)):
        if grid := _decode_policy(policy).grid:
            by_index = grids.load(transaction, group_id, grid, [job_id - first for job_id in members[group_id]])
            found.update({first + index: values for index, values in by_index.items()})
    return found


@functools.lru_cache(maxsize=1024)
def _decode_policy(encoded: str) -> GroupPolicy:
    return msgspec.json.decode(encoded, type=GroupPolicy)


def create(
    transaction: Transaction, policies: Mapping[int, GroupPolicy], listed: Mapping[int, Sequence[Member]]
) -> None:
    """Make jobs that were just stored into groups. Members are copies of their group unless they are `listed`."""
    policies = grids.store(transaction, policies)
    ids = transaction.take_numbers("job", sum(policy.size for policy in policies.values()))
    rows, first, firsts = [], ids.start, {}
    alike: dict[tuple[int, Kind, int], list[int]] = {}  # By size, kind of member, and how many are released.
    for group_id, policy in policies.items():
        rows.append((group_id, msgspec.json.encode(policy).decode(), first, _deadline(transaction, policy)))
        firsts[group_id], first = first, first + policy.size
        if group_id not in listed:
            alike.setdefault((policy.size, _member_kind(policy), _released_at_once(policy)), []).append(group_id)
    transaction.insert("job_groups", ("id", "plan", "first_member", "deadline_at"), rows)
    for is_gang in {policy.gang for policy in policies.values()}:
        some = [group_id for group_id, policy in policies.items() if policy.gang == is_gang]
        transaction.execute(f"UPDATE jobs SET kind = {Kind.GROUP:d}, held = ? WHERE id IN ?", int(not is_gang), some)
    for (size, kind, released), group_ids in alike.items():
        transaction.execute(
            f"""WITH RECURSIVE places (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM places WHERE i + 1 < ?)
            INSERT INTO jobs (id, name, template_id, kind, member_index, held, traceparent, group_id, {_INHERITED})
            SELECT g.first_member + i, substr(name, 1, 245) || '-' || i, template_id, {kind:d}, i,
                CASE WHEN i < ? THEN 0 ELSE 1 END, CASE WHEN i < {TRACED_MEMBERS} THEN traceparent END,
                j.id, {_INHERITED}
            FROM jobs j JOIN job_groups g ON g.id = j.id CROSS JOIN places WHERE j.id IN ?""",
            size,
            released,
            group_ids,
        )
    if listed:
        _insert_listed(transaction, policies, firsts, listed)
    event_log.emit(transaction, JobState.QUEUED, ids)


def _insert_listed(
    transaction: Transaction,
    policies: Mapping[int, GroupPolicy],
    firsts: Mapping[int, int],
    listed: Mapping[int, Sequence[Member]],
) -> None:
    rows = []
    sql = f"SELECT id, traceparent, {_INHERITED} FROM jobs WHERE id IN ?"
    for group_id, traceparent, *inherited in transaction.query(sql, list(listed)):
        kind, released = int(_member_kind(policies[group_id])), _released_at_once(policies[group_id])
        for index, member in enumerate(listed[group_id]):
            trace = traceparent if index < TRACED_MEMBERS else None
            gated = int(index >= released)
            rows.append((firsts[group_id] + index, *member, kind, index, gated, trace, group_id, *inherited))
    transaction.insert("jobs", f"{_MEMBER_COLUMNS}, group_id, {_INHERITED}".split(", "), rows)


def _member_kind(policy: GroupPolicy) -> Kind:
    return Kind.INDEXED_MEMBER if policy.indexed else Kind.MEMBER


def _released_at_once(policy: GroupPolicy) -> int:
    return 0 if policy.gang else policy.parallelism


def note_failures(transaction: Transaction, group_id: int, runs: int, members: int) -> None:
    transaction.execute(
        "UPDATE job_groups SET failed_runs = failed_runs + ?, failed_members = failed_members + ? WHERE id = ?",
        runs,
        members,
        group_id,
    )


def note_successes(transaction: Transaction, group: Group, member_ids: Collection[int]) -> None:
    """Keep a tally, since counting a large group's members at each end would take quadratic time."""
    indexes = [member - group.first_member for member in member_ids]
    tally = msgspec.json.encode(add_successes(group.policy.success_rules, group.tally, indexes)).decode()
    transaction.execute("UPDATE job_groups SET successes = ? WHERE id = ?", tally, group.id)


def stop_on_success(transaction: Transaction, group: Group) -> bool:
    """Stop the rest of a group if it has met its successPolicy, and return whether it has."""
    if group.stopping or not (why := why_it_succeeds(group.policy.success_rules, group.tally)):
        return False
    transaction.execute(f"UPDATE jobs SET stopping = {Stopping.ON_SUCCESS:d}, message = ? WHERE id = ?", why, group.id)
    members, cause = Where(_UNFINISHED, [group.id]), {"message": f"its group has succeeded: {why}"}
    _stop_members(transaction, members, EndReason.CANCELLED, Stopping.BY_BERTH, cause)
    return True


def advance(transaction: Transaction, group_ids: Iterable[int]) -> None:
    """Do what follows from changes to these groups' members: give up, release more, or finish."""
    loaded = load_many(transaction, list(group_ids))
    going_on = []
    for group in loaded.values():
        if not group.stopping and not group.policy.gang:
            if group.policy.one_success_is_enough and _has_a_success(transaction, group):
                _fail_those_between_retries(transaction, group)
            elif why := why_it_fails(group.policy, group.failed_runs, group.failed_members):
                give_up(transaction, group, why)
            elif not (group.successes and stop_on_success(transaction, group)):
                going_on.append(group)
    gated = unfinished_gates(transaction, loaded, highest=True)
    for group in going_on:
        if gated[group.id]:
            _release(transaction, group)
    finish(transaction, [group_id for group_id, gate in gated.items() if gate is None])


def unfinished_gates(transaction: Transaction, group_ids: Collection[int], *, highest: bool) -> dict[int, int | None]:
    """Return for each group the highest or lowest `held` among its unfinished members, or None if it has none."""
    if not group_ids:
        return {}
    first = "SELECT held FROM jobs WHERE group_id = g.id AND finished_at IS NULL ORDER BY held"
    sql = f"SELECT g.id, ({first} {'DESC' if highest else 'ASC'} LIMIT 1) FROM job_groups g WHERE g.id IN ?"
    return dict(transaction.query(sql, list(group_ids)))


def finish(transaction: Transaction, group_ids: list[int]) -> None:
    """End groups whose members have all finished."""
    if not group_ids:
        return
    loaded = load_many(transaction, group_ids)
    states = {each.id: counts(transaction, each) for each in loaded.values() if each.policy.size > _COUNTED_BY_LIST}
    members = [member for each in loaded.values() if each.id not in states for member in each.member_ids]
    sql = "SELECT group_id, state, count(*) FROM jobs WHERE id IN ? GROUP BY group_id, state"
    for group_id, state, count in transaction.query(sql, members):
        states.setdefault(group_id, {})[state] = count
    by_transition: dict[Transition, list[int]] = {}
    for group in loaded.values():
        cancelled = group.stopping in (Stopping.BY_USER, Stopping.BY_DEPENDENCY)
        gave_up = group.stopping == Stopping.BY_BERTH
        transition = after_members(group.policy, states[group.id], cancelled=cancelled, gave_up=gave_up)
        if group.stopping == Stopping.ON_SUCCESS:
            transition = Transition.SUCCEED_GROUP
        by_transition.setdefault(transition, []).append(group.id)
    if timed := [group.id for group in loaded.values() if group.policy.deadline_seconds]:
        transaction.execute("UPDATE job_groups SET deadline_at = NULL WHERE id IN ?", timed)
    for transition, ids in by_transition.items():
        transitions.apply(transaction, transition, ids, gated=1)


def cancel_members(
    transaction: Transaction, members: Where, user: str, reason: str, token: str, person: str | None
) -> None:
    cause = {"cancelled_at": transaction.now, "cancelled_by": user, "cancel_reason": reason, "cancelled_with": token}
    _stop_members(transaction, members, EndReason.CANCELLED, Stopping.BY_USER, cause | {"cancelled_person": person})


def give_up(transaction: Transaction, group: Group, why: str) -> None:
    transaction.execute(f"UPDATE jobs SET stopping = {Stopping.BY_BERTH:d}, message = ? WHERE id = ?", why, group.id)
    _fail_those_between_retries(transaction, group)
    lead = "stopped by Berth, since its gang has failed" if group.policy.gang else "its group has failed"
    members = Where(_UNFINISHED, [group.id])
    _stop_members(transaction, members, EndReason.GROUP_FAILED, Stopping.BY_BERTH, {"message": f"{lead}: {why}"})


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
    admit(transaction, [group.id])


def admit(transaction: Transaction, group_ids: Collection[int]) -> None:
    """Do what follows when groups, or some of their members, have been blocked or let in.

    A group's deadline counts from when it is let in, or else a long wait would fail it before its start.
    """
    if not group_ids:
        return
    sql = "SELECT id, state, waits FROM jobs WHERE id IN ? AND finished_at + 0 IS NULL AND stopping = 0"
    rows = transaction.query(sql, list(group_ids))
    loaded = load_many(transaction, [row[0] for row in rows])
    lowest = unfinished_gates(transaction, loaded, highest=False)
    for group_id, state, waits in rows:
        group, blocked = loaded[group_id], waits & BLOCKED
        if group.policy.deadline_seconds and state == JobState.QUEUED:
            if blocked or lowest[group_id] == Gate.BLOCKED:
                transaction.execute("UPDATE job_groups SET deadline_at = NULL WHERE id = ?", group_id)
            else:
                sql = "UPDATE job_groups SET deadline_at = coalesce(deadline_at, ?) WHERE id = ?"
                transaction.execute(sql, _deadline(transaction, group.policy), group_id)
        if group.policy.gang:
            continue
        if not blocked:
            _release(transaction, group)
        elif lowest[group_id] == Gate.OPEN:
            sql = f"UPDATE jobs SET held = 1 WHERE {_QUEUED} AND held = 0 RETURNING id"
            withdrawn = [member for (member,) in transaction.query(sql, group_id)]
            holds.release(transaction, withdrawn)
            event_log.emit(transaction, event_log.RELEASED, withdrawn)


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


def most_runs(transaction: Transaction, group: Group) -> int:
    return int(transaction.value("SELECT max(runs) FROM jobs WHERE id BETWEEN ? AND ?", *group.members) or 0)


def first_released(transaction: Transaction, group_id: int) -> int | None:
    """Return the lowest member that waits for a node rather than for its turn."""
    found: int | None = transaction.value(
        f"SELECT id FROM jobs WHERE {_QUEUED} AND held = 0 ORDER BY id LIMIT 1", group_id
    )
    return found


def _has_a_success(transaction: Transaction, group: Group) -> bool:
    sql = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND state = {JobState.SUCCEEDED:d} LIMIT 1"
    return bool(transaction.value(sql, *group.members))


def _deadline(transaction: Transaction, policy: GroupPolicy) -> float | None:
    return transaction.now + policy.deadline_seconds if policy.deadline_seconds else None


def _release(transaction: Transaction, group: Group) -> None:
    gated = f"SELECT id FROM jobs WHERE {_UNFINISHED} AND held = 1 ORDER BY id LIMIT ?"
    count = "SELECT count(*) FROM jobs WHERE group_id = g.id AND finished_at IS NULL AND held = 0"
    limited = group.policy.parallelism < group.policy.size
    sql = f"SELECT ({count if limited else 0}) FROM jobs g WHERE id = ? AND waits & {BLOCKED} = 0"
    if (under_way := transaction.value(sql, group.id)) is None:
        return
    released = [row[0] for row in transaction.query(gated, group.id, max(group.policy.parallelism - under_way, 0))]
    transaction.execute("UPDATE jobs SET held = 0 WHERE id IN ?", released)
    event_log.emit(transaction, event_log.RELEASED, released)


def _stop_members(
    transaction: Transaction, members: Where, reason: EndReason, by: Stopping, cause: Mapping[str, object]
) -> None:
    """Cancel the queued members, and ask for the others' runs to be stopped. `cause` has the columns that say why."""
    finish_jobs(transaction, Transition.CANCEL, members, stopping=int(by), **cause)
    columns = ", ".join(f"{name} = ?" for name in cause)
    sql = f"UPDATE jobs SET stopping = {by:d}, {columns} WHERE {members.sql} AND stopping = 0 RETURNING id, runs"
    stop_runs(transaction, transaction.query(sql, *cause.values(), *members.parameters), reason)


def _fail_those_between_retries(transaction: Transaction, group: Group) -> None:
    """A member that waits for a retry which will not come has failed, and not been stopped."""
    ignored = "OR (runs > 0 AND not_before > 0)" if group.policy.failure_rules else ""
    finish_jobs(transaction, Transition.REJECT, Where(f"{_UNFINISHED} AND (failures > 0 {ignored})", [group.id]))
