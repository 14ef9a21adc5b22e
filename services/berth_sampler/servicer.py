"""The Sampler service's calls."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from berth_api.v1 import sampler_pb2 as pb
from berth_api.v1.attempt_pb2 import STEP_SAMPLE, AttemptBatch, ClusterSample, Demand, Outcome, Setback
from berth_api.v1.cluster_agent_pb2 import SampleRequest
from berth_api.v1.decision_pb2 import DecideRequest, DecideResponse, ExplainSamplesRequest
from berth_api.v1.decision_pb2_grpc import DecisionServiceStub
from berth_core.errors import UnavailableError
from berth_core.model import decode_shape
from berth_core.placement.older_agents import newer_in, too_old
from berth_core.syntax.selected_labels import EVERY_LABEL
from berth_runtime.errors import describe
from berth_runtime.plugin_loader import may_read_labels
from berth_runtime.proto_codec import write_rejections, write_selected
from berth_runtime.rpc.batch_streams import Fanout, Outbox, late
from berth_runtime.server.grpc_server import Context
from berth_runtime.service import Service
from berth_runtime.tasks import Background, until_first_ends
from berth_runtime.telemetry.attempt_notes import keep_final
from berth_sampler.agents import Agent, Agents
from berth_sampler.cluster_selection import Choice, Chooser
from berth_sampler.detours import Detours
from berth_sampler.gathering import Calls, Gatherer
from berth_sampler.queue_position import PositionRelay
from berth_sampler.sample_checks import check_sample

_EXPLAIN_SECONDS = 4.0
_MOST_NODES = 2**31  # Agents state the counts, and their sum must fit its field.


class SamplerServicer:
    def __init__(self, service: Service, agents: Agents) -> None:
        self._service = service
        self._agents = agents
        self._chooser = Chooser(service.config, agents)
        self._gatherer = Gatherer(service, agents)
        self._positions = PositionRelay()

    async def Schedule(self, requests: AsyncIterator[pb.ScheduleRequest], context: Context) -> None:
        await context.send_initial_metadata(())
        greeting = await anext(requests, None)
        if greeting is None:
            return
        pool = greeting.pool
        outbox = Outbox(pb.ScheduleResponse)
        # New batches, and detours with their far clusters' answers. Bounded by the queue owner's window.
        batches: asyncio.Queue[AttemptBatch | tuple[AttemptBatch, Choice, Calls]] = asyncio.Queue()
        asking_far = Background()

        async def ask_far(detour: AttemptBatch, choice: Choice) -> None:
            batches.put_nowait((detour, choice, await self._gatherer.ask_far(detour, choice)))

        def start_detour(origin: int, detour: AttemptBatch, choice: Choice | None) -> None:
            outbox.next().detours.add(batch_id=origin, job_ids=detour.job_ids)
            asking_far.start(ask_far(detour, choice or self._chooser.choose(detour, tried_nearby=True)))

        detours = Detours(start_detour)

        def relay(response: DecideResponse, _: str) -> None:
            for outcome in response.outcomes:
                keep_final(self._service.tracer, outcome)
            outbox.next().outcomes.extend([each for each in response.outcomes if detours.hear(each)])
            outbox.next().fleet_nodes = min(sum(agent.node_count for agent in self._agents.all.values()), _MOST_NODES)
            if response.HasField("headroom"):
                outbox.next().headroom = response.headroom

        def pass_on(outcome: Outcome) -> None:
            if detours.hear(outcome):
                outbox.next().outcomes.append(outcome)

        decisions: Fanout[DecideRequest, DecideResponse] = Fanout(
            "Decision",
            self._service.channels,
            self._service.discovery.decisions,
            lambda channel: DecisionServiceStub(channel).Decide,
            on_response=relay,
            on_lost=pass_on,
            on_late=pass_on,
        )

        def room_changed(changed_pool: str) -> None:
            if changed_pool == pool:
                outbox.next().room_changed = True

        has_own_plugins = may_read_labels(self._service.config.for_pool(pool))

        def labels_changed() -> None:
            selected = EVERY_LABEL if has_own_plugins else self._agents.selected_labels(pool)
            outbox.next().selected_labels.CopyFrom(write_selected(selected))

        async def read() -> None:
            # Apart from sampling, so that a job can be told why it waits while its batch is stuck.
            async for request in requests:
                if request.standings:
                    self._positions.hear(request.standings)
                else:
                    batches.put_nowait(request.batch)

        async def sample() -> None:
            while True:
                work = await batches.get()
                if isinstance(work, AttemptBatch):
                    self._service.counters["attempts"] += len(work.job_ids)
                    work = (*detours.divide(work, self._chooser.choose(work)), {})
                batch, choice, far_calls = work
                if not batch.job_ids:
                    continue
                with self._service.metrics.timing("sample"):
                    samples, silent = await self._gatherer.gather(batch, choice, far_calls)
                if silent:
                    message = f'cluster "{silent[0]}" does not say in time which nodes have room'
                    pass_on(late(batch.id, Setback(step=STEP_SAMPLE, message=message)))
                await decisions.send(batch, samples)

        room_changed(pool)
        labels_changed()
        self._agents.listeners.add(room_changed)
        self._agents.label_listeners.add(labels_changed)
        try:
            with self._positions.stream(pool, outbox):
                await until_first_ends(read(), sample(), decisions.run(), outbox.drain(context.write))
        finally:
            self._agents.listeners.discard(room_changed)
            self._agents.label_listeners.discard(labels_changed)
            await asking_far.finish(0)

    async def GetStanding(self, request: pb.GetStandingRequest, context: Context) -> pb.GetStandingResponse:
        return pb.GetStandingResponse(standing=await self._positions.ask(request.pool, request.job_id))

    async def ExplainShape(self, request: pb.ExplainShapeRequest, context: Context) -> pb.ExplainShapeResponse:
        selector = decode_shape(request.shape).rules.cluster_selector
        agents = [agent for agent in self._agents.all.values() if agent.may_match(selector)]
        response = pb.ExplainShapeResponse()
        samples, needs = [], newer_in([request.shape])
        older = {agent: lacks for agent in agents if not agent.problem and (lacks := agent.too_old_for(needs))}
        response.rejections.extend(
            write_rejections(too_old(agent.node_count, lacks) for agent, lacks in older.items() if agent.node_count)
        )
        agents = [agent for agent in agents if agent not in older]
        answers = await asyncio.gather(*(self._reasons(agent, request) for agent in agents))
        for agent, answer in zip(agents, answers, strict=True):
            if isinstance(answer, str):
                response.silent_clusters[agent.name] = answer
            else:
                samples.append(answer)
                response.rejections.extend(answer.rejections)
        response.answered_clusters = len(samples) + len(older)
        response.fitting_nodes = min(sum(sample.eligible_nodes for sample in samples), _MOST_NODES)
        if self._gatherer.needs_details(decode_shape(request.shape).rules.pool) and response.fitting_nodes:
            question = ExplainSamplesRequest(shape=request.shape, samples=samples)
            verdict = await self._service.channels.ask_any(
                "Decision",
                self._service.discovery.decisions.now,
                lambda channel: DecisionServiceStub(channel).ExplainSamples(question, timeout=_EXPLAIN_SECONDS),
            )
            response.fitting_nodes = verdict.fitting_nodes
            response.rejections.extend(verdict.rejections)
        return response

    async def _reasons(self, agent: Agent, question: pb.ExplainShapeRequest) -> ClusterSample | str:
        if agent.problem:
            return agent.problem
        pool = decode_shape(question.shape).rules.pool
        request = SampleRequest(
            demands=[Demand(shape=question.shape, count=1, wide=True)],
            demand_indexes=[0],
            strategy=self._service.config.sampling_strategy,
            details=self._gatherer.needs_details(pool),
            pool=pool,
            holder_ids=question.holder_ids,
            reasons=True,
        )
        try:
            sample = (await agent.stub.Sample(request, timeout=_EXPLAIN_SECONDS)).sample
            check_sample(sample, agent.name, [0])
        except (grpc.aio.AioRpcError, UnavailableError) as error:
            return describe(error)
        return sample
