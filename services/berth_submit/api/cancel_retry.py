"""Cancelling and retrying."""

import dataclasses
import uuid
from functools import partial

from berth_api.v1 import submit_pb2 as pb
from berth_core.errors import InputError, RefusedError
from berth_ledger import idempotency
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.jobs import audit_entries, cancels, updates, writes
from berth_ledger.jobs.history import Author
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.queries import JobFilter
from berth_runtime.config.schema import Config
from berth_runtime.rpc.identity import Caller
from berth_submit.api.authorization import own_only, require_named, require_own
from berth_submit.authors import author
from berth_submit.intake.job_limits import JobLimits
from berth_submit.intake.reviser import Reviser
from berth_submit.intake.validation import MAX_REQUEST_ID_LENGTH
from berth_submit.store import Store, parse_id
from berth_submit.views import plain_text, read_filter

_MATCHED_AT_ONCE = 10_000  # Also the most ids in an answer.
_FEW_JOBS = 50  # A write of so few waits for no turn.


async def cancel_jobs(store: Store, request: pb.CancelJobsRequest, who: Caller) -> pb.CancelJobsResponse:
    wanted = await store.checked(await read_filter(store, request.filter))
    by = author(request.reason)
    reason = request.reason or by.reason
    if wanted == JobFilter():
        raise InputError("nothing was cancelled, since the filter is empty. Name some jobs, or give a condition.")
    await require_named(store, wanted, "cancel it")
    wanted = dataclasses.replace(own_only(wanted, "cancel"), unfinished=True)

    def match(transaction: Transaction, after: int) -> tuple[queries.Page, int, list[cancels.Piece]]:
        page = queries.find_jobs(transaction, store.templates, wanted, after, _MATCHED_AT_ONCE)
        pieces = [] if request.dry_run else cancels.in_pieces(transaction, page.ids)
        return page, writes.count_jobs(transaction, page.ids), pieces

    def cancel(transaction: Transaction, ids: list[int]) -> tuple[set[int], int]:
        # Labels and owners never change, but a job may have left the state, pool or place that it was matched in.
        spared: set[int] = set()
        if wanted.states or wanted.pool or wanted.cluster or wanted.node:
            for each in (JobFilter(unfinished=True), dataclasses.replace(wanted, labels=None)):
                again = dataclasses.replace(each, ids=ids)
                spared ^= set(queries.find_jobs(transaction, store.templates, again, 0, len(ids)).ids)
        count = writes.count_jobs(transaction, list(spared)) if spared else 0
        due = [each for each in ids if each not in spared]
        if who.admin or who.administrator:
            audit_entries.before_cancel(transaction, by, due)
        cancels.cancel(transaction, due, who.user, reason, who.token, who.person or None)
        return spared, count

    ledger, response, last = store.ledger, pb.CancelJobsResponse(), 0
    while True:
        page, count, pieces = await ledger.read(match, last)
        spared: set[int] = set()
        for piece in pieces:
            write = ledger.write if piece.size <= _FEW_JOBS else ledger.write_piece
            moved_on, fewer = await write(cancel, piece.ids)
            spared, count = spared | moved_on, count - fewer
            while piece.size > JOBS_PER_PIECE and await ledger.write_piece(cancels.go_on, piece.ids[0]):
                pass
        room = _MATCHED_AT_ONCE - len(response.ids)
        response.ids.extend([str(each) for each in page.ids[:room] if each not in spared])
        response.count += max(count, 0)
        if page.last is None:
            return response
        last = page.last


async def retry_job(
    config: Config, store: Store, job_limits: JobLimits, request: pb.RetryJobRequest, who: Caller
) -> pb.RetryJobResponse:
    ledger, job_id, by = store.ledger, parse_id(request.id), author(request.reason)
    owner = (await require_own(store, [job_id], "retry it"))[job_id]
    request_id = plain_text(request.request_id, "the request id", MAX_REQUEST_ID_LENGTH) or uuid.uuid4().hex
    reviser, update = Reviser(config, store, request.update), request.update.SerializeToString(deterministic=True)
    digest = b"retry %d %d" % (job_id, request.failed_only) + (b" " + update if update else b"")
    key, call = idempotency.Request(who.user, request_id, digest), uuid.uuid4().hex

    def look(transaction: Transaction) -> tuple[range | None, int | None]:
        return idempotency.earlier_answer(transaction, key), idempotency.resume_at(transaction, key)

    earlier, resume_at = await ledger.read(look)
    if earlier is not None and resume_at is None:
        return pb.RetryJobResponse(count=len(earlier))

    def retry(transaction: Transaction) -> tuple[int, bool]:
        def prepare(ids: list[int]) -> None:
            updates.before_retry(
                transaction, job_id, ids, reviser.revisions, Author(who.user, who.token, call, who.person)
            )

        is_due = audit_entries.is_due(by, owner) and not idempotency.earlier_answer(transaction, key)
        before = audit_entries.state_of(transaction, job_id) if is_due else {}
        count = writes.retry(
            transaction, key, job_id, request.failed_only, prepare if update else None, who.person or None
        )
        more = idempotency.resume_at(transaction, key) is not None
        if is_due and count:
            audit_entries.after_retry(transaction, by, call, owner, job_id, before, wanted if more else count)
        return count, more

    if update:  # So that no piece is queued if a later one would be refused.
        await reviser.run(partial(ledger.read, updates.check_retry, job_id, request.failed_only, reviser.revisions))
    wanted = await ledger.read(writes.count_retries, job_id, request.failed_only)
    write, noted, more = ledger.write if wanted <= _FEW_JOBS else ledger.write_piece, len(earlier or ()), True
    try:
        async with job_limits.room_for(owner, wanted):
            while more:
                count, more = await reviser.run(partial(write, retry))
                job_limits.note(owner, count - noted)
                write, noted = ledger.write_piece, count
    except writes.StillStoppingError:
        message = "nothing was retried, since the group is still being stopped. Wait for its end, then retry."
        raise RefusedError("STILL_STOPPING", message) from None
    return pb.RetryJobResponse(count=noted, warnings=reviser.warnings)
