"""Keeps the ledger and one cluster in step, for as long as this process holds the cluster's lease."""

import asyncio
import logging
from collections.abc import Sequence

import grpc

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_commit.acceptance import judge_agent
from berth_commit.agents import Agents
from berth_commit.run_ends import record_reports
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase
from berth_core.placement import older_agents
from berth_ledger import clusters
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.jobs import runs, strays
from berth_ledger.jobs.runs import OpenRun
from berth_ledger.sharing import holds
from berth_runtime.proto_codec import read_reports
from berth_runtime.rpc.batch_streams import Outbox
from berth_runtime.service import Service
from berth_runtime.tasks import Pace, keep_running, until_first_ends, wait_for_event
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 2.0
_RUNS_PER_CALL = 1000
_ACKNOWLEDGE_SECONDS, _ACKNOWLEDGE_BURST = 0.25, 4  # Each costs the agent a flush, and nothing waits for it.


async def follow_cluster(service: Service, ledger: Ledger, cluster: str, fence: int) -> None:
    async def follow(name: str, channel: grpc.aio.Channel) -> None:
        if name == cluster:
            what = f"following the runs of cluster {cluster}"
            await keep_running(what, lambda: _Session(service, ledger, cluster).run(channel, fence))

    await service.agents.for_each(follow)  # Its agent may move.


class _Session:
    """One WatchRuns stream."""

    def __init__(self, service: Service, ledger: Ledger, cluster: str) -> None:
        self._agents = Agents(service)
        self._metrics = service.metrics
        self._ledger = ledger
        self._cluster = cluster
        self._orders = Outbox(pb.WatchRunsRequest)
        self._recorded: Outbox[list[str]] = Outbox(list)
        self._cordons: frozenset[str] = frozenset()
        self._holds = pb.Holds(version=-1)
        self._ledger_id = ""
        self._abilities: frozenset[str] = frozenset()
        self._logged: set[str] = set()

    async def run(self, channel: grpc.aio.Channel, fence: int) -> None:
        call = self._agents.stub(channel).WatchRuns(wait_for_ready=True)
        try:
            responses = aiter(call)
            first = await anext(responses, None)
            if first is None:
                return
            if first.identity.cluster != self._cluster:
                raise UnavailableError(f'the agent at its address serves the cluster "{first.identity.cluster}"')
            self._ledger_id, refusal, adopter = await self._ledger.write(judge_agent, fence, first)
            if refusal:
                await call.write(pb.WatchRunsRequest(refusal=refusal, ledger_id=self._ledger_id))
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
                raise UnavailableError(refusal)
            if adopter:
                log.warning("%s adopts the cluster %s from another ledger", adopter, self._cluster)
            self._abilities = frozenset(first.identity.abilities)
            self._cordons = await self._ledger.read(clusters.cordons, self._cluster)
            self._holds = await self._ledger.read(self._read_holds)
            cordons = _write_cordons(self._cordons)
            await call.write(
                pb.WatchRunsRequest(
                    accepted=True, cordons=cordons, holds=self._holds, ledger_id=self._ledger_id, adopt=bool(adopter)
                )
            )
            await self._record(first.reports)
            listed = {uid for report in first.reports for uid in report.uids}
            unlisted = [run for run in await self._ledger.read(runs.open_runs, self._cluster) if run.uid not in listed]

            # What comes during one write shares the next, or a busy cluster's reports would fall ever further behind.
            heard: Outbox[list[pb.RunReport]] = Outbox(list)

            async def listen() -> None:
                async for response in responses:
                    heard.next().extend(response.reports)

            async def acknowledge(uids: list[str]) -> None:
                self._orders.next().recorded_uids.extend(uids)

            await until_first_ends(
                listen(),
                heard.drain(self._record),
                self._recorded.drain(acknowledge, Pace(_ACKNOWLEDGE_SECONDS, _ACKNOWLEDGE_BURST)),
                self._keep_asking(unlisted),
                self._orders.drain(call.write),
            )
        finally:
            call.cancel()

    async def _record(self, messages: Sequence[pb.RunReport]) -> None:
        reports = read_reports(messages)
        if not reports:
            return
        unknown = await record_reports(
            self._ledger, self._metrics, self._cluster, reports, self._ledger_id, is_reply=False
        )
        if ended := [uid for status, _, uids in reports if status.phase is Phase.ENDED for uid in uids]:
            self._recorded.next().extend(ended)
        if unknown:
            await self._stop_strays(unknown)

    async def _stop_strays(self, found: list[tuple[int, str]]) -> None:
        known, stops = await self._ledger.read(strays.look_up, found), []
        for job_id, uid in found:
            if (run := known.get(uid)) is None:
                text = "stops the run %s of job %d in cluster %s, which this ledger lacks (a restore or an adoption)"
                log.warning(text, uid, job_id, self._cluster, extra=about(job_id))
            elif run.is_open:
                raise UnavailableError(f'its agent holds a run that is open in the cluster "{run.cluster}"')
            stops.append(OpenRun(job_id, uid, EndReason.GIVEN_UP))
        await self._ask(stops)

    def _log_new_stops(self, unsettled: Sequence[OpenRun]) -> None:
        """Each stop is asked for again until its run has ended, but logged once."""
        by_reason: dict[EndReason, list[str]] = {}
        for run in unsettled:
            if run.stop_reason and run.uid not in self._logged:
                by_reason.setdefault(run.stop_reason, []).append(str(run.job_id))
        self._logged = {run.uid for run in unsettled if run.stop_reason}
        for reason, job_ids in by_reason.items():
            for start in range(0, len(job_ids), _RUNS_PER_CALL):
                some = ", ".join(job_ids[start : start + _RUNS_PER_CALL])
                log.info("stops runs in cluster %s (%s), of jobs %s", self._cluster, reason.name.lower(), some)

    async def _keep_asking(self, unlisted: list[OpenRun]) -> None:
        notified = asyncio.Event()
        with self._ledger.listen("orders", notified.set):
            self._pass_on(await self._ledger.read(self._read_holds))
            await self._ask(unlisted)
            while True:
                cordons, unsettled, latest = await self._ledger.read(self._read_orders)
                self._pass_on(latest)
                if cordons != self._cordons:
                    self._cordons = cordons
                    self._orders.next().cordons.CopyFrom(_write_cordons(cordons))
                self._log_new_stops(unsettled)
                await self._ask(unsettled)
                await wait_for_event(notified, _ASK_AGAIN_SECONDS)

    def _pass_on(self, latest: pb.Holds) -> None:
        if latest.version > self._holds.version:
            if latest.holds != self._holds.holds:
                self._orders.next().holds.CopyFrom(latest)
            self._holds = latest

    async def _ask(self, open_runs: Sequence[OpenRun]) -> None:
        """Commit and Stop never create anything, so each is also the way to learn what became of a run."""
        for to_stop in (True, False):
            chosen = [run for run in open_runs if bool(run.stop_reason) == to_stop]
            for start in range(0, len(chosen), _RUNS_PER_CALL):
                await self._ask_some(chosen[start : start + _RUNS_PER_CALL], to_stop)

    async def _ask_some(self, chosen: Sequence[OpenRun], to_stop: bool) -> None:
        job_ids, uids = [run.job_id for run in chosen], [run.uid for run in chosen]

        reply: pb.StopResponse | pb.CommitResponse
        if to_stop:
            # This call may overtake the stream, and a victim's room must never be free without its hold.
            request = pb.StopRequest(job_ids=job_ids, uids=uids, holds=self._holds if self._holds.holds else None)
            request.moved_uids.extend(run.uid for run in chosen if run.stop_reason is EndReason.MOVED)
            request.ledger_id = self._ledger_id
            reply = await self._agents.stop(self._cluster, request)
        else:
            reply = await self._agents.commit(self._cluster, pb.CommitRequest(job_ids=job_ids, uids=uids))
        await record_reports(self._ledger, self._metrics, self._cluster, read_reports(reply.reports), is_reply=True)

    def _read_orders(self, transaction: Transaction) -> tuple[frozenset[str], list[OpenRun], pb.Holds]:
        unsettled = runs.unsettled_runs(transaction, self._cluster, _ASK_AGAIN_SECONDS)
        return clusters.cordons(transaction, self._cluster), unsettled, self._read_holds(transaction)

    def _read_holds(self, transaction: Transaction) -> pb.Holds:
        """Read these after the runs to stop, so that they include the holds that those runs make way for."""
        version = holds.version(transaction)
        if version == self._holds.version:
            return self._holds
        message = pb.Holds(version=version)
        for hold in sorted(holds.in_cluster(transaction, self._cluster)):
            if older_agents.unknown(older_agents.newer_in([hold.shape]), self._abilities):
                continue  # An older agent has taken the place of the one that found this room.
            message.holds.add(
                job_id=hold.job_id, gang_id=hold.gang_id, node=hold.node, shape=hold.shape, lends=hold.lends
            )
        return message


def _write_cordons(closed: frozenset[str]) -> pb.Cordons:
    return pb.Cordons(cluster=clusters.WHOLE_CLUSTER in closed, nodes=closed - {clusters.WHOLE_CLUSTER})
