"""The ClusterAgent service's calls."""

import asyncio
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import msgspec
import numpy as np

from berth_agent.admission import UNANSWERED, Previews, admit, explain, ignoring_taints
from berth_agent.cluster import Cluster
from berth_agent.cluster_capacity import within_capacity
from berth_agent.cluster_state import read_state
from berth_agent.dry_run import find_room_as_admitted, read_holds
from berth_agent.exchange import serve_exchange
from berth_agent.explanations import explain_sample
from berth_agent.launches import read_launches
from berth_agent.ledger_binding import LedgerBinding
from berth_agent.logs import collect_logs, read_run_log
from berth_agent.node_listing import NodeListing
from berth_agent.pauses import with_pauses
from berth_agent.run_stream import RunStream
from berth_agent.runs import Runs
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.attempt_pb2 import ClusterLoad, ClusterSummary
from berth_connectors.exec.interactive import with_stand_in
from berth_connectors.interface import Connector, RunTemplate
from berth_core.errors import SUPERSEDED, InputError, UnavailableError
from berth_core.model import Ability, decode_shape
from berth_core.placement.attempts import with_every_node
from berth_core.placement.inter_pod_rules import may_await_others
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.sampling import Demand, SamplingOptions, eligible_nodes, every_node, sample_in_steps
from berth_core.scale_up.template_nodes import is_template_node
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.proto_codec import write_live_uses, write_rejections, write_reports, write_sample
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import Background, wait_for_event
from berth_runtime.telemetry.logs import remember_traces
from berth_runtime.telemetry.tracing import Tracer

T = TypeVar("T")
_HEARTBEAT_SECONDS = 5.0
_URGENT_GAP_SECONDS, _USUAL_GAP_SECONDS = 0.01, 0.1  # Between summaries. Only room that jobs wait for is urgent.
_RESERVATIONS_REMEMBERED = 256
_BATCHES_LISTED = 32


class AgentPlugins:
    """One pool's plugins."""

    def __init__(self, plugins: Plugins, *, offers: bool = False) -> None:
        self.sampling = plugins.sampling(offers=offers)
        self.strategies = plugins.strategies()
        self.checks = plugins.check_conflicts()
        # A pipeline caches its answers for one catalog, and FindRoom has a second, without cordons.
        self.at_best = plugins.sampling()
        self._plugins = plugins

    @functools.cached_property
    def growth(self) -> Pipeline:
        """For the catalog that has template nodes."""
        return self._plugins.sampling()


class AgentServicer:
    def __init__(
        self,
        cluster: Cluster,
        runs: Runs,
        connector: Connector,
        plugins: PerPool[AgentPlugins],
        background: Background,
        tracer: Tracer,
        binding: LedgerBinding,
    ) -> None:
        self._binding = binding
        self._cluster = cluster
        self._listing = NodeListing(cluster)
        self._runs = runs
        self._connector = connector
        self._admit = functools.partial(admit, connector)
        self._previews = Previews(connector)
        self._plugins = plugins
        self._holds_version = -1
        self._background = background
        self._tracer = tracer
        self._random = np.random.default_rng()
        self._reservations: dict[int, asyncio.Task[pb.ReserveResponse]] = {}
        self._reserved_batches: deque[int] = deque(maxlen=_BATCHES_LISTED)

    async def Sample(self, request: pb.SampleRequest, context: Context) -> pb.SampleResponse:
        response = await self._sample(request)
        if request.reasons and not response.sample.eligible_nodes:
            shape = request.demands[0].shape
            is_unanswered = await self._previews.unanswered([shape])
            response = await self._sample(request)
            if is_unanswered and not response.sample.eligible_nodes:
                for rejection in response.sample.rejections:
                    rejection.reason += UNANSWERED
        return response

    async def _sample(self, request: pb.SampleRequest) -> pb.SampleResponse:
        self._cluster.require_ready()
        plugins = self._plugins[request.pool]
        if request.strategy not in plugins.strategies:
            raise InputError(f'its agent lacks the sampling strategy "{request.strategy}"; list it in samplingPlugins')
        spans = self._tracer.start(f"agent.sample {self._cluster.settings.name}", dict(enumerate(request.traceparents)))
        holders = request.holder_ids[:]
        self.settle_waiting_pods()
        asked = request.demands[:]
        shapes = [each.shape for each in asked]
        admitted = list(map(self._previews.expect if request.reasons else self._admit, shapes))
        together = sum(each.count for each in asked if each.gang or request.every_node)
        self._cluster.cache.expect([shape for shape, _ in admitted], max(together, 1))
        nodes = self._cluster.view(frozenset(holders))
        load = None
        if request.load or self._cluster.totals.is_capped(nodes):
            instances = self._runs.run_count + self._runs.reservation_count
            actual = self._cluster.cache.actual(time.monotonic())
            load = self._cluster.totals.load(actual, instances, self._cluster.unbound_shapes())
            if load.capped:
                members = [each.count for each in asked] if request.every_node else None
                admitted = within_capacity(load, admitted, members)
        demands = [
            Demand(shape, each.count, each.wide, not objection)
            for (shape, objection), each in zip(admitted, asked, strict=True)
        ]
        strategy = plugins.strategies[request.strategy]
        options = SamplingOptions(strategy, request.nodes_to_sample_bp, request.spare_nodes, request.details)
        if holders or request.every_node:
            # An explanation is about the nodes as they are, not as they would be with other members in place.
            options = options._replace(every_node=not request.reasons, held_rows=self._cluster.cache.held_rows(holders))
        searched = {index for index, each in enumerate(asked) if each.gang and each.wide}
        wanted, how = with_every_node(demands, options, searched, len(nodes))
        response = pb.SampleResponse()
        # These belong to the view, and runs may be reserved while the sample is taken.
        response.sample.version.CopyFrom(self._cluster.version())
        response.sample.reserved_batch_ids.extend(self._reserved_batches)
        if any(map(may_await_others, {shape.rules for shape, _ in admitted})):
            self._cluster.cache.awaits_arrival = True
        sample = await with_pauses(sample_in_steps(plugins.sampling, wanted, nodes, how, self._random))
        if not request.reasons and (any(each.wide for each in asked) or not sample.members.any(axis=1).all()):
            self._cluster.await_room(request.pool)
        write_sample(sample, response.sample)
        response.sample.knows_gangs = True
        # A wide demand has been here before.
        plugins.sampling.learn([each.shape for each in demands], [0 if each.wide else each.jobs for each in demands])
        has_gang = request.every_node or bool(searched)
        doubts = [] if request.reasons else self._previews.doubts(shapes, demands, sample, gang=has_gang)
        behind_taints: set[int] = set()
        if doubts and any(nodes.attribute("taints").values):
            both = [each.shape for index in doubts for each in (demands[index], ignoring_taints(demands[index]))]
            counts = eligible_nodes(plugins.sampling, both, nodes)[0].sum(axis=1)
            behind_taints.update(itertools.compress(doubts, counts[1::2] > counts[::2]))
        if (upcoming := self._cluster.upcoming) and not (holders or request.every_node or request.reasons):
            # With details, Decision's own filters may yet remove every real node.
            lacking = [
                each._replace(admitted=each.admitted and (not row.any() or (each.wide and options.details)))
                for each, row in zip(demands, sample.members, strict=True)
            ]
            # A node that is there may yet do, and a gang gets no new ones.
            for index in behind_taints.union(index for index, each in enumerate(asked) if each.gang):
                lacking[index] = lacking[index]._replace(admitted=False)
            if growth := upcoming.sample(plugins.growth, lacking, options, time.monotonic(), self._random):
                write_sample(growth, response.sample.growth)
            left = [index for index in doubts if not (growth and growth.members[index].any())]
            hopeful = [ignoring_taints(lacking[index]) for index in left]
            if tainted := upcoming.sample(plugins.growth, hopeful, options, time.monotonic(), self._random):
                behind_taints.update(itertools.compress(left, np.any(tainted.members, axis=1)))
        for index in doubts:
            self._previews.look_into(shapes[index], behind_taints=index in behind_taints)
        if load:
            message = ClusterLoad(allocatable=load.allocatable, instances=load.instances, capped=load.capped)
            response.sample.load.CopyFrom(message)
        response.sample.demand_indexes.extend(request.demand_indexes)
        if request.reasons:
            found = explain(plugins.sampling, decode_shape(shapes[0]), admitted[0], nodes)
            response.sample.eligible_nodes = found.fitting_nodes
            response.sample.rejections.extend(write_rejections(found.counts))
            if upcoming and not admitted[0].objection:
                response.sample.rejections.extend(
                    write_rejections(upcoming.refusals(admitted[0].shape, time.monotonic()))
                )
        if request.explained_indexes:
            await with_pauses(explain_sample(plugins.sampling, request, admitted, nodes, sample, response.sample))
        spans.end({"berth.cluster": nodes.cluster, "berth.nodes": len(nodes)})
        return response

    async def FindRoom(self, request: pb.FindRoomRequest, context: Context) -> pb.FindRoomResponse:
        self._cluster.require_ready()
        response = pb.FindRoomResponse()
        if request.details:
            write_sample(every_node(self._cluster.cache.actual(time.monotonic())), response.nodes)
            return response
        plugins = self._plugins[request.pool]
        pipeline = plugins.at_best if request.question == pb.ROOM_QUESTION_EVER else plugins.sampling
        rooms = await find_room_as_admitted(self._cluster, pipeline, self._previews, request, self._runs.residents_of)
        for room in rooms:
            start_in = room.start_in if room.start_in < math.inf else None
            response.rooms.add(nodes=room.nodes, victims=room.victims, shortfall=room.shortfall, start_in=start_in)
        return response

    async def ReadState(self, request: pb.ReadStateRequest, context: Context) -> pb.ReadStateResponse:
        self._cluster.require_ready()
        state = await with_pauses(read_state(self._cluster, request.pool, request.shapes, self._previews.expect))
        return pb.ReadStateResponse(state=msgspec.json.encode(state))

    def settle_waiting_pods(self) -> None:
        if self._cluster.upcoming:
            self._cluster.upcoming.settle(lambda pool: self._plugins[pool].sampling, time.monotonic())

    def _set_holds(self, holds: pb.Holds, *, anew: bool = False) -> None:
        if anew or holds.version > self._holds_version:
            self._holds_version = holds.version
            self._cluster.cache.set_holds(read_holds(holds.holds, self._admit))
            self._cluster.changed()

    async def Reserve(self, request: pb.ReserveRequest, context: Context) -> pb.ReserveResponse:
        reservation = self._reservations.get(request.request_id)
        if reservation is None:
            self._cluster.require_ready()
            self._require_ledger(request.ledger_id)
            reservation = self._reservations[request.request_id] = self._background.start(self._reserve(request))
            if len(self._reservations) > _RESERVATIONS_REMEMBERED:
                del self._reservations[next(iter(self._reservations))]
        return await asyncio.shield(reservation)

    async def _reserve(self, request: pb.ReserveRequest) -> pb.ReserveResponse:
        remember_traces(request.traceparents)
        name = self._cluster.settings.name
        spans = self._tracer.start(f"agent.reserve {name}", request.traceparents, {"berth.cluster": name})
        admitted = [self._admit(each.shape) for each in request.templates]
        templates = [
            RunTemplate(
                shape, with_stand_in(each.pod) if Ability.INTERACTIVE in shape.rules.needs else each.pod, each.user
            )
            for (shape, _), each in zip(admitted, request.templates, strict=True)
        ]
        # Not the request's id, which a very late repeat could bring again.
        stem = f"{self._random.integers(2**63):x}"
        launches, template_indexes = read_launches(request, templates, stem)
        objections = {}
        if any(objection for _, objection in admitted):
            objections = {i: why for i, t in enumerate(template_indexes) if (why := admitted[t].objection)}
        plugins = self._plugins[request.pool]
        self.settle_waiting_pods()
        if self._cluster.upcoming and any(map(is_template_node, request.nodes)):
            conflicts = self._runs.take_room_or_growth(launches, objections, plugins.checks, plugins.growth)
        else:
            conflicts = self._runs.take_room(launches, objections, plugins.checks, has_hold=request.held)
        response = pb.ReserveResponse(version=self._cluster.version())
        if request.first_choice:
            self._reserved_batches.append(request.batch_id)
        try:
            results = await self._runs.create(launches, conflicts)
        finally:
            spans.end()
        response.uids.extend([result if isinstance(result, str) else "" for result in results])
        for launch, result in zip(launches, results, strict=True):
            if not isinstance(result, str):
                refusal = pb.Refusal(kind=pb.RefusalKind.ValueType(result.kind), message=result.message)
                response.refusals[launch.job_id].CopyFrom(refusal)
        return response

    async def Commit(self, request: pb.CommitRequest, context: Context) -> pb.CommitResponse:
        self._cluster.require_name(request.cluster)
        for traceparent in request.traceparents:
            self._tracer.keep(traceparent)
        spans = self._tracer.start(f"agent.commit {self._cluster.settings.name}", dict(enumerate(request.traceparents)))
        uids = request.uids[:]
        try:
            statuses = await self._to_the_end(self._runs.start(uids))
        finally:
            spans.end({"berth.cluster": self._cluster.settings.name})
        return pb.CommitResponse(reports=write_reports(request.job_ids[:], uids, statuses))

    async def Exchange(self, requests: AsyncIterator[pb.ExchangeRequest], context: Context) -> None:
        async def answer(request: pb.ExchangeRequest) -> pb.ExchangeResponse:
            match request.WhichOneof("call"):
                case "sample":
                    return pb.ExchangeResponse(sample=await self.Sample(request.sample, context))
                case "reserve":
                    return pb.ExchangeResponse(reserve=await self.Reserve(request.reserve, context))
                case "commit":
                    return pb.ExchangeResponse(commit=await self.Commit(request.commit, context))
            return pb.ExchangeResponse()

        await serve_exchange(requests, context, answer)

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        await self._to_the_end(self._runs.act(self._connector.abort, request.uids[:]))
        if request.superseded_incarnation == self._cluster.incarnation:
            self._cluster.set_refusal(SUPERSEDED)
        return pb.AbortResponse()

    async def Stop(self, request: pb.StopRequest, context: Context) -> pb.StopResponse:
        self._cluster.require_name(request.cluster)
        self._require_ledger(request.ledger_id)
        if request.HasField("holds"):
            self._set_holds(request.holds)
        uids = request.uids[:]
        stop = functools.partial(self._connector.stop_for_moves, moved=frozenset(request.moved_uids))
        statuses = await self._to_the_end(self._runs.act(stop if request.moved_uids else self._connector.stop, uids))
        return pb.StopResponse(reports=write_reports(request.job_ids[:], uids, statuses))

    def _require_ledger(self, ledger_id: str) -> None:
        if ledger_id != self._binding.ledger_id:
            raise UnavailableError("its agent serves another ledger")

    async def _to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """Finish a change even if the caller gives up, or the cache would miss its result."""
        if self._cluster.refusal:  # This agent may be looking at the wrong store, where every run seems gone.
            work.close()
            raise UnavailableError(self._cluster.problem)
        result: T = await asyncio.shield(self._background.start(work))
        return result

    async def WatchRuns(self, requests: AsyncIterator[pb.WatchRunsRequest], context: Context) -> None:
        await RunStream(self._cluster, self._runs, self._binding, context).serve(self._connector, requests, self._obey)

    def _obey(self, request: pb.WatchRunsRequest) -> None:
        if request.HasField("cordons"):
            self._cluster.cache.set_closed(request.cordons.cluster, frozenset(request.cordons.nodes))
            self._cluster.changed()
        if request.HasField("holds"):
            self._set_holds(request.holds, anew=request.accepted)
        if request.recorded_uids:
            self._background.start(self._runs.forget(request.recorded_uids[:]))

    async def WatchCluster(self, request: pb.WatchClusterRequest, context: Context) -> None:
        with self._cluster.watching() as changed, self._cluster.watching(awaited_room=True) as urgent:
            while True:
                changed.clear()
                urgent.clear()
                await context.write(pb.WatchClusterResponse(summary=self._summary()))
                await asyncio.sleep(_URGENT_GAP_SECONDS)
                await wait_for_event(urgent, _USUAL_GAP_SECONDS - _URGENT_GAP_SECONDS)
                await wait_for_event(changed, _HEARTBEAT_SECONDS)

    async def DescribeCluster(self, request: pb.DescribeClusterRequest, context: Context) -> pb.DescribeClusterResponse:
        response = pb.DescribeClusterResponse(summary=self._summary(), ledger_id=self._binding.ledger_id)
        self._listing.write(request, response)
        return response

    async def MeasureRuns(self, request: pb.MeasureRunsRequest, context: Context) -> pb.MeasureRunsResponse:
        return pb.MeasureRunsResponse(uses=write_live_uses(await self._connector.measure(request.uids[:])))

    async def ReadRunLog(self, request: pb.ReadRunLogRequest, context: Context) -> None:
        async for piece in read_run_log(self._connector, request):
            await context.write(piece)

    async def CollectLogs(self, request: pb.CollectLogsRequest, context: Context) -> pb.CollectLogsResponse:
        return await collect_logs(self._connector, request)

    def _summary(self) -> ClusterSummary:
        summary = self._cluster.summary()
        summary.cluster.run_count = self._runs.run_count
        summary.cluster.reservation_count = self._runs.reservation_count
        summary.cluster.conflict_count = self._runs.conflict_count
        return summary
