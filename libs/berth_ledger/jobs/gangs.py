"""Gangs: groups whose members start, stop and return to the queue together.

A gang that waits is its own row, queued and not gated, while all its members are gated. At any other time its own row
is gated. A member whose run has ended is gated until the last one has, so no queue ever sees part of a gang.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from berth_core.lifecycle.job import Transition, after_run
from berth_core.model import EndReason, GroupPolicy, JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import MAX_RUNS
from berth_ledger.events import event_log
from berth_ledger.jobs import groups, transitions
from berth_ledger.jobs.groups import Group
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.jobs.transitions import Where

_MEMBERS = "id BETWEEN ? AND ?"
_LIVE = f"{_MEMBERS} AND finished_at IS NULL AND held = 0"


class End(NamedTuple):
    """How a member's run ended."""

    job_id: int
    number: int
    reason: EndReason
    was_asked: bool  # Berth had asked for it to stop.
    may_have_started: bool
    once: bool  # Its command may not start a second time.


def among(transaction: Transaction, group_ids: Collection[int]) -> set[int]:
    """Return those of the groups that are gangs."""
    if not group_ids:
        return set()
    rows = transaction.query("SELECT id, plan FROM job_groups WHERE id IN ?", list(group_ids))
    return {group_id for group_id, policy in rows if msgspec.json.decode(policy, type=GroupPolicy).gang}


def widen(transaction: Transaction, ids: list[int]) -> list[int]:
    """Put each gang in the place of its members."""
    sql = "SELECT id, group_id FROM jobs WHERE id IN ? AND group_id IS NOT NULL"
    parents: dict[int, int] = dict(transaction.query(sql, ids))
    gang_ids = among(transaction, set(parents.values()))
    return list(dict.fromkeys(parents[each] if parents.get(each, 0) in gang_ids else each for each in ids))


def set_members(transaction: Transaction, gang_id: int, members: Sequence[tuple[str, int]]) -> None:
    """Give each member, by rank, a name and a template of its own."""
    first = groups.load(transaction, gang_id).first_member
    for job_id, (name, template_id) in enumerate(members, first):
        transaction.execute("UPDATE jobs SET name = ?, template_id = ? WHERE id = ?", name, template_id, job_id)


def waiting_members(transaction: Transaction, gang_id: int, pool: str) -> list[int]:
    """Return a gang's members by rank, or none unless it waits as a whole in this pool."""
    sql = f"SELECT 1 FROM jobs WHERE id = ? AND pool = ? AND held = 0 AND state = {JobState.QUEUED:d}"
    if not transaction.value(sql, gang_id, pool):
        return []
    first, last = groups.load(transaction, gang_id).members
    return list(range(first, last + 1))


def leave_queue(transaction: Transaction, gang_id: int, members: list[int]) -> None:
    """Hand a waiting gang's place to its members, whose runs must be recorded in the same transaction."""
    transaction.execute("UPDATE jobs SET held = 1, message = NULL WHERE id = ?", gang_id)
    transaction.execute("UPDATE jobs SET held = 0 WHERE id IN ?", members)
    event_log.emit(transaction, event_log.RELEASED, [gang_id, *members])


def after_runs(transaction: Transaction, gang_id: int, ends: Sequence[End]) -> None:
    """Do what follows from runs that have just been stored as ended."""
    gang = groups.load(transaction, gang_id)
    _finish(transaction, [end for end in ends if end.reason is EndReason.COMPLETED], Transition.SUCCEED)
    broken = sorted(end for end in ends if end.reason is not EndReason.COMPLETED)
    if gang.stopping:
        _finish(transaction, broken, Transition.STOP)
    elif broken:
        _break_up(transaction, gang, broken)
    if not transaction.value(f"SELECT 1 FROM jobs WHERE {_LIVE} LIMIT 1", *gang.members):
        if groups.count_unfinished(transaction, gang_id):
            _enqueue(transaction, gang)
        else:
            groups.advance(transaction, [gang_id])


def retry(transaction: Transaction, gang: Group, states: Collection[int]) -> int:
    """Start afresh if the gang has ended in one of these states. Return how many members that queued."""
    if transaction.value("SELECT state FROM jobs WHERE id = ?", gang.id) not in states:
        return 0
    transaction.execute("UPDATE jobs SET failures = 0, not_before = 0, message = NULL WHERE id = ?", gang.id)
    groups.reset_limits(transaction, gang)
    _enqueue(transaction, gang)
    return gang.policy.size


def _break_up(transaction: Transaction, gang: Group, broken: Sequence[End]) -> None:
    """Stop the other members. Only the first break of an attempt can cost a retry: it may have caused the rest."""
    ((failures, retries),) = transaction.query(
        "SELECT j.failures, t.retries FROM jobs j JOIN templates t ON t.id = j.template_id WHERE j.id = ?", gang.id
    )
    # Unless every member was turned away, some command may have begun.
    untouched = len(broken) == gang.policy.size and not any(end.may_have_started for end in broken)
    last = any(end.once for end in broken) and not untouched
    outcomes = {
        end: after_run(end.reason, cancelled=False, failures=failures, retries=retries, last=last)
        for end in broken
        if last or not end.was_asked
    }
    culprits = [end for end, outcome in outcomes.items() if outcome.failures > failures]
    cause = (culprits or list(outcomes) or broken)[0]
    why = _describe(transaction, gang, cause)
    if culprits:
        outcome = outcomes[cause]
        sql = "UPDATE jobs SET failures = ?, not_before = ? WHERE id = ?"
        transaction.execute(sql, outcome.failures, transaction.now + outcome.delay, gang.id)
    if (culprits and outcomes[cause].transition is Transition.FAIL) or cause.number >= MAX_RUNS:
        _finish(transaction, culprits, Transition.FAIL)
        groups.give_up(transaction, gang, why)
        _finish(transaction, [end for end in broken if end not in culprits], Transition.STOP)
        return
    sql = "UPDATE jobs SET message = coalesce(message, ?) WHERE id = ?"
    transaction.execute(sql, f"{why}, so all its members start again", gang.id)
    transitions.apply(transaction, Transition.REQUEUE, [end.job_id for end in broken], gated=1)
    live = transaction.query(f"SELECT id, runs FROM jobs WHERE {_LIVE}", *gang.members)
    stop_runs(transaction, live, EndReason.GROUP_FAILED)


def _describe(transaction: Transaction, gang: Group, end: End) -> str:
    if end.was_asked:
        return "it was preempted"  # Any other request to stop has left its own message already.
    name = transaction.value("SELECT name FROM jobs WHERE id = ?", end.job_id)
    what = "failed" if end.reason is EndReason.FAILED else f"ended ({end.reason.name.lower().replace('_', ' ')})"
    return f'rank {end.job_id - gang.first_member}, "{name}", {what}'


def _enqueue(transaction: Transaction, gang: Group) -> None:
    """Queue a gang that has no open run. Members that had succeeded run again too."""
    transitions.apply(transaction, Transition.REQUEUE_GROUP, [gang.id], stopping=0, gated=0)
    members = Where(_MEMBERS, gang.members)
    transitions.apply(transaction, Transition.REJOIN_GANG, members, stopping=0, gated=1, message=None)


def _finish(transaction: Transaction, ends: Sequence[End], transition: Transition) -> None:
    groups.finish_jobs(transaction, transition, [end.job_id for end in ends])
