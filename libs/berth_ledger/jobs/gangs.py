"""Gangs: groups whose members start, stop and return to the queue together.

A gang that waits is its own row, queued and not gated, while all its members are gated. At any other time its own row
is gated. A member whose run has ended is gated until the last one has, so no queue ever sees part of a gang.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from berth_core.lifecycle.job import Transition, after_run
from berth_core.lifecycle.rules import Match, overrule
from berth_core.model import EndReason, JobState
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import MAX_RUNS
from berth_ledger.events import event_log
from berth_ledger.jobs import groups, transitions
from berth_ledger.jobs.groups import Group
from berth_ledger.jobs.stops import stop_runs

_LIVE = "id BETWEEN ? AND ? AND finished_at IS NULL AND held = 0"
_WORK_DONE = (EndReason.COMPLETED, EndReason.RESULTS_NOT_STORED)


class End(NamedTuple):
    """How a member's run ended."""

    report: int  # Ends that are stored together are numbered in the order in which they were reported.
    job_id: int
    number: int
    reason: EndReason
    was_asked: bool  # Berth had asked for it to stop.
    may_have_started: bool
    once: bool  # Its command may not start a second time.
    match: Match | None = None  # The rule of its podFailurePolicy that applies.


def among(transaction: Transaction, group_ids: Collection[int]) -> set[int]:
    """Return those of the groups that are gangs."""
    return {group.id for group in groups.load_many(transaction, group_ids).values() if group.policy.gang}


def widen(transaction: Transaction, ids: list[int]) -> list[int]:
    """Put each gang in the place of its members."""
    sql = "SELECT id, group_id FROM jobs WHERE id IN ? AND group_id IS NOT NULL"
    parents: dict[int, int] = dict(transaction.query(sql, ids))
    gang_ids = among(transaction, set(parents.values()))
    return list(dict.fromkeys(parents[each] if parents.get(each, 0) in gang_ids else each for each in ids))


def waiting_members(transaction: Transaction, gang_ids: Collection[int], pool: str) -> dict[int, range]:
    """Return the members, by rank, of those of the gangs that wait as a whole in this pool."""
    sql = f"SELECT id FROM jobs WHERE id IN ? AND pool || '' = ? AND held + 0 = 0 AND state = {JobState.QUEUED:d}"
    waiting = [gang_id for (gang_id,) in transaction.query(sql, list(gang_ids), pool)]
    return {gang.id: gang.member_ids for gang in groups.load_many(transaction, waiting).values()}


def leave_queue(transaction: Transaction, members_of: Mapping[int, Sequence[int]]) -> None:
    """Hand waiting gangs' places to their members, whose runs must be recorded in the same transaction."""
    members = [member for some in members_of.values() for member in some]
    transaction.execute("UPDATE jobs SET held = 1, message = NULL WHERE id IN ?", list(members_of))
    transaction.execute("UPDATE jobs SET held = 0 WHERE id IN ?", members)
    event_log.emit(transaction, event_log.RELEASED, [*members_of, *members])


def after_runs(transaction: Transaction, ends_of: Mapping[int, Sequence[End]]) -> None:
    """Do what follows from runs that have just been stored as ended, which are given by gang."""
    completed = [end for ends in ends_of.values() for end in ends if end.reason is EndReason.COMPLETED]
    _finish(transaction, completed, Transition.SUCCEED)
    # Such a member's command has completed too, so the others go on.
    unstored = [end for ends in ends_of.values() for end in ends if end.reason is EndReason.RESULTS_NOT_STORED]
    _finish(transaction, unstored, Transition.FAIL)
    loaded, stopped = groups.load_many(transaction, ends_of), []
    for gang in loaded.values():
        broken = sorted(end for end in ends_of[gang.id] if end.reason not in _WORK_DONE)
        if gang.stopping:
            stopped += broken
        elif broken:
            _break_up(transaction, gang, broken)
    _finish(transaction, stopped, Transition.STOP)
    # Loaded anew, since one that has just failed stays failed.
    for gang in groups.load_many(transaction, [gang.id for gang in loaded.values() if gang.successes]).values():
        groups.stop_on_success(transaction, gang)
    gates = groups.unfinished_gates(transaction, loaded, highest=False)
    _enqueue(transaction, [loaded[gang_id] for gang_id, all_gated in gates.items() if all_gated])
    groups.finish(transaction, [gang_id for gang_id, gate in gates.items() if gate is None])


def retry(transaction: Transaction, gang: Group, states: Collection[int]) -> int:
    """Start afresh if the gang has ended in one of these states. Return how many members that queued."""
    if transaction.value("SELECT state FROM jobs WHERE id = ?", gang.id) not in states:
        return 0
    transaction.execute("UPDATE jobs SET failures = 0, not_before = 0, message = NULL WHERE id = ?", gang.id)
    groups.reset_limits(transaction, gang)
    _enqueue(transaction, [gang])
    return gang.policy.size


def _break_up(transaction: Transaction, gang: Group, broken: Sequence[End]) -> None:
    """Stop the other members. Only the first break of an attempt can cost a retry: it may have caused the rest."""
    ((failures, retries),) = transaction.query(
        "SELECT j.failures, t.retries FROM jobs j JOIN templates t ON t.id = j.template_id WHERE j.id = ?", gang.id
    )
    # Unless every member was turned away, some command may have begun.
    untouched = len(broken) == gang.policy.size and not any(end.may_have_started for end in broken)
    last = any(end.once for end in broken) and not untouched
    first = [end for end in broken if end.report == broken[0].report]
    outcomes = {
        end: after_run(end.reason, cancelled=False, failures=failures, retries=retries, last=last)
        for end in first
        if last or not end.was_asked
    }
    culprits = [end for end, outcome in outcomes.items() if outcome.failures > failures]
    for end in culprits:
        if end.match:
            outcomes[end] = overrule(outcomes[end], end.match, number=end.number, last=last)
    culprits.sort(key=lambda end: (outcomes[end].transition is not Transition.FAIL, -outcomes[end].failures))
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
    return f'rank {end.job_id - gang.first_member}, "{name}", {what}{f" and matched {end.match}" if end.match else ""}'


def _enqueue(transaction: Transaction, ended: Sequence[Group]) -> None:
    """Queue gangs that have no open run. Members that had succeeded run again too."""
    if tallied := [gang.id for gang in ended if gang.successes]:
        transaction.execute("UPDATE job_groups SET successes = NULL WHERE id IN ?", tallied)
    members = [member for gang in ended for member in gang.member_ids]
    transitions.apply(transaction, Transition.REJOIN_GANG, members, stopping=0, gated=1, message=None)
    # Last, since a gang whose condition can no longer be met is cancelled here, with its members.
    transitions.apply(transaction, Transition.REQUEUE_GROUP, [gang.id for gang in ended], stopping=0, gated=0)


def _finish(transaction: Transaction, ends: Sequence[End], transition: Transition) -> None:
    groups.finish_jobs(transaction, transition, [end.job_id for end in ends])
