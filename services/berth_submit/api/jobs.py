"""The public API's calls."""

import dataclasses
from collections.abc import Iterator

from berth_api.v1 import submit_pb2 as pb
from berth_core.errors import InputError
from berth_core.jobspec.files import HAS_INPUTS
from berth_core.jobspec.grids.placeholders import fill
from berth_core.syntax.name_patterns import NamePattern
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Waits
from berth_ledger.jobs import history, inputs
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.queries import StoredJob
from berth_runtime.blobs.interface import Blobs
from berth_runtime.rpc.identity import caller
from berth_runtime.server.grpc_server import Context, header
from berth_runtime.service import Service
from berth_runtime.turns import Turns, paced
from berth_submit import invited
from berth_submit.agents import Agents
from berth_submit.api.authorization import has_rights_of, require_own, searchable, visible, visible_explanation
from berth_submit.api.cancel_retry import cancel_jobs, retry_job
from berth_submit.api.changes import change_jobs, write_changes
from berth_submit.api.details import write_details
from berth_submit.api.explain.job import explain
from berth_submit.api.explain.pool import PoolExplainer
from berth_submit.api.explain.start import add_estimate
from berth_submit.api.live_use import LiveUses
from berth_submit.api.logs import LogReader
from berth_submit.api.pipelines import write_graph, write_waits
from berth_submit.api.watch import Watches
from berth_submit.authors import note_acting
from berth_submit.forecasts.forecaster import Forecaster
from berth_submit.intake.job_limits import JobLimits
from berth_submit.intake.submit import Submitter
from berth_submit.reply_size import clipped, fitting, with_latest_runs
from berth_submit.store import Store, parse_id
from berth_submit.views import page_size, plain_text, read_filter, read_page_token, write_job, write_state

_JOBS_LOADED_AT_ONCE = 500
_FEW_RUNS = 20
_SMALL_POD_BYTES = 4096
_USERS_ASKING_AGENTS = 32


class SubmitServicer:
    def __init__(self, service: Service, store: Store, blobs: Blobs, job_limits: JobLimits) -> None:
        self._blobs = blobs
        self._job_limits = job_limits
        self._service = service
        self._store = store
        self._agents = Agents(service)
        # The answers cost the agents and the queue, which also serve the jobs that are being placed.
        self._asking_agents = Turns("agents", _USERS_ASKING_AGENTS)
        self._pools = PoolExplainer(service, store, self._agents, self._asking_agents)
        self._live_uses = LiveUses(store, self._agents)
        self._forecaster = Forecaster(service.config, store.ledger, self._agents)
        self._watches = Watches(store)
        self._submitter = Submitter(service, store, job_limits)

    async def SubmitJobs(self, request: pb.SubmitJobsRequest, context: Context) -> pb.SubmitJobsResponse:
        return await self._submitter.submit(request, caller.get(), header(context, "traceparent"))

    async def GetJob(self, request: pb.GetJobRequest, context: Context) -> pb.GetJobResponse:
        stored = await self._store.job(job_id := parse_id(request.id))
        row, waits = stored.row, None
        await self._note_read(stored)
        if (row.group_id or row.waits & Waits.DEPENDENT) and has_rights_of(row.owner):
            waits = await self._store.ledger.read(write_waits, row.group_id or row.id)
        changes = await self._store.ledger.read_briefly(history.of_job, job_id)
        has_inputs = HAS_INPUTS.encode() in stored.template.pod
        sources = await self._store.ledger.read_briefly(inputs.of_job, job_id) if has_inputs else {}

        def respond() -> pb.GetJobResponse:
            job = visible(write_job(stored))
            if not job.redacted:
                pod = stored.template.pod
                job.changes.extend(write_changes(changes))
                job.details.CopyFrom(write_details(fill(pod, stored.values) if stored.values else pod))
                job.details.inputs.update({name: str(source.id) for name, source in sources.items()})
            if waits is not None:
                job.details.MergeFrom(waits)
            job.trace_url = self._service.config.trace_url(job.trace_id)
            if request.before_run:
                del job.runs[request.before_run - 1 :]
            return pb.GetJobResponse(job=with_latest_runs(job))

        small = len(stored.runs) <= _FEW_RUNS and not stored.members and len(stored.template.pod) <= _SMALL_POD_BYTES
        return respond() if small else await self._store.ledger.in_turn(respond)

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        wanted = dataclasses.replace(
            await read_filter(self._store, request.filter),
            name=NamePattern(plain_text(request.name, "the pattern of names", 253)) if request.name else None,
            since=request.since.seconds + request.since.nanos / 1e9 if request.HasField("since") else None,
            until=request.until.seconds + request.until.nanos / 1e9 if request.HasField("until") else None,
        )
        wanted, size = await self._store.checked(searchable(wanted)), page_size(request.page_size)
        if request.fold and (wanted.ids or wanted.groups or wanted.group_id is not None):
            raise InputError("a listing of named jobs, of members or of groups cannot be folded. Leave fold unset.")
        templates = self._store.templates
        after = read_page_token(request.page_token)
        await note_acting(self._store.ledger, "job.list")

        def load(transaction: Transaction, ids: list[int]) -> Iterator[StoredJob]:
            for start in range(0, len(ids), _JOBS_LOADED_AT_ONCE):  # A reply may be full long before the last.
                some = ids[start : start + _JOBS_LOADED_AT_ONCE]
                by_id = {job.row.id: job for job in queries.load_jobs(transaction, templates, some)}
                yield from (by_id[job_id] for job_id in some)

        def respond(transaction: Transaction) -> pb.ListJobsResponse:
            page = queries.find_jobs(transaction, templates, wanted, after, size, request.newest_first, request.fold)
            jobs = fitting(with_latest_runs(visible(write_job(job))) for job in paced(load(transaction, page.ids)))
            last = int(jobs[-1].id) if len(jobs) < len(page.ids) else page.last
            if last and request.fold:
                last = queries.place_after(transaction, last, request.newest_first)
            reply = pb.ListJobsResponse(jobs=jobs, next_page_token="" if last is None else str(last), searched=True)
            if request.count:
                by_state, reply.counts_truncated = queries.count_jobs(transaction, templates, wanted)
                for state, count in sorted(by_state.items()):
                    reply.counts.add(state=write_state(state), count=count)
            return reply

        return await self._store.ledger.read(respond)

    async def WatchJobs(self, request: pb.WatchJobsRequest, context: Context) -> None:
        await note_acting(self._store.ledger, "job.list")
        await self._watches.send(request, context.write)

    async def CancelJobs(self, request: pb.CancelJobsRequest, context: Context) -> pb.CancelJobsResponse:
        return await cancel_jobs(self._store, request, caller.get())

    async def RetryJob(self, request: pb.RetryJobRequest, context: Context) -> pb.RetryJobResponse:
        return await retry_job(self._service.config, self._store, self._job_limits, request, caller.get())

    async def ChangeJobs(self, request: pb.ChangeJobsRequest, context: Context) -> pb.ChangeJobsResponse:
        return await change_jobs(self._service.config, self._store, request, caller.get())

    async def ReadLogs(self, request: pb.ReadLogsRequest, context: Context) -> None:
        await LogReader(self._store, self._agents, self._blobs, request).send(context.write)

    async def ExplainJob(self, request: pb.ExplainJobRequest, context: Context) -> pb.ExplainJobResponse:
        async with self._asking_agents.take():
            job = await self._store.job(parse_id(request.id))
            await self._note_read(job)
            why = visible_explanation(await explain(self._service, self._store, self._agents, job), job.row.owner)
        if request.estimate:  # Outside the turn, which the user's other calls need.
            await add_estimate(why, self._service, self._store, self._forecaster, job)
        else:
            why.ClearField("estimate_note")
        why.summary, why.remedy = clipped(why.summary), clipped(why.remedy)
        del why.rejections[len(fitting(why.rejections, len(f"{why.summary}{why.remedy}".encode()))) :]
        return why

    async def ExplainPool(self, request: pb.ExplainPoolRequest, context: Context) -> pb.ExplainPoolResponse:
        causes = await self._pools.explain(request.pool)
        await note_acting(self._store.ledger, "job.list")  # Its examples quote the user's jobs.
        return causes

    async def GetJobGraph(self, request: pb.GetJobGraphRequest, context: Context) -> pb.GetJobGraphResponse:
        job_id = parse_id(request.id)
        await require_own(self._store, [job_id], "see its pipeline")
        await note_acting(self._store.ledger, "job.read", job_id)
        graph = await self._store.ledger.read(write_graph, self._store.templates, job_id)
        if not graph.jobs:
            raise await self._store.missing(job_id)
        return graph

    async def MeasureJobs(self, request: pb.MeasureJobsRequest, context: Context) -> pb.MeasureJobsResponse:
        page = await self._live_uses.page(request)
        await note_acting(self._store.ledger, "job.list")
        return page

    async def ListClusters(self, request: pb.ListClustersRequest, context: Context) -> pb.ListClustersResponse:
        response = await self._agents.list_clusters(request, self._store.ledger)
        await invited.complete(self._service, self._store.ledger, response.clusters)
        return response

    async def ListNodes(self, request: pb.ListNodesRequest, context: Context) -> pb.ListNodesResponse:
        async with self._asking_agents.take():
            return await self._agents.list_nodes(request)

    async def MapCluster(self, request: pb.MapClusterRequest, context: Context) -> pb.MapClusterResponse:
        async with self._asking_agents.take():
            return await self._agents.map_cluster(request)

    async def _note_read(self, job: StoredJob) -> None:
        if has_rights_of(job.row.owner):  # Otherwise its content is not shown.
            await note_acting(self._store.ledger, "job.read", job.row.id)
