"""Cancelling. A large sweep is marked in one write, and its members follow in pieces."""

from typing import NamedTuple

from berth_core.lifecycle.job import Transition
from berth_core.model import EndReason, JobState
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.db.schema import Gate, Kind, Stopping, Waits
from berth_ledger.jobs import gangs, groups
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.jobs.transitions import Where

MEMBERS_PER_PIECE = 5 * JOBS_PER_PIECE  # A range of members costs much less than as many jobs by id.
_GROUP_COST = 20  # A group's own statements take about as long as cancelling so many jobs.


class Piece(NamedTuple):
    ids: list[int]
    size: int  # About how many jobs it changes. Above JOBS_PER_PIECE it is one group, for which `go_on` may be due.


class _Marked(NamedTuple):
    id: int
    kind: int
    state: int
    runs: int
    group_id: int | None


def in_pieces(transaction: Transaction, ids: list[int]) -> list[Piece]:
    """Split jobs and groups into what one write may cancel.

    Gated members go first and live jobs last, so that no piece lets a job of a later one start.
    """
    rows = transaction.query(
        f"""SELECT id, CASE WHEN kind != {Kind.JOB:d} THEN coalesce(group_id, id) END FROM jobs WHERE id IN ?
        ORDER BY state != {JobState.QUEUED:d}, held DESC, id""",
        ids,
    )
    loaded = groups.load_many(transaction, {group_id for _, group_id in rows if group_id})
    policies = {group.id: group.policy for group in loaded.values()}
    pieces: list[Piece] = []
    filling, size, last_group = list[int](), 0, None
    for job_id, group_id in rows:
        cost = 1
        if group_id in policies and (job_id == group_id or group_id != last_group):
            whole = job_id == group_id or policies[group_id].gang
            cost = _GROUP_COST + (policies[group_id].size if whole else 0)
        if filling and size + cost > JOBS_PER_PIECE:
            pieces.append(Piece(filling, size))
            filling, size = [], 0
        filling.append(job_id)
        size, last_group = size + cost, group_id
    return [*pieces, Piece(filling, size)] if filling else pieces


def cancel(
    transaction: Transaction, ids: list[int], user: str, reason: str, token: str = "", person: str | None = None
) -> None:
    """End the jobs that are queued, and ask for the runs of the others to be stopped.

    A group cancels its members, and a member of a gang cancels the gang. One that an earlier piece has
    cancelled by way of its condition becomes the user's, so that no retry up the line brings it back.
    """
    rows = transaction.query(
        f"""UPDATE jobs SET stopping = {Stopping.BY_USER:d}, cancelled_at = ?, cancelled_by = ?, cancel_reason = ?,
        cancelled_with = ?, cancelled_person = ?
        WHERE id IN ? AND (finished_at IS NULL AND stopping = 0 OR state = {JobState.CANCELLED:d}
            AND stopping IN (0, {Stopping.BY_DEPENDENCY:d}) AND waits & {Waits.DEPENDENT} != 0)
        RETURNING id, kind, state, runs, group_id""",
        transaction.now,
        user,
        reason,
        token,
        person,
        gangs.widen(transaction, ids),
    )
    marked = [each for each in map(_Marked._make, rows) if each.state != JobState.CANCELLED]
    named = {each.id for each in marked if each.kind == Kind.GROUP}
    jobs = [each for each in marked if each.kind != Kind.GROUP]
    groups.finish_jobs(transaction, Transition.CANCEL, [job.id for job in jobs if job.state == JobState.QUEUED])
    stop_runs(transaction, [(job.id, job.runs) for job in jobs if job.state != JobState.QUEUED], EndReason.CANCELLED)
    for group_id in named:
        _cancel_members(transaction, group_id, user, reason, token, person)
    groups.advance(transaction, named | {job.group_id for job in jobs if job.group_id})


def unfinished(transaction: Transaction) -> list[int]:
    """Return the cancelled sweeps that have members left to cancel."""
    return [group_id for (group_id,) in transaction.query("SELECT id FROM cancelling_groups ORDER BY id")]


def go_on(transaction: Transaction, group_id: int) -> bool:
    """Cancel the next piece of such a sweep, and return whether more are left."""
    if not transaction.query("DELETE FROM cancelling_groups WHERE id = ? RETURNING id", group_id):
        return False
    causes = transaction.query(
        f"""SELECT cancelled_by, cancel_reason, cancelled_with, cancelled_person FROM jobs
        WHERE id = ? AND stopping = {Stopping.BY_USER:d} AND finished_at IS NULL""",
        group_id,
    )
    if not causes:  # Its last members ended by themselves.
        return False
    more = _cancel_members(transaction, group_id, *causes[0])
    groups.advance(transaction, [group_id])
    return more


def _cancel_members(
    transaction: Transaction, group_id: int, user: str, reason: str, token: str, person: str | None
) -> bool:
    """Those that are not gated go first, since they could start. No gang has more members than a piece.

    The highest go first among them. The lowest are those that run, whose room the others would take.
    """
    some = "group_id = ? AND held = ? AND finished_at IS NULL"
    first_left = f"SELECT id FROM jobs WHERE {some} AND stopping = 0 ORDER BY id DESC LIMIT 1 OFFSET ?"
    for gated in map(int, Gate):
        left = transaction.value(first_left, group_id, gated, MEMBERS_PER_PIECE)
        members = Where(f"{some} AND id > ?", [group_id, gated, left or 0])
        groups.cancel_members(transaction, members, user, reason, token, person)
        if left:
            transaction.execute("INSERT INTO cancelling_groups VALUES (?) ON CONFLICT DO NOTHING", group_id)
            return True
    return False
