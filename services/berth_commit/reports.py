"""Keeps the ledger and one cluster in step, for as long as this process holds the cluster's lease."""

import asyncio
from collections.abc import Sequence

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub
from berth_core.errors import UnavailableError
from berth_core.model import Phase
from berth_ledger import clusters, runs
from berth_ledger.database import Ledger
from berth_ledger.runs import OpenRun
from berth_runtime.channels import with_retries
from berth_runtime.service import Service
from berth_runtime.streams import Outbox
from berth_runtime.tasks import keep_running, until_first_ends, wait_for_event
from berth_runtime.wire import read_reports

_ASK_AGAIN_SECONDS = 2.0
_RUNS_PER_CALL = 1000


async def follow_cluster(service: Service, ledger: Ledger, cluster: str, fence: int) -> None:
    await keep_running(
        f"following the runs of cluster {cluster}", lambda: _Session(service, ledger, cluster).run(fence)
    )


class _Session:
    """One WatchRuns stream."""

    def __init__(self, service: Service, ledger: Ledger, cluster: str) -> None:
        self._ledger = ledger
        self._cluster = cluster
        self._agent = ClusterAgentServiceStub(service.channels.to(service.config.agent_addresses[cluster]))
        self._timeout = service.config.agent_timeout_seconds
        self._orders = Outbox(pb.WatchRunsRequest)

    async def run(self, fence: int) -> None:
        call = self._agent.WatchRuns(wait_for_ready=True)
        try:
            responses = aiter(call)
            first = await anext(responses, None)
            if first is None:
                return
            identity = first.identity
            if identity.cluster != self._cluster:
                raise UnavailableError(f'the agent at its address serves the cluster "{identity.cluster}"')
            await self._ledger.write(
                clusters.accept_agent,
                self._cluster,
                fence,
                identity.incarnation,
                identity.store_id,
                identity.abilities[:],
            )
            await call.write(pb.WatchRunsRequest(accepted=True))
            await self._record(first.reports)
            listed = {uid for report in first.reports for uid in report.uids}
            unlisted = [run for run in await self._ledger.read(runs.open_runs, self._cluster) if run.uid not in listed]

            async def record_each() -> None:
                async for response in responses:
                    await self._record(response.reports)

            await until_first_ends(record_each(), self._keep_asking(unlisted), self._orders.drain(call.write))
        finally:
            call.cancel()

    async def _record(self, messages: Sequence[pb.RunReport]) -> None:
        reports = read_reports(messages)
        if not reports:
            return
        strays = await self._ledger.write(runs.apply_reports, self._cluster, reports)
        if ended := [uid for status, _, uids in reports if status.phase is Phase.ENDED for uid in uids]:
            self._orders.next().recorded_uids.extend(ended)
        await self._ask([OpenRun(job_id, uid, to_stop=True) for job_id, uid in strays])

    async def _keep_asking(self, unlisted: list[OpenRun]) -> None:
        rung = asyncio.Event()
        with self._ledger.listen("orders", rung.set):
            await self._ask(unlisted)
            while True:
                await self._ask(await self._ledger.read(runs.unsettled_runs, self._cluster, _ASK_AGAIN_SECONDS))
                await wait_for_event(rung, _ASK_AGAIN_SECONDS)

    async def _ask(self, open_runs: Sequence[OpenRun]) -> None:
        """Commit and Stop never create anything, so each is also the way to learn what became of a run."""
        for to_stop in (True, False):
            chosen = [run for run in open_runs if run.to_stop == to_stop]
            for start in range(0, len(chosen), _RUNS_PER_CALL):
                await self._ask_some(chosen[start : start + _RUNS_PER_CALL], to_stop)

    async def _ask_some(self, chosen: Sequence[OpenRun], to_stop: bool) -> None:
        job_ids, uids = [run.job_id for run in chosen], [run.uid for run in chosen]

        async def call() -> pb.StopResponse | pb.CommitResponse:
            if to_stop:
                return await self._agent.Stop(pb.StopRequest(job_ids=job_ids, uids=uids), timeout=self._timeout)
            return await self._agent.Commit(pb.CommitRequest(job_ids=job_ids, uids=uids), timeout=self._timeout)

        reply = await with_retries(call, _ASK_AGAIN_SECONDS)
        await self._ledger.write(runs.apply_reports, self._cluster, read_reports(reply.reports))
