"""The public API's calls."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from typing import Any

from berth_api.v1 import submit_pb2 as pb
from berth_core.errors import InputError
from berth_ledger import jobs, queries
from berth_ledger.database import Transaction
from berth_ledger.queries import JobFilter, StoredJob
from berth_runtime.identity import caller
from berth_runtime.server import Context, header
from berth_runtime.service import Service
from berth_submit.explaining import explain
from berth_submit.fleet import Fleet
from berth_submit.logs import read_logs
from berth_submit.store import Store, parse_id, parse_number
from berth_submit.submission import Submitter
from berth_submit.views import page_size, plain_text, read_filter, write_job
from berth_submit.watching import watch_jobs

_CANCELS_PER_WRITE = 10_000


class SubmitServicer:
    def __init__(self, service: Service, store: Store) -> None:
        self._service = service
        self._store = store
        self._fleet = Fleet(service)
        self._submitter = Submitter(service, store)

    async def SubmitJobs(self, request: pb.SubmitJobsRequest, context: Context) -> pb.SubmitJobsResponse:
        return await self._submitter.submit(request, caller.get().user, header(context, "traceparent"))

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        return pb.GetJobResponse(job=write_job(await self._store.job(parse_id(request.id))))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        wanted, after = read_filter(request.filter), parse_number(request.page_token or "0")
        if after is None:
            raise InputError("the page token is not one that Berth gave out. Start again without one.")

        def read_page(transaction: Transaction) -> tuple[list[StoredJob], int | None]:
            page = queries.find_jobs(transaction, self._store.templates, wanted, after, page_size(request.page_size))
            return queries.load_jobs(transaction, self._store.templates, page.ids), page.last

        found, last = await self._store.ledger.read(read_page)
        return pb.ListJobsResponse(jobs=map(write_job, found), next_page_token="" if last is None else str(last))

    async def WatchJobs(self, request: pb.WatchJobsRequest, context: Context) -> None:
        await _stream(watch_jobs(self._store, request), context)

    async def CancelJobs(self, request: pb.CancelJobsRequest, context: Context) -> pb.CancelJobsResponse:
        wanted, reason = read_filter(request.filter), plain_text(request.reason, "the reason", 1000)
        if wanted == JobFilter():
            raise InputError("nothing was cancelled, since the filter is empty. Name some jobs, or give a condition.")
        if wanted.ids:
            await self._store.states(wanted.ids)
        wanted, user = dataclasses.replace(wanted, unfinished=True), caller.get().user

        def cancel_page(transaction: Transaction, after: int) -> queries.Page:
            page = queries.find_jobs(transaction, self._store.templates, wanted, after, _CANCELS_PER_WRITE)
            if not request.dry_run:
                jobs.cancel(transaction, page.ids, user, reason)
            return page

        response, last = pb.CancelJobsResponse(), 0
        while True:
            page = await (self._store.ledger.read if request.dry_run else self._store.ledger.write)(cancel_page, last)
            response.ids.extend(map(str, page.ids[: _CANCELS_PER_WRITE - len(response.ids)]))
            response.count += len(page.ids)
            if page.last is None:
                return response
            last = page.last

    async def ReadLogs(self, request: pb.ReadLogsRequest, context: Context) -> None:
        await _stream(read_logs(self._store, self._fleet, request), context)

    async def ExplainJob(self, request: pb.ExplainJobRequest, context: Context) -> pb.ExplainJobResponse:
        return await explain(self._service, self._fleet, await self._store.job(parse_id(request.id)))

    async def ListClusters(self, request: pb.ListClustersRequest, context: Context) -> pb.ListClustersResponse:
        return await self._fleet.list_clusters(request)

    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        return await self._fleet.list_nodes(request)


async def _stream(responses: AsyncIterator[Any], context: Context) -> None:
    async with contextlib.aclosing(responses):  # type: ignore[type-var]
        async for response in responses:
            await context.write(response)
