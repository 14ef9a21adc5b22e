"""Asks the chosen clusters for samples at once, and merges what arrives in time."""

import asyncio
import logging
import time
from collections.abc import Iterable

import grpc

from berth_api.v1 import decision_pb2
from berth_api.v1.attempt_pb2 import AttemptBatch, ClusterSample
from berth_api.v1.cluster_agent_pb2 import SampleRequest
from berth_core.errors import UnavailableError
from berth_core.placement.attempts import SPARE_NODES
from berth_runtime.errors import describe
from berth_runtime.plugin_loader import PerPool
from berth_runtime.proto_codec import read_rejections
from berth_runtime.service import Service
from berth_runtime.tasks import Background
from berth_runtime.telemetry.attempt_notes import rejection_attributes
from berth_sampler.agents import Agents
from berth_sampler.cluster_selection import Choice, needs_every_node
from berth_sampler.sample_checks import check_sample

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 0.25  # For the other clusters, once one has offered nodes.
_LAST_RESORT_SECONDS = 5.0  # While none has.
_SLOW_CALL_SECONDS = 1.0
_SLOW_SECONDS = 10.0  # For this long, a cluster that was late is asked only for jobs that found no room elsewhere.
_USUAL_TIMEOUT_SECONDS = 20.0
_SHAPES_EXPLAINED = 32  # In one batch. Each costs its agent another pass over the nodes.

_Call = asyncio.Task[ClusterSample | None]
Calls = dict[str, _Call]  # By cluster.


class Gatherer:
    def __init__(self, service: Service, agents: Agents) -> None:
        self._config = service.config
        self._tracer = service.tracer
        self._agents = agents
        self._decisions = service.discovery.decisions
        self._background = Background()
        # An operator who expects slow agents raises their timeout, and the waits here grow with it.
        self._stretch = max(service.config.agent_timeout_seconds / _USUAL_TIMEOUT_SECONDS, 1.0)
        self._details = PerPool(service.config, lambda plugins: plugins.decision().reads_nodes)

    def needs_details(self, pool: str) -> bool:
        """Say whether a pool has plugins at Decision that look at the nodes."""
        return self._details[pool]

    async def ask_far(self, batch: AttemptBatch, choice: Choice) -> Calls:
        """Ask the far clusters ahead of the rest, whose samples would grow stale meanwhile."""
        calls = self._ask_all(batch, choice, choice.far)
        may_do_without = len(choice.far) < len(choice.asked) and not _is_wide(batch)
        await self._wait(batch, calls.values(), _SLOW_CALL_SECONDS if may_do_without else _LAST_RESORT_SECONDS)
        return calls

    async def gather(
        self, batch: AttemptBatch, choice: Choice, far_calls: Calls
    ) -> tuple[decision_pb2.DecideRequest, list[str]]:
        """Return the samples, and the clusters that gave none."""
        asked, coverage = choice.asked, choice.coverage[:]
        calls = self._ask_all(batch, choice, [name for name in asked if name not in far_calls])
        answered = [call for call in far_calls.values() if call.done()]
        await self._wait(batch, [*calls.values(), *answered], _LAST_RESORT_SECONDS)
        calls |= far_calls
        samples, silent = [], []
        for name, call in calls.items():
            if (sample := _answer(call)) is not None:
                samples.append(sample)
            else:
                silent.append(name)
                for index in asked[name]:
                    coverage[index] = decision_pb2.COVERAGE_TIMED_OUT
        has_rivals = len(self._decisions.now) > 1
        request = decision_pb2.DecideRequest(batch=batch, samples=samples, coverage=coverage, has_rivals=has_rivals)
        return request, silent

    def _ask_all(self, batch: AttemptBatch, choice: Choice, names: Iterable[str]) -> Calls:
        return {
            name: self._background.start(self._ask(name, batch, choice.asked[name], choice.ranks)) for name in names
        }

    async def _wait(self, batch: AttemptBatch, calls: Iterable[_Call], longest: float) -> None:
        late, deadline = set(calls), time.monotonic() + longest * self._stretch
        while late and (now := time.monotonic()) < deadline:
            done, late = await asyncio.wait(late, timeout=deadline - now, return_when=asyncio.FIRST_COMPLETED)
            if any(sample is not None and sample.nodes for sample in map(_answer, done)):
                # Some jobs can go now. Those that need a late cluster come again, and are then given longer.
                patience = _SLOW_CALL_SECONDS if _is_wide(batch) else _PATIENCE_SECONDS
                deadline = min(deadline, time.monotonic() + patience * self._stretch)
                if late:
                    await asyncio.wait(late, timeout=max(deadline - time.monotonic(), 0))
                return

    async def _ask(self, name: str, batch: AttemptBatch, indexes: list[int], load: bool) -> ClusterSample | None:
        if (agent := self._agents.all.get(name)) is None:  # It was removed while far clusters were asked.
            return None
        parents, demand_of = {}, {}
        if batch.traceparents:
            demand_of, wanted = dict(zip(batch.job_ids, batch.demand_indexes, strict=True)), set(indexes)
            parents = {job_id: parent for job_id, parent in batch.traceparents.items() if demand_of[job_id] in wanted}
        spans = self._tracer.start(f"sample {agent.name}", parents, {"berth.cluster": agent.name})
        request = SampleRequest(
            demands=batch.demands if len(indexes) == len(batch.demands) else [batch.demands[i] for i in indexes],
            demand_indexes=indexes,
            strategy=self._config.sampling_strategy,
            nodes_to_sample_bp=self._config.nodes_to_sample_bp or 0,
            # Any job that goes before may take one of a shape's best nodes.
            spare_nodes=batch.jobs_ahead + len(batch.job_ids) + SPARE_NODES,
            details=self._details[batch.pool] or any(gang.topology_key for gang in (batch.gang, *batch.gangs)),
            pool=batch.pool,
            load=load,
            holder_ids=batch.job_ids if batch.held else None,
            every_node=needs_every_node(batch),
            traceparents=spans.traceparents.values(),
            explained_indexes=list(dict.fromkeys(demand_of[job_id] for job_id in parents))[:_SHAPES_EXPLAINED],
        )
        try:
            with agent.calling(_SLOW_CALL_SECONDS * self._stretch, _SLOW_SECONDS):
                sample = (await agent.exchange.sample(request, self._config.agent_timeout_seconds)).sample
            check_sample(sample, agent.name, indexes)
        except (grpc.aio.AioRpcError, UnavailableError) as error:
            log.warning("cluster %s gave no sample: %s", agent.name, describe(error))
            kind = error.code().name if isinstance(error, grpc.aio.AioRpcError) else "malformed"
            spans.end({"error.type": kind}, error="the cluster gave no sample")
            return None
        for job_id in parents:
            if demand_of[job_id] in sample.explanations:
                counts = read_rejections(sample.explanations[demand_of[job_id]].rejections)
                spans.set(job_id, rejection_attributes(counts))
        spans.end({"berth.sampled_nodes": len(sample.nodes)})
        return sample


def _is_wide(batch: AttemptBatch) -> bool:
    return needs_every_node(batch) or any(demand.wide and demand.count for demand in batch.demands)


def _answer(call: _Call) -> ClusterSample | None:
    return call.result() if call.done() and not call.cancelled() else None
