"""The asyncio client."""

import os
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing
from datetime import date, timedelta
from typing import IO, Any, Self, Unpack

from berth import _changes, _listing, _requests, _results, _sharing
from berth._async_transport import AsyncTransport
from berth._endpoint import Locator
from berth._errors import UnavailableError
from berth._messages import as_list, build
from berth._retry import RETRY_SECONDS, Contact
from berth._types import (
    AccountingReport,
    ApplyResult,
    AuditEntry,
    CancelResult,
    ChangeResult,
    Cluster,
    Download,
    Drain,
    ExecResult,
    Explanation,
    Id,
    Identity,
    Job,
    JobEvent,
    JobFilter,
    JobGraph,
    JobSpec,
    JobUpdate,
    LimitKind,
    LimitReport,
    LogChunk,
    MeasuredJob,
    MovePlan,
    NodeList,
    Pool,
    PoolExplanation,
    PoolState,
    Progress,
    StoreUsage,
    Submission,
    Text,
    UsageReport,
)
from berth._waiting import OnEnd, Waiting
from berth_api.v1 import submit_pb2


class AsyncClient:
    """`Client` for asyncio, with the same arguments, results and errors. Use it on one event loop."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        allow_unencrypted_off_loopback: bool = False,
        retry_seconds: float = RETRY_SECONDS,
        as_user: str | None = None,
        team: str | None = None,
        reason: str = "",
    ) -> None:
        locator = Locator(address, token, state_dir, ca_file, allow_unencrypted_off_loopback, team)
        self._contact = Contact(locator, retry_seconds, as_user, reason)
        self._transport = AsyncTransport(self._contact)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def submit(self, job: JobSpec, *, request_id: Id | None = None, progress: Progress | None = None) -> str:
        submission = await self.submit_many([job], request_id=request_id, progress=progress)
        for warning in submission.warnings:
            warnings.warn(warning, stacklevel=2)
        return submission.ids[0]

    async def submit_many(
        self, jobs: Iterable[JobSpec], *, request_id: Id | None = None, progress: Progress | None = None
    ) -> Submission:
        uploads = _requests.Uploads()
        return await self._submit(_requests.submit_jobs(jobs, request_id, uploads), uploads, progress)

    async def submit_files(
        self, *files: _requests.JobFile, request_id: Id | None = None, progress: Progress | None = None
    ) -> Submission:
        uploads = _requests.Uploads()
        return await self._submit(_requests.submit_files(files, request_id, uploads), uploads, progress)

    async def get(self, job_id: Id) -> Job:
        request = build(submit_pb2.GetJobRequest, id=job_id)
        job = (await self._transport.call("GetJob", request)).job
        runs = [*job.runs]
        while runs and runs[0].number > 1:  # The reply had no room for the oldest.
            request.before_run = runs[0].number
            runs[:0] = (await self._transport.call("GetJob", request)).job.runs
        return _results.job(job, runs)

    def list(
        self,
        *,
        name: str | None = None,
        since: _listing.Moment | None = None,
        until: _listing.Moment | None = None,
        last: int | None = None,
        newest_first: bool = False,
        **where: Unpack[JobFilter],
    ) -> AsyncIterator[Job]:
        return self._list(_listing.listing(where, name, since, until, last, newest_first))

    async def measure(self, **where: Unpack[JobFilter]) -> AsyncIterator[MeasuredJob]:
        for request in _requests.measure_jobs(where):
            async for page in self._transport.pages("MeasureJobs", request):
                for measured in _results.measured_jobs(page):
                    yield measured

    async def watch(self, *, cursor: str = "", **where: Unpack[JobFilter]) -> AsyncGenerator[JobEvent, None]:
        """Await this to start the watch, then iterate over what it returns."""
        request = _requests.watch_jobs(where, cursor)
        responses = self._transport.stream("WatchJobs", request)
        return self._events(request, await anext(responses), responses, cursor)

    async def logs(
        self,
        job_id: Id,
        *,
        follow: bool = False,
        cursor: str = "",
        skip_unreadable: bool = False,
        tail: int | None = None,
        run: int | None = None,
    ) -> AsyncGenerator[LogChunk, None]:
        request = build(
            submit_pb2.ReadLogsRequest,
            id=job_id,
            follow=follow,
            cursor=cursor,
            skip_unreadable=skip_unreadable,
            tail=tail,
            run=run,
        )
        async with aclosing(self._transport.stream("ReadLogs", request)) as responses:
            async for response in responses:
                if response.data:
                    yield _results.log_chunk(response)

    async def exec(
        self,
        job_id: Id,
        command: Sequence[Text],
        *,
        input: bytes | None = None,
        stdout: IO[bytes] | None = None,
        stderr: IO[bytes] | None = None,
        timeout: float | None = None,
        reason: str = "",
    ) -> ExecResult:
        """Run a command inside a running job, once. Its output is captured, or written to these files as it comes.

        After `timeout` seconds, hang the command up and raise WaitTimeoutError.
        """
        from berth._exec import Execution

        run = Execution(job_id, command, input, stdout, stderr, timeout, reason)
        try:
            responses = self._transport.converse("Exec", run.first, run.rest(), deadline=run.deadline)
            async with aclosing(responses):
                async for response in responses:
                    run.take(response)
        except UnavailableError as error:
            raise run.explain(error) from None
        return run.result()

    async def wait(self, job_id: Id, *, timeout: float | None = None) -> Job:
        return (await self.wait_many([job_id], timeout=timeout))[0]

    async def wait_many(
        self, ids: Iterable[Id], *, timeout: float | None = None, on_end: OnEnd | None = None
    ) -> tuple[Job, ...]:
        waiting = Waiting(timeout, on_end)
        jobs = await self._get_many(as_list(ids, "ids"), waiting.first_look_deadline)
        waiting.begin(jobs)
        if waiting.is_over:
            return jobs
        try:
            while not waiting.is_over:
                stream = self._transport.stream("WatchJobs", waiting.next_watch(), deadline=waiting.deadline)
                async with aclosing(stream) as responses:
                    async for response in responses:
                        if waiting.take(response):
                            break
        except UnavailableError as error:
            raise waiting.explain(error) from None
        return await self._get_many([job.id for job in jobs], None)

    async def download(
        self,
        job_id: Id,
        *globs: str,
        to: str | os.PathLike[str] = ".",
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> Download:
        from berth._files.downloading import download
        from berth._files.threads import on_thread

        return await on_thread(
            self._contact, lambda call, tell: download(call, job_id, globs, to, overwrite, tell), progress
        )

    async def store_usage(self) -> StoreUsage:
        from berth._files import usage

        return usage.store_usage(await self._transport.call("GetStoreUsage", usage.GET_USAGE))

    async def delete_files(self, ids: Id | Iterable[Id] = (), *, unused: bool = False, reason: str = "") -> None:
        from berth._files import usage

        await self._transport.call("DeleteFiles", usage.delete_files(ids, unused, reason))

    async def cancel(self, ids: Id | Iterable[Id], *, reason: str = "") -> tuple[str, ...]:
        return (await self.cancel_matching(ids=as_list(ids, "ids"), reason=reason)).ids

    async def cancel_matching(
        self, *, reason: str = "", dry_run: bool = False, **where: Unpack[JobFilter]
    ) -> CancelResult:
        requests = _requests.cancel_jobs(where, reason, dry_run)
        return _results.cancel_result([await self._transport.call("CancelJobs", request) for request in requests])

    async def retry(
        self,
        job_id: Id,
        *,
        failed_only: bool = False,
        request_id: Id | None = None,
        reason: str = "",
        **changes: Unpack[JobUpdate],
    ) -> int:
        response = await self._transport.call(
            "RetryJob", _changes.retry_job(job_id, failed_only, request_id, changes, reason)
        )
        _changes.warn(response.warnings)
        return int(response.count)

    async def hold(self, ids: Id | Iterable[Id], *, reason: str = "") -> tuple[str, ...]:
        return (await self.change_matching(hold=True, reason=reason, ids=as_list(ids, "ids"))).ids

    async def release(self, ids: Id | Iterable[Id], *, reason: str = "") -> tuple[str, ...]:
        return (await self.change_matching(hold=False, reason=reason, ids=as_list(ids, "ids"))).ids

    async def update(
        self, ids: Id | Iterable[Id], *, reason: str = "", **changes: Unpack[JobUpdate]
    ) -> tuple[str, ...]:
        result = await self.change_matching(changes, reason=reason, ids=as_list(ids, "ids"))
        _changes.warn(result.warnings)
        return result.ids

    async def change_matching(
        self,
        changes: JobUpdate | None = None,
        *,
        hold: bool | None = None,
        reason: str = "",
        dry_run: bool = False,
        **where: Unpack[JobFilter],
    ) -> ChangeResult:
        requests = _changes.change_jobs(where, changes or {}, hold, dry_run, reason)
        return _changes.result([await self._transport.call("ChangeJobs", request) for request in requests])

    async def explain(self, job_id: Id) -> Explanation:
        request = build(submit_pb2.ExplainJobRequest, id=job_id, estimate=True)
        return _results.explanation(await self._transport.call("ExplainJob", request))

    async def explain_pool(self, pool: str = "") -> PoolExplanation:
        request = build(submit_pb2.ExplainPoolRequest, pool=pool)
        return _results.pool_explanation(await self._transport.call("ExplainPool", request))

    async def graph(self, job_id: Id) -> JobGraph:
        request = build(submit_pb2.GetJobGraphRequest, id=job_id)
        return _results.graph(await self._transport.call("GetJobGraph", request))

    async def clusters(self) -> tuple[Cluster, ...]:
        request = submit_pb2.ListClustersRequest(page_size=_requests.PAGE_SIZE)
        return _results.clusters([page async for page in self._transport.pages("ListClusters", request)])

    async def nodes(self, *, cluster: str = "", brief: bool = False) -> NodeList:
        request = build(submit_pb2.ListNodesRequest, cluster=cluster, brief=brief, page_size=_requests.PAGE_SIZE)
        return _results.nodes([page async for page in self._transport.pages("ListNodes", request)])

    async def whoami(self) -> Identity:
        from berth._sign_in import identity

        return identity.read(await self._transport.call("WhoAmI", identity.WhoAmIRequest()), self._contact)

    async def pools(self) -> tuple[Pool, ...]:
        response = await self._transport.call("ListPools", _sharing.list_pools())
        return tuple(map(_sharing.pool, response.pools))

    async def set_pool_state(self, pool: str, state: PoolState | str, *, reason: str = "") -> Pool:
        response = await self._transport.call("SetPoolState", _sharing.set_pool_state(pool, state, reason))
        return _sharing.pool(response.pool)

    async def limit(self, kind: LimitKind, user: str = "", *, pool: str = "", whole_pool: bool = False) -> LimitReport:
        response = await self._transport.call(
            "GetLimit", _sharing.get_limit(kind, _sharing.subject(user, pool, whole_pool))
        )
        return _sharing.limit_report(response.report)

    async def set_limit(
        self,
        kind: LimitKind,
        user: str = "",
        *,
        amounts: _sharing.Amounts,
        reason: str = "",
        pool: str = "",
        whole_pool: bool = False,
    ) -> LimitReport:
        request = _sharing.set_limit(kind, _sharing.subject(user, pool, whole_pool), amounts, reason)
        response = await self._transport.call("SetLimit", request)
        return _sharing.limit_report(response.report)

    async def delete_limit(
        self,
        kind: LimitKind,
        user: str = "",
        *,
        reason: str = "",
        resources: Iterable[str] | None = None,
        pool: str = "",
        whole_pool: bool = False,
    ) -> LimitReport:
        request = _sharing.delete_limit(kind, _sharing.subject(user, pool, whole_pool), resources, reason)
        response = await self._transport.call("DeleteLimit", request)
        return _sharing.limit_report(response.report)

    async def apply_state(
        self, file: _requests.JobFile, *, dry_run: bool = False, prune: bool = False, reason: str = ""
    ) -> ApplyResult:
        request = _sharing.apply_state(file, dry_run, prune, reason)
        return _sharing.apply_result(await self._transport.call("ApplyState", request))

    async def usage(self, user: str = "", *, pool: str = "", whole_pool: bool = False) -> UsageReport:
        response = await self._transport.call("GetUsage", _sharing.get_usage(_sharing.subject(user, pool, whole_pool)))
        return _sharing.usage_report(response.reports[0])

    async def usage_by_user(self, *, pool: str = "") -> tuple[UsageReport, ...]:
        request = _sharing.get_usage(_sharing.subject("", pool, whole_pool=False), all_users=True)
        pages = self._transport.pages("GetUsage", request)
        return tuple([_sharing.usage_report(each) async for page in pages for each in page.reports])

    async def audit(
        self,
        since: _listing.Moment,
        until: _listing.Moment | None = None,
        *,
        user: str = "",
        action: str = "",
        target: str = "",
    ) -> AsyncIterator[AuditEntry]:
        from berth._records import audit

        async for page in self._transport.pages("ListAuditEntries", audit.request(since, until, user, action, target)):
            for message in page.entries:
                yield audit.entry(message)

    async def accounting(
        self,
        since: date | timedelta,
        until: date | timedelta | None = None,
        *,
        by: str | Iterable[str] = "user",
        user: str = "",
        pool: str = "",
    ) -> AccountingReport:
        from berth._records.accounting import accounting_report, get_accounting

        request = get_accounting(since, until, by, user, pool)
        pages = [page async for page in self._transport.pages("GetAccounting", request)]
        return accounting_report(request.first_day, pages)

    async def plan_moves(
        self,
        *,
        drain: Iterable[str] = (),
        make_room: Id = "",
        consolidate: bool = False,
        moves: Iterable[tuple[Id, str, str]] = (),
        cluster: str = "",
        force: bool = False,
        max_per_batch: int | None = None,
        max_per_workload: int | None = None,
        request_id: Id | None = None,
        reason: str = "",
    ) -> MovePlan:
        from berth import _move_plans

        request = _move_plans.create(
            drain, make_room, consolidate, moves, cluster, force, max_per_batch, max_per_workload, request_id, reason
        )
        with _move_plans.naming_the_doubt():
            return await self._whole_plan(await self._transport.call("CreatePlan", request))

    async def drain(
        self,
        node: str,
        *,
        cluster: str = "",
        wait: bool = False,
        timeout: float | None = None,
        force: bool = False,
        reason: str = "",
    ) -> Drain:
        from berth._fleet.draining import Draining

        return await Draining(node, cluster, wait, timeout, force, reason).run_async(self._transport.call)

    async def get_plan(self, plan_id: Id) -> MovePlan:
        return await self._on_plan("GetPlan", id=plan_id)

    async def plans(self) -> tuple[MovePlan, ...]:
        from berth import _move_plans

        pages = self._transport.pages("ListPlans", _move_plans.request_for("ListPlans"))
        return tuple([_move_plans.plan(each) async for page in pages for each in page.plans])

    async def apply_plan(self, plan_id: Id, *, stream: bool = False, reason: str = "") -> MovePlan:
        return await self._on_plan("ApplyPlan", id=plan_id, stream=stream, reason=reason)

    async def watch_plan(self, plan_id: Id) -> AsyncGenerator[MovePlan, None]:
        from berth import _move_plans

        request = _move_plans.request_for("WatchPlan", id=plan_id)
        while True:  # A server that drains ends its streams.
            async with aclosing(self._transport.stream("WatchPlan", request)) as responses:
                async for response in responses:
                    plan = await self._whole_plan(response)
                    yield plan
                    if plan.finish_time:
                        return

    async def pause_plan(self, plan_id: Id, *, reason: str = "") -> MovePlan:
        return await self._on_plan("PausePlan", id=plan_id, reason=reason)

    async def resume_plan(self, plan_id: Id, *, reason: str = "") -> MovePlan:
        return await self._on_plan("ResumePlan", id=plan_id, reason=reason)

    async def cancel_plan(self, plan_id: Id, *, reason: str = "") -> MovePlan:
        return await self._on_plan("CancelPlan", id=plan_id, reason=reason)

    async def join_plan(
        self,
        plan_id: Id,
        moves: Iterable[tuple[Id, str, str]],
        *,
        force: bool = False,
        request_id: Id | None = None,
        reason: str = "",
    ) -> MovePlan:
        from berth import _move_plans

        request = _move_plans.join(plan_id, moves, force, request_id, reason)
        with _move_plans.naming_the_doubt():
            return await self._whole_plan(await self._transport.call("JoinPlan", request))

    async def _submit(
        self, request: submit_pb2.SubmitJobsRequest, uploads: _requests.Uploads, progress: Progress | None
    ) -> Submission:
        if uploads:
            from berth._files.threads import on_thread
            from berth._files.uploading import upload

            await on_thread(
                self._contact, lambda call, tell: uploads.fill(lambda folder: upload(call, folder, tell)), progress
            )
        return _results.submission(request, await self._transport.call("SubmitJobs", request))

    async def _on_plan(self, method: str, **fields: object) -> MovePlan:
        from berth import _move_plans

        return await self._whole_plan(await self._transport.call(method, _move_plans.request_for(method, **fields)))

    async def _whole_plan(self, response: Any) -> MovePlan:
        """Fetch the moves that the response had no room for."""
        from berth import _move_plans

        plan = response.plan
        while len(plan.moves) < plan.move_count:
            request = _move_plans.request_for("GetPlan", id=plan.id, skip_moves=len(plan.moves))
            plan.moves.extend((await self._transport.call("GetPlan", request)).plan.moves)
        return _move_plans.plan(plan)

    async def _list(self, listing: _listing.Listing, deadline: float | None = None) -> AsyncIterator[Job]:
        for request in listing.requests:
            async for page in self._transport.pages("ListJobs", request, deadline=deadline):
                for job in listing.take(request, page):
                    yield _results.job(job)
                if listing.is_complete:
                    break
            if listing.is_complete:
                break
        for job in listing.rest():
            yield _results.job(job)

    async def _get_many(self, ids: Sequence[str], deadline: float | None) -> tuple[Job, ...]:
        found = {job.id: job async for job in self._list(_listing.Listing(_requests.list_jobs({"ids": ids})), deadline)}
        # A list leaves out an unknown id, where `get` raises the error for it.
        return tuple([found.get(job_id) or await self.get(job_id) for job_id in ids])

    async def _events(
        self,
        request: submit_pb2.WatchJobsRequest,
        first: submit_pb2.WatchJobsResponse,
        responses: AsyncGenerator[submit_pb2.WatchJobsResponse, None],
        cursor: str,
    ) -> AsyncGenerator[JobEvent, None]:
        for event in _results.events(first, cursor):
            yield event
        while True:
            cursor = request.cursor
            async with aclosing(responses):
                async for response in responses:
                    for event in _results.events(response, cursor):
                        yield event
                    cursor = request.cursor
            responses = self._transport.stream("WatchJobs", request)  # A server that drains ends its streams.
