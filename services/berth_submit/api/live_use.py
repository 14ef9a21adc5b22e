"""Running jobs with what they use now, which is asked of their clusters on demand."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence

import grpc

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.cluster_agent_pb2 import MeasureRunsRequest
from berth_api.v1.job_pb2 import Job
from berth_api.v1.use_pb2 import LiveUse
from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.jobs.reads import queries
from berth_runtime.turns import Turns, paced
from berth_submit.agents import Agents
from berth_submit.api.authorization import own_only, require_named
from berth_submit.reply_size import fitting
from berth_submit.store import Store
from berth_submit.views import page_size, read_filter, read_page_token, write_job

_ANSWER_SECONDS = 3.0
_USERS_AT_ONCE = 1024  # A turn is nearly all waiting.
_JOBS_LOADED_AT_ONCE = 500
_DOING = "see the use of"


class LiveUses:
    def __init__(self, store: Store, agents: Agents) -> None:
        self._store = store
        self._agents = agents
        self._turns = Turns("measuring", _USERS_AT_ONCE)

    async def page(self, request: pb.MeasureJobsRequest) -> pb.MeasureJobsResponse:
        wanted = await self._store.checked(own_only(await read_filter(self._store, request.filter), _DOING))
        await require_named(self._store, wanted, "see what it uses")
        if wanted.states and JobState.RUNNING not in wanted.states:
            return pb.MeasureJobsResponse()
        after, size = read_page_token(request.page_token), page_size(request.page_size)
        async with self._turns.take():
            jobs, last = await self._store.ledger.read(self._find, wanted, after, size)
            uids: dict[str, list[str]] = {}
            for job in jobs:
                uids.setdefault(job.cluster, []).append(job.runs[0].uid)
            uses = dict(zip(uids, await asyncio.gather(*map(self._ask, uids, uids.values())), strict=True))

        def respond() -> pb.MeasureJobsResponse:
            unheard = LiveUse(problem="it has just ended")
            page = fitting(
                pb.MeasuredJob(job=job, use=uses[job.cluster].get(job.runs[0].uid, unheard)) for job in paced(jobs)
            )
            token = page[-1].job.id if len(page) < len(jobs) else str(last or "")
            return pb.MeasureJobsResponse(jobs=page, next_page_token=token)

        return await self._store.ledger.in_turn(respond)

    def _find(
        self, transaction: Transaction, wanted: queries.JobFilter, after: int, size: int
    ) -> tuple[list[Job], int | None]:
        ids = wanted.ids and [*wanted.ids, *queries.running_members(transaction, wanted.ids)]
        wanted = dataclasses.replace(wanted, ids=ids, states=[JobState.RUNNING], unfinished=True)
        templates = self._store.templates
        page = queries.find_jobs(transaction, templates, wanted, after, size)
        jobs = []
        for start in range(0, len(page.ids), _JOBS_LOADED_AT_ONCE):
            for each in paced(
                queries.load_jobs(transaction, templates, page.ids[start : start + _JOBS_LOADED_AT_ONCE])
            ):
                if each.runs:  # A group has none.
                    jobs.append(job := write_job(each))
                    del job.runs[:-1]
        return jobs, page.last

    async def _ask(self, cluster: str, uids: Sequence[str]) -> Mapping[str, LiveUse]:
        problem = "is no longer in the configuration"
        if cluster in self._agents.clusters:
            try:
                request = MeasureRunsRequest(uids=uids)
                return (await self._agents.stub(cluster).MeasureRuns(request, timeout=_ANSWER_SECONDS)).uses
            except grpc.aio.AioRpcError as error:
                is_old = error.code() is grpc.StatusCode.UNIMPLEMENTED
                problem = "has an agent that is too old to measure; upgrade it" if is_old else "does not answer"
        return dict.fromkeys(uids, LiveUse(problem=f'the cluster "{cluster}" {problem}'))
