"""Cancelling and retrying."""

import dataclasses

import grpc

from berth_api.v1 import submit_pb2 as pb
from berth_core.errors import InputError
from berth_ledger import idempotency
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import queries, writes
from berth_ledger.jobs.queries import JobFilter
from berth_runtime.errors import CallError
from berth_runtime.rpc.identity import Caller
from berth_submit.api.authorization import own_only, require_own
from berth_submit.intake.job_limits import JobLimits
from berth_submit.intake.validation import MAX_REQUEST_ID_LENGTH
from berth_submit.store import Store, parse_id
from berth_submit.views import plain_text, read_filter

_CANCELS_PER_WRITE = 10_000


async def cancel_jobs(store: Store, request: pb.CancelJobsRequest, who: Caller) -> pb.CancelJobsResponse:
    wanted, reason = await store.checked(read_filter(request.filter)), plain_text(request.reason, "the reason", 1000)
    if wanted == JobFilter():
        raise InputError("nothing was cancelled, since the filter is empty. Name some jobs, or give a condition.")
    if named := [*(wanted.ids or ()), *filter(None, [wanted.group_id])]:
        await require_own(store, named, "cancel it")
    wanted = dataclasses.replace(own_only(wanted, "cancel"), unfinished=True)

    def cancel_page(transaction: Transaction, after: int) -> tuple[queries.Page, int]:
        page = queries.find_jobs(transaction, store.templates, wanted, after, _CANCELS_PER_WRITE)
        count = writes.count_jobs(transaction, page.ids)
        if not request.dry_run:
            writes.cancel(transaction, page.ids, who.user, reason, who.token)
        return page, count

    response, last = pb.CancelJobsResponse(), 0
    while True:
        page, count = await (store.ledger.read if request.dry_run else store.ledger.write)(cancel_page, last)
        response.ids.extend(map(str, page.ids[: _CANCELS_PER_WRITE - len(response.ids)]))
        response.count += count
        if page.last is None:
            return response
        last = page.last


async def retry_job(store: Store, job_limits: JobLimits, request: pb.RetryJobRequest, user: str) -> pb.RetryJobResponse:
    job_id = parse_id(request.id)
    owner = (await require_own(store, [job_id], "retry it"))[job_id]
    request_id = plain_text(request.request_id, "the request id", MAX_REQUEST_ID_LENGTH)
    key = idempotency.Request(user, request_id, b"retry %d %d" % (job_id, request.failed_only))
    try:
        if (earlier := await store.ledger.read(idempotency.earlier_answer, key)) is not None:
            return pb.RetryJobResponse(count=len(earlier))
        async with job_limits.room_for(
            owner, await store.ledger.read(writes.count_retries, job_id, request.failed_only)
        ):
            count = await store.ledger.write(writes.retry, key, job_id, request.failed_only)
            job_limits.note(owner, count)
        return pb.RetryJobResponse(count=count)
    except writes.StillStoppingError:
        message = "nothing was retried, since the group is still being stopped. Wait for its end, then retry."
        raise CallError(grpc.StatusCode.FAILED_PRECONDITION, "STILL_STOPPING", message) from None
