"""Writes that change jobs while they have no run: submitting, retrying, delaying and rejecting."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from berth_core.lifecycle.dependencies import Dependency
from berth_core.lifecycle.job import Transition
from berth_core.model import GroupPolicy, JobState, Template
from berth_ledger import idempotency
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.db.schema import Kind, Stopping
from berth_ledger.events import event_log
from berth_ledger.files import references
from berth_ledger.idempotency import Request
from berth_ledger.jobs import gangs, groups, retention, templates, traces, transitions
from berth_ledger.jobs.dependencies import gates, linking, settling
from berth_ledger.jobs.templates import Encoded
from berth_ledger.sharing import job_counts

_MEMBERS_SCANNED = 20_000
_NOTE_RETRY = "UPDATE jobs SET retried_by = ? WHERE id IN ?"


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
    encoded: Encoded | None = None  # What `encode` gives. With it, other writes wait less.
    uploads: Mapping[int, Collection[str]] = {}  # By position: the digests that a job, or its members, start with.
    dependencies: Mapping[int, Sequence[Dependency]] = {}  # By position.
    held: Collection[int] = ()  # The positions of those that start out suspended.
    person: str | None = None

    def encode(self) -> Encoded:
        """Encode the jobs' templates, and after them the members'."""
        return templates.encode([*self.templates, *(each for some in self.members.values() for _, each in some)])


def submit(transaction: Transaction, submission: Submission) -> range:
    """Store the jobs together with their request id, and return their ids."""
    if (earlier := idempotency.earlier_answer(transaction, submission.request)) is not None:
        return earlier
    ids = transaction.take_numbers("job", len(submission.names))
    template_ids = templates.store(transaction, submission.encoded or submission.encode())
    owner, now = submission.request.owner, transaction.now
    transaction.insert(
        "jobs",
        ("id", "name", "owner", "pool", "template_id", "submitted_at", "submitted_with", "submitted_by"),
        [
            (job_id, name, owner, template.shape.rules.pool, template_id, now, submission.token, submission.person)
            for job_id, name, template, template_id in zip(
                ids, submission.names, submission.templates, template_ids[: len(ids)], strict=True
            )
        ],
    )
    if submission.uploads:
        references.add_uploads(transaction, owner, {ids[at]: digests for at, digests in submission.uploads.items()})
    for position, traceparent in submission.traceparents.items():
        transaction.execute("UPDATE jobs SET traceparent = ? WHERE id = ?", traceparent, ids[position])
    by_pool = Counter(template.shape.rules.pool for template in submission.templates)
    for position, policy in submission.groups.items():
        by_pool[submission.templates[position].shape.rules.pool] += policy.size - 1
    job_counts.add_new(transaction, owner, by_pool)
    idempotency.remember(transaction, submission.request, ids)
    event_log.emit(transaction, JobState.QUEUED, ids)
    if submission.groups:
        own_ids = iter(template_ids[len(ids) :])
        listed = {
            ids[position]: [groups.Member(name, next(own_ids)) for name, _ in members]
            for position, members in submission.members.items()
        }
        groups.create(transaction, {ids[position]: policy for position, policy in submission.groups.items()}, listed)
    if submission.traceparents:
        traces.begin(transaction, [ids[position] for position in submission.traceparents])
    if submission.held:
        gates.suspend(transaction, [ids[position] for position in submission.held])
    if submission.dependencies:
        linking.link(transaction, owner, ids, submission.dependencies)
    return ids


def owners(transaction: Transaction, ids: Sequence[int]) -> dict[int, str]:
    return dict(transaction.query("SELECT id, owner FROM jobs WHERE id IN ?", list(ids)))


def unfinished(transaction: Transaction) -> tuple[Counter[str], int]:
    """Return each user's unfinished jobs, a group as its members, and the newest id."""
    return job_counts.by_owner(transaction), transaction.last_number("job")


def count_jobs(transaction: Transaction, ids: list[int]) -> int:
    """Count unfinished jobs, a group as its unfinished members, and none twice."""
    rows = transaction.query("SELECT id, kind, group_id FROM jobs WHERE id IN ?", gangs.widen(transaction, ids))
    named = {job_id for job_id, kind, _ in rows if kind == Kind.GROUP}
    alone = sum(kind != Kind.GROUP and group_id not in named for _, kind, group_id in rows)
    return alone + sum(groups.count_unfinished(transaction, group_id) for group_id in named)


def retry(
    transaction: Transaction,
    request: Request,
    job_id: int,
    failed_only: bool,
    prepare: Callable[[list[int]], None] | None = None,
    person: str | None = None,
) -> int:
    """Queue a job again, or a group's members, if they did not succeed. Return how many that is so far.

    A large sweep takes several writes of one request, which needs an id: repeat it while `idempotency.resume_at` says.
    `prepare` gets the jobs just before they are queued.
    """
    earlier = idempotency.earlier_answer(transaction, request)
    resume_at = None if earlier is None else idempotency.resume_at(transaction, request)
    count, states = len(earlier or ()), retried_states(failed_only)
    if earlier is not None and resume_at is None:
        return count
    sql = "SELECT j.kind, g.id FROM jobs j JOIN jobs g ON g.id = coalesce(j.group_id, j.id) WHERE j.id = ?"
    if not (found := transaction.query(sql, job_id)):
        raise retention.not_kept(job_id)
    ((kind, group_id),) = found
    references.require_uploads(transaction, group_id)
    group = groups.load(transaction, group_id) if kind != Kind.JOB else None
    if group and group.stopping == Stopping.ON_SUCCESS:  # The next end would only stop its members again.
        return count
    if group and group.stopping and count:  # It was cancelled, or has failed, since this retry began.
        idempotency.note_progress(transaction, request, count, None)
        return count
    if group and group.stopping and groups.count_unfinished(transaction, group.id):
        raise StillStoppingError
    if group and group.policy.gang:
        ended = settling.retryable(transaction, group.id, _next_to_retry(transaction, group.id, group.id, states)[0])
        if prepare and ended:
            prepare(list(group.member_ids))
        count, resume_at = gangs.retry(transaction, group, states), None
        if count:
            transaction.execute(_NOTE_RETRY, person, [group.id, *group.member_ids])
    else:
        first, last = group.members if group and kind == Kind.GROUP else (job_id, job_id)
        ids, resume_at = _next_to_retry(transaction, resume_at or first, last, states)
        ids = settling.retryable(transaction, group_id, ids, or_refuse=not count and resume_at is None)
        if prepare:
            prepare(ids)
        fresh = {"failures": 0, "not_before": 0.0, "stopping": 0, "message": None, "retried_by": person}
        transitions.apply(transaction, Transition.RETRY, ids, "id", gated=int(group is not None), **fresh)
        if group and ids:
            groups.reopen(transaction, group)
            transaction.execute(_NOTE_RETRY, person, [group.id])
        count += len(ids)
    if earlier is None:
        idempotency.remember(transaction, request, range(count))
    if earlier is not None or resume_at:
        idempotency.note_progress(transaction, request, count, resume_at)
    return count


def _next_to_retry(transaction: Transaction, first: int, last: int, states: list[int]) -> tuple[list[int], int | None]:
    """Return a piece of the jobs in a range of ids, and where the next begins."""
    end = min(first + _MEMBERS_SCANNED - 1, last)
    sql = "SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND state IN ? ORDER BY id LIMIT ?"
    ids = [job_id for (job_id,) in transaction.query(sql, first, end, states, JOBS_PER_PIECE)]
    if len(ids) == JOBS_PER_PIECE:
        end = ids[-1]
    return ids, end + 1 if end < last else None


def count_retries(transaction: Transaction, job_id: int, failed_only: bool) -> int:
    """Return how many jobs a retry would queue."""
    (job_id,) = gangs.widen(transaction, [job_id])
    ((kind, state),) = transaction.query("SELECT kind, state FROM jobs WHERE id = ?", job_id) or [(Kind.JOB, 0)]
    group = groups.load(transaction, job_id) if kind == Kind.GROUP else None
    if group and group.stopping == Stopping.ON_SUCCESS:
        return 0
    if group and group.policy.gang:
        return group.policy.size if state in retried_states(failed_only) else 0
    ids = group.members if group else (job_id, job_id)
    sql = "SELECT count(*) FROM jobs WHERE id BETWEEN ? AND ? AND state IN ?"
    return int(transaction.value(sql, *ids, retried_states(failed_only)))


def retried_states(failed_only: bool) -> list[int]:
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
