"""The Decision service's calls."""

import logging
import time
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import numpy as np

from berth_api.v1 import attempt_pb2
from berth_api.v1 import decision_pb2 as pb
from berth_api.v1.attempt_pb2 import Outcome
from berth_api.v1.commit_pb2 import MultiBindRequest, MultiBindResponse
from berth_api.v1.commit_pb2_grpc import CommitServiceStub
from berth_core.model import Shape, decode_shape
from berth_core.placement.attempts import unplaced_job
from berth_core.placement.batch_gangs import decide_with_gangs
from berth_core.placement.decision import NONE, Assumed, Choices, Source, decide, use_as_last_resort
from berth_core.placement.diagnosis import diagnose
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.pipeline import show_batch
from berth_decision.assumptions import Assumptions
from berth_decision.cluster_order import cluster_order
from berth_decision.explanations import Explainer
from berth_decision.gangs import gangs_of, without_nodes
from berth_decision.reservations import Reservations
from berth_decision.scale_up import with_growth
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.proto_codec import read_sample, write_rejections
from berth_runtime.rpc.batch_streams import Fanout, Outbox
from berth_runtime.server.grpc_server import Context
from berth_runtime.service import Service
from berth_runtime.tasks import until_first_ends
from berth_runtime.telemetry.attempt_notes import keep_final

log = logging.getLogger(__name__)

_SMALL_BATCH = 128


class _Decided(NamedTuple):
    binding: MultiBindRequest  # Of the jobs that got candidates.
    unplaced: list[Outcome]
    headroom: int | None


class _PoolPlugins:
    def __init__(self, plugins: Plugins) -> None:
        self.all = plugins
        self.pipeline = plugins.decision()
        self.reserve = plugins.reserve()


class DecisionServicer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._plugins = PerPool(service.config, _PoolPlugins)
        self._reservations = Reservations()
        self._assumptions = Assumptions()
        self._random = np.random.default_rng()

    async def Decide(self, requests: AsyncIterator[pb.DecideRequest], context: Context) -> None:
        await context.send_initial_metadata(())
        outbox = Outbox(pb.DecideResponse)

        def relay(outcome: Outcome) -> None:
            keep_final(self._service.tracer, outcome)
            self._reservations.unreserve(outcome.batch_id, outcome.job_ids)
            outbox.next().outcomes.append(outcome)

        def answered(response: MultiBindResponse, _: str) -> None:
            for settlement in response.settlements:
                self._assumptions.settle(settlement, time.monotonic())
            for binding in response.bindings:
                self._reservations.use(binding)
            for outcome in response.outcomes:
                relay(outcome)

        def lost(outcome: Outcome) -> None:
            self._assumptions.abandon(outcome.batch_id)
            relay(outcome)

        commits: Fanout[MultiBindRequest, MultiBindResponse] = Fanout(
            "Commit",
            self._service.channels,
            self._service.discovery.commits,
            lambda channel: CommitServiceStub(channel).MultiBind,
            answered,
            lost,
            relay,
        )

        async def decide_each() -> None:
            async for request in requests:
                with self._service.metrics.timing("decision"):
                    binding, unplaced, headroom = self._decide_with_usable(request)
                if headroom is not None:
                    outbox.next().headroom = headroom
                if unplaced:
                    # After a small batch the queue sends little until the rest has ended, so one message will do.
                    rest_follows = binding.batch.job_ids and len(request.batch.job_ids) <= _SMALL_BATCH
                    (outbox.soon() if rest_follows else outbox.next()).outcomes.extend(unplaced)
                if binding.batch.job_ids:
                    self._reservations.reserve(binding, self._plugins[binding.batch.pool].reserve)
                    self._service.counters["attempts"] += len(binding.batch.job_ids)
                    await commits.send(binding.batch, binding)

        await until_first_ends(decide_each(), commits.run(), outbox.drain(context.write))

    async def ExplainSamples(self, request: pb.ExplainSamplesRequest, context: Context) -> pb.ExplainSamplesResponse:
        response = pb.ExplainSamplesResponse()
        shape = decode_shape(request.shape)
        plugins = self._plugins[shape.rules.pool]
        for message in request.samples:
            try:
                nodes = read_sample(message, plugins.all).nodes()
                rejection_counts, passing = diagnose(plugins.pipeline.rejections(shape, nodes), nodes)
            except Exception as error:
                log.warning("cannot use the sample of cluster %s: %r", message.cluster, error)
                continue
            response.fitting_nodes += passing
            response.rejections.extend(write_rejections(rejection_counts))
        return response

    def _decide_with_usable(self, request: pb.DecideRequest) -> _Decided:
        """A sample that makes the decision fail counts as not given, so that its cluster holds up no other."""
        try:
            return self._decide(request)
        except Exception:
            usable = pb.DecideRequest(batch=request.batch, coverage=request.coverage, has_rivals=request.has_rivals)
            for sample in request.samples:
                try:
                    alone = pb.DecideRequest(batch=request.batch, coverage=request.coverage, samples=[sample])
                    self._decide(alone, is_trial=True)
                    usable.samples.append(sample)
                except Exception as error:
                    log.warning("cannot use the sample of cluster %s: %r", sample.cluster, error, exc_info=True)
                    for index in sample.demand_indexes:
                        usable.coverage[index] = pb.COVERAGE_TIMED_OUT
            if len(usable.samples) == len(request.samples):
                raise
            return self._decide(usable)

    def _decide(self, request: pb.DecideRequest, *, is_trial: bool = False) -> _Decided:
        batch, now = request.batch, time.monotonic()
        spans = self._service.tracer.start("decision", {} if is_trial else batch.traceparents)
        shapes = [decode_shape(demand.shape) for demand in batch.demands]
        plugins = self._plugins[batch.pool]
        sources = [
            Source(read_sample(each, plugins.all), each.demand_indexes[:], self._assumptions.missing_from(each, now))
            for each in request.samples
        ]
        width = self._service.config.commit_candidate_nodes
        jobs = batch.demand_indexes[:]
        room_scorers = [each for source in sources for each in source.sample.room_scorers]
        new_jobs = [0 if each.wide else each.count for each in batch.demands]  # A wide demand has been here before.
        show_batch([*room_scorers, *plugins.pipeline.room_scorers], shapes, new_jobs)
        clusters = [source.sample.cluster for source in sources]
        slow = {cluster for cluster in clusters if self._assumptions.is_slow(cluster, now)}
        order = cluster_order(request.samples, sources, shapes, self._service.config.ranks_every_job)
        together = batch.held or batch.HasField("gang")
        gangs = gangs_of(batch)
        if together:
            gang = PendingJobs(shapes, jobs, batch.gang.topology_key)
            choices = decide_together(plugins.pipeline, gang, sources, width, self._random, slow, order)
        else:
            if slow:
                # A gang that has come again may fit in a slow cluster alone.
                use_as_last_resort(sources, slow, [each.gang and each.wide for each in batch.demands])
            pipeline, random, measure = plugins.pipeline, self._random, request.has_rivals
            if gangs:
                choices = decide_with_gangs(
                    pipeline, shapes, jobs, gangs, sources, width, random, measure=measure, order=order, slow=slow
                )
            else:
                choices = decide(pipeline, shapes, jobs, sources, width, random, measure=measure, order=order)
            if can_grow := [index for index, each in enumerate(request.samples) if each.HasField("growth")]:
                outcomes = np.array([_without_node(request, choices, index) for index in range(len(shapes))])
                if (roomless := outcomes == attempt_pb2.OUTCOME_KIND_NO_ROOM).any():
                    grown = [
                        sources[i]._replace(sample=read_sample(request.samples[i].growth, plugins.all))
                        for i in can_grow
                    ]
                    choices = with_growth(
                        choices, plugins.pipeline, shapes, jobs, roomless, grown, can_grow, self._random, order
                    )
        if not is_trial:
            self._assume(batch.id, choices, clusters, shapes, jobs, now)
        explainer = Explainer(request, plugins.pipeline, shapes, sources, choices) if spans else None
        if explainer:
            explainer.describe(spans)
            spans.end()

        placed = choices.candidates[:, 0] != NONE
        counts = np.bincount(np.array(jobs)[placed], minlength=len(shapes)).tolist()
        if not is_trial:
            plugins.pipeline.learn(shapes, counts, room_scorers)
        binding = MultiBindRequest(
            batch=batch,
            clusters=clusters,
            nodes=choices.nodes,
            node_clusters=choices.sources.tolist(),
            width=width,
            candidates=choices.candidates[placed].ravel().tolist(),
            knows_gangs=True,
        )
        if placed.all():
            return _Decided(binding, [], choices.headroom)
        if together:
            full = not choices.passed.any() and all(each == pb.COVERAGE_ALL for each in request.coverage)
            outcome = attempt_pb2.OUTCOME_KIND_NO_ROOM if full else attempt_pb2.OUTCOME_KIND_BACK_OFF
            notes = explainer.notes(batch.job_ids) if explainer else None
            whole = Outcome(batch_id=batch.id, kind=outcome, job_ids=batch.job_ids, notes=notes)
            return _Decided(MultiBindRequest(), [whole], None)
        job_ids, demand_indexes = np.array(batch.job_ids), np.array(jobs)
        binding.batch.job_ids[:] = job_ids[placed].tolist()
        binding.batch.demand_indexes[:] = demand_indexes[placed].tolist()
        kinds = [_without_node(request, choices, index) for index in range(len(shapes))]
        job_kinds = np.where(placed, 0, np.array(kinds)[demand_indexes])
        for places, kind in without_nodes(request, plugins.pipeline, shapes, gangs, sources, placed, self._random):
            job_kinds[places] = kind
        unplaced = [(kind, job_ids[job_kinds == kind].tolist()) for kind in np.unique(job_kinds[~placed]).tolist()]
        return _Decided(
            binding,
            [
                Outcome(
                    batch_id=batch.id,
                    kind=kind,
                    job_ids=ids,
                    knows_gangs=True,
                    notes=explainer.notes(ids) if explainer else None,
                )
                for kind, ids in unplaced
            ],
            choices.headroom,
        )

    def _assume(
        self,
        batch_id: int,
        choices: Choices,
        clusters: Sequence[str],
        shapes: Sequence[Shape],
        jobs: list[int],
        now: float,
    ) -> None:
        first = choices.candidates[:, 0]
        nodes, shape_indexes = first[first != NONE], np.array(jobs)[first != NONE]
        for index, cluster in enumerate(clusters):
            here = choices.sources[nodes] == index
            if names := [choices.nodes[node] for node in nodes[here].tolist()]:
                self._assumptions.add(cluster, batch_id, Assumed(names, shapes, shape_indexes[here]), now)


def _without_node(request: pb.DecideRequest, choices: Choices, index: int) -> int:
    """Say what follows for the jobs of one demand that got no candidate."""
    demand = request.batch.demands[index]
    if demand.gang:  # Each gang is judged as a whole, and none is given new nodes.
        return attempt_pb2.OUTCOME_KIND_CROWDED
    return unplaced_job(choices, index, wide=demand.wide, covered=request.coverage[index] == pb.COVERAGE_ALL)
