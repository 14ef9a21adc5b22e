"""Writes that change jobs while they have no run: submitting, cancelling, retrying, delaying and rejecting."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_core.lifecycle.job import Transition
from berth_core.model import EndReason, GroupPolicy, JobState, Template
from berth_ledger import idempotency
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Kind, Stopping
from berth_ledger.events import event_log
from berth_ledger.idempotency import Request
from berth_ledger.jobs import gangs, groups, templates, transitions
from berth_ledger.jobs.stops import stop_runs
from berth_ledger.jobs.transitions import Where


class StillStoppingError(Exception):
    """A group cannot be retried while its runs are being stopped."""


class Submission(NamedTuple):
    request: Request
    names: Sequence[str]
    templates: Sequence[Template]
    groups: Mapping[int, GroupPolicy] = {}  # By position.
    traceparents: Mapping[int, str] = {}  # By position.
    token: str = ""  # Its name.
    members: Mapping[int, Sequence[tuple[str, Template]]] = {}  # By position, for gangs whose members differ.


def submit(transaction: Transaction, submission: Submission) -> range:
    """Store the jobs together with their request id, and return their ids."""
    if (earlier := idempotency.earlier_answer(transaction, submission.request)) is not None:
        return earlier
    ids = transaction.take_numbers("job", len(submission.names))
    template_ids = templates.store(transaction, submission.templates)
    owner, now = submission.request.owner, transaction.now
    transaction.insert(
        "jobs",
        ("id", "name", "owner", "pool", "template_id", "submitted_at", "submitted_with"),
        [
            (job_id, name, owner, template.shape.rules.pool, template_id, now, submission.token)
            for job_id, name, template, template_id in zip(
                ids, submission.names, submission.templates, template_ids, strict=True
            )
        ],
    )
    for position, traceparent in submission.traceparents.items():
        transaction.execute("UPDATE jobs SET traceparent = ? WHERE id = ?", traceparent, ids[position])
    idempotency.remember(transaction, submission.request, ids)
    event_log.emit(transaction, JobState.QUEUED, ids)
    if submission.groups:
        own = [template for members in submission.members.values() for _, template in members]
        own_ids = iter(templates.store(transaction, own) if own else ())
        listed = {
            ids[position]: [groups.Member(name, next(own_ids)) for name, _ in members]
            for position, members in submission.members.items()
        }
        groups.create(transaction, {ids[position]: policy for position, policy in submission.groups.items()}, listed)
    return ids


def owners(transaction: Transaction, ids: Sequence[int]) -> dict[int, str]:
    return dict(transaction.query("SELECT id, owner FROM jobs WHERE id IN ?", list(ids)))


def unfinished(transaction: Transaction) -> tuple[Counter[str], int]:
    """Count each user's unfinished jobs, a group as its members. Also return the newest id."""
    counts: Counter[str] = Counter()
    # Neither index holds finished jobs.
    for indexed in (f"held = 0 AND kind != {Kind.GROUP:d}", "group_id IS NOT NULL AND held = 1"):
        sql = f"SELECT owner, count(*) FROM jobs WHERE finished_at IS NULL AND {indexed} GROUP BY owner"
        counts.update(dict(transaction.query(sql)))
    return counts, transaction.value("SELECT value FROM counters WHERE name = 'job'")


def newest_and_retries(transaction: Transaction) -> tuple[int, int]:
    """Return the newest id, and the number of retries so far. Unless one grows, no more jobs are unfinished."""
    counters: dict[str, int] = dict(transaction.query("SELECT name, value FROM counters"))
    return counters["job"], counters.get("retry", 0)


def count_jobs(transaction: Transaction, ids: list[int]) -> int:
    """Count unfinished jobs, a group as its unfinished members, and none twice."""
    rows = transaction.query("SELECT id, kind, group_id FROM jobs WHERE id IN ?", gangs.widen(transaction, ids))
    named = {job_id for job_id, kind, _ in rows if kind == Kind.GROUP}
    alone = sum(kind != Kind.GROUP and group_id not in named for _, kind, group_id in rows)
    return alone + sum(groups.count_unfinished(transaction, group_id) for group_id in named)


class _Cancelled(NamedTuple):
    id: int
    kind: int
    state: int
    runs: int
    group_id: int | None


def cancel(transaction: Transaction, ids: list[int], user: str, reason: str, token: str = "") -> None:
    """End the jobs that are queued, and ask for the runs of the others to be stopped.

    A group cancels its members, and a member of a gang cancels the gang.
    """
    rows = transaction.query(
        f"""UPDATE jobs SET stopping = {Stopping.BY_USER:d}, cancelled_at = ?, cancelled_by = ?, cancel_reason = ?,
        cancelled_with = ?
        WHERE id IN ? AND finished_at IS NULL AND stopping = 0 RETURNING id, kind, state, runs, group_id""",
        transaction.now,
        user,
        reason,
        token,
        gangs.widen(transaction, ids),
    )
    marked = list(map(_Cancelled._make, rows))
    named = {each.id for each in marked if each.kind == Kind.GROUP}
    jobs = [each for each in marked if each.kind != Kind.GROUP]
    groups.finish_jobs(transaction, Transition.CANCEL, [job.id for job in jobs if job.state == JobState.QUEUED])
    stop_runs(transaction, [(job.id, job.runs) for job in jobs if job.state != JobState.QUEUED], EndReason.CANCELLED)
    for group_id in named:
        groups.cancel_members(transaction, group_id, user, reason, token)
    groups.advance(transaction, named | {job.group_id for job in jobs if job.group_id})


def retry(transaction: Transaction, request: Request, job_id: int, failed_only: bool) -> int:
    """Queue a job again, or a group's members, if they did not succeed. Return how many that was."""
    if (earlier := idempotency.earlier_answer(transaction, request)) is not None:
        return len(earlier)
    ((kind, group_id),) = transaction.query("SELECT kind, group_id FROM jobs WHERE id = ?", job_id)
    group = groups.load(transaction, group_id or job_id) if kind != Kind.JOB else None
    if group and group.stopping and groups.count_unfinished(transaction, group.id):
        raise StillStoppingError
    transaction.execute("UPDATE counters SET value = value + 1 WHERE name = 'retry'")
    if group and group.policy.gang:
        count = gangs.retry(transaction, group, _retried_states(failed_only))
        idempotency.remember(transaction, request, range(count))
        return count
    ids = group.members if group and kind == Kind.GROUP else (job_id, job_id)
    rows = transitions.apply(
        transaction,
        Transition.RETRY,
        Where("id BETWEEN ? AND ? AND state IN ?", [*ids, _retried_states(failed_only)]),
        gated=int(group is not None),
        failures=0,
        not_before=0.0,
        stopping=0,
        message=None,
    )
    if group and rows:
        groups.reopen(transaction, group)
    idempotency.remember(transaction, request, range(len(rows)))
    return len(rows)


def count_retries(transaction: Transaction, job_id: int, failed_only: bool) -> int:
    """Return how many jobs a retry would queue."""
    (job_id,) = gangs.widen(transaction, [job_id])
    ((kind, state),) = transaction.query("SELECT kind, state FROM jobs WHERE id = ?", job_id) or [(Kind.JOB, 0)]
    group = groups.load(transaction, job_id) if kind == Kind.GROUP else None
    if group and group.policy.gang:
        return group.policy.size if state in _retried_states(failed_only) else 0
    ids = group.members if group else (job_id, job_id)
    sql = "SELECT count(*) FROM jobs WHERE id BETWEEN ? AND ? AND state IN ?"
    return int(transaction.value(sql, *ids, _retried_states(failed_only)))


def _retried_states(failed_only: bool) -> list[int]:
    return [int(JobState.FAILED)] if failed_only else [int(JobState.FAILED), int(JobState.CANCELLED)]


def reject(transaction: Transaction, job_ids: list[int], message: str) -> None:
    """Fail queued jobs that a cluster will never take."""
    rejected = _note(transaction, job_ids, message, 0.0)
    groups.finish_jobs(transaction, Transition.REJECT, list(rejected))
    failures = Counter(filter(None, rejected.values()))
    for group_id, count in failures.items():
        groups.note_failures(transaction, group_id, count, count)
    groups.advance(transaction, failures)


def reject_gangs(transaction: Transaction, gang_ids: list[int], message: str) -> None:
    """Fail waiting gangs that a cluster will never take."""
    waiting = groups.load_many(transaction, _note(transaction, gang_ids, message, 0.0))
    reject(transaction, [member for gang in waiting.values() for member in gang.member_ids], message)


def delay(transaction: Transaction, job_ids: list[int], message: str, seconds: float) -> None:
    """Keep queued jobs or gangs back for a while, because a cluster told them to wait."""
    event_log.emit(
        transaction, event_log.RELEASED, list(_note(transaction, job_ids, message, transaction.now + seconds))
    )


def _note(transaction: Transaction, job_ids: list[int], message: str, not_before: float) -> dict[int, int | None]:
    """Return those of the jobs that are queued, each with its group."""
    rows = transaction.query(
        f"""UPDATE jobs SET message = ?, not_before = ?
        WHERE id IN ? AND state = {JobState.QUEUED:d} RETURNING id, group_id""",
        storable(message),
        not_before,
        job_ids,
    )
    return dict(rows)


def storable(message: str) -> str:
    """Make a cluster's words fit for a text column."""
    return message.replace("\0", " ")[:4000]
