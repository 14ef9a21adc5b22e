"""Writes that change jobs while they have no run: submitting, cancelling, delaying and rejecting."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_core.model import EndReason, JobState, Template
from berth_ledger import events, templates
from berth_ledger.database import Transaction
from berth_ledger.schema import RUNS_PER_JOB


class RequestReusedError(Exception):
    """The request id was used before, for other content."""


class Submission(NamedTuple):
    owner: str
    request_id: str
    digest: bytes  # Of the request's content.
    names: Sequence[str]
    templates: Sequence[Template]
    traceparents: Mapping[int, str] = {}  # By position.


def earlier_submission(transaction: Transaction, owner: str, request_id: str, digest: bytes) -> range | None:
    """Return the ids that this request was given before, if it was."""
    rows = transaction.query(
        "SELECT digest, first_id, id_count FROM requests WHERE owner = ? AND request_id = ?", owner, request_id
    )
    if not rows:
        return None
    stored_digest, first_id, count = rows[0]
    if stored_digest != digest:
        raise RequestReusedError
    return range(first_id, first_id + count)


def submit(transaction: Transaction, submission: Submission) -> range:
    """Store the jobs together with their request id, and return their ids."""
    owner, request_id, digest = submission[:3]
    if request_id and (earlier := earlier_submission(transaction, owner, request_id, digest)) is not None:
        return earlier
    ids = transaction.take_numbers("job", len(submission.names))
    template_ids = templates.store(transaction, submission.templates)
    now = transaction.now
    transaction.insert(
        "jobs",
        ("id", "name", "owner", "pool", "template_id", "submitted_at"),
        [
            (job_id, name, owner, template.shape.rules.pool, template_id, now)
            for job_id, name, template, template_id in zip(
                ids, submission.names, submission.templates, template_ids, strict=True
            )
        ],
    )
    for position, traceparent in submission.traceparents.items():
        transaction.execute("UPDATE jobs SET traceparent = ? WHERE id = ?", traceparent, ids[position])
    if request_id:
        columns = ("owner", "request_id", "digest", "first_id", "id_count", "received_at")
        transaction.insert("requests", columns, [(owner, request_id, digest, ids.start, len(ids), now)])
    events.emit(transaction, JobState.QUEUED, ids)
    return ids


def cancel(transaction: Transaction, job_ids: list[int], user: str, reason: str) -> None:
    """End the jobs that are queued, and ask for the runs of the others to be stopped."""
    rows = transaction.query(
        """UPDATE jobs SET cancelled_at = ?, cancelled_by = ?, cancel_reason = ?
        WHERE id IN ? AND finished_at IS NULL AND cancelled_at IS NULL RETURNING id, state, runs""",
        transaction.now,
        user,
        reason,
        job_ids,
    )
    finish(transaction, [job_id for job_id, state, _ in rows if state == JobState.QUEUED], JobState.CANCELLED)
    if live := {job_id: job_id * RUNS_PER_JOB + runs for job_id, state, runs in rows if state != JobState.QUEUED}:
        transaction.execute(
            "UPDATE runs SET stop_reason = ? WHERE id IN ?", int(EndReason.CANCELLED), list(live.values())
        )
        events.emit(transaction, events.STOP_REQUESTED, list(live))


def finish(transaction: Transaction, job_ids: list[int], state: JobState) -> None:
    if job_ids:
        transaction.execute(
            "UPDATE jobs SET state = ?, finished_at = ? WHERE id IN ?", int(state), transaction.now, job_ids
        )
        events.emit(transaction, state, job_ids)


def reject(transaction: Transaction, job_ids: list[int], message: str) -> None:
    """Fail queued jobs that a cluster will never take."""
    finish(transaction, _note(transaction, job_ids, message, 0.0), JobState.FAILED)


def delay(transaction: Transaction, job_ids: list[int], message: str, seconds: float) -> None:
    """Keep queued jobs back for a while, because a cluster told them to wait."""
    events.emit(transaction, JobState.QUEUED, _note(transaction, job_ids, message, transaction.now + seconds))


def _note(transaction: Transaction, job_ids: list[int], message: str, not_before: float) -> list[int]:
    rows = transaction.query(
        "UPDATE jobs SET message = ?, not_before = ? WHERE id IN ? AND state = ? RETURNING id",
        storable(message),
        not_before,
        job_ids,
        int(JobState.QUEUED),
    )
    return [job_id for (job_id,) in rows]


def storable(message: str) -> str:
    """Make a cluster's words fit for a text column."""
    return message.replace("\0", " ")[:4000]
