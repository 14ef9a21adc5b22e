"""What the Sampler knows of each cluster, from the summaries that its agent streams."""

import asyncio
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator

import grpc

from berth_api.v1.attempt_pb2 import ClusterSummary
from berth_api.v1.cluster_agent_pb2 import WatchClusterRequest
from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub
from berth_core.errors import UnavailableError
from berth_core.model import Ability, Selector
from berth_core.placement.cluster_load import Load, Outline
from berth_core.placement.older_agents import unknown
from berth_core.syntax.selected_labels import EVERY_LABEL, NO_LABEL, SelectedLabels
from berth_core.syntax.selectors import matches
from berth_runtime.errors import describe
from berth_runtime.proto_codec import read_selected
from berth_runtime.rpc.exchange import Exchange
from berth_runtime.service import Service
from berth_runtime.tasks import keep_running, until_first_ends
from berth_runtime.telemetry.metric_names import REACHABLE, SILENCE
from berth_runtime.telemetry.metrics import Reading
from berth_sampler.distance import Distance


class Agent:
    def __init__(self, name: str, channel: grpc.aio.Channel, exchange: Exchange) -> None:
        self.name = name
        self.exchange = exchange
        self.stub = ClusterAgentServiceStub(channel)
        self.labels: dict[str, str] | None = None  # None until the first contact.
        self.problem = "no contact yet"  # Empty while it takes runs.
        self.room_counters: dict[str, int] = {}
        self.selected_labels = NO_LABEL
        self.node_count = 0
        self.overdue_calls = 0
        self.slow_until = 0.0
        self.distance = Distance()
        self.heard_at = time.monotonic()
        self._summary = ClusterSummary()
        self._outline: Outline | None = None

    def set_summary(self, summary: ClusterSummary) -> None:
        if not summary.HasField("selected_labels"):
            self.selected_labels = EVERY_LABEL
        elif summary.selected_labels != self._summary.selected_labels or not self._summary.HasField("selected_labels"):
            self.selected_labels = read_selected(summary.selected_labels)
        self._summary, self._outline = summary, None
        self.node_count = summary.cluster.node_count
        self.heard_at = time.monotonic()

    def outline(self) -> Outline:
        """Most summaries are replaced before anything asks, so they are read only now."""
        if self._outline is None:
            cluster = self._summary.cluster
            load = Load(self.name, dict(cluster.allocatable), cluster.run_count + cluster.reservation_count)
            machines = [dict(machine.capacity) for machine in self._summary.growth]
            self._outline = Outline(load, [dict(cluster.largest_room), *machines])
        return self._outline

    @contextlib.contextmanager
    def calling(self, overdue_after: float, slow_for: float) -> Iterator[None]:
        """Count a call that takes too long as overdue while it lasts, and the agent as slow for a while."""
        overdue = False

        def mark() -> None:
            nonlocal overdue
            overdue = True
            self.overdue_calls += 1
            self.slow_until = time.monotonic() + slow_for

        timer = asyncio.get_running_loop().call_later(overdue_after, mark)
        try:
            yield
        finally:
            timer.cancel()
            self.overdue_calls -= overdue

    def too_old_for(self, newer_needs: Iterable[Ability]) -> list[Ability]:
        return unknown(newer_needs, self._summary.known_abilities)

    def may_match(self, selector: Selector) -> bool:
        return not selector or self.labels is None or matches(selector, self.labels)


class Agents:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.all: dict[str, Agent] = {}
        self.listeners: set[Callable[[str], None]] = set()  # Told each pool in which there may be new room.
        self.label_listeners: set[Callable[[], None]] = set()  # Told when `selected_labels` may have changed.

    def selected_labels(self, pool: str) -> SelectedLabels:
        """Return the labels that the clusters with nodes in a pool look at."""
        found = (agent.selected_labels for agent in self.all.values() if pool in agent.room_counters)
        return functools.reduce(operator.or_, found, NO_LABEL)

    async def watch(self) -> None:
        with self._service.metrics.reporting(self._health):
            await self._service.agents.for_each(self._keep)

    def _health(self) -> Iterator[Reading]:
        for name, agent in self.all.items():
            yield Reading(REACHABLE, (name,), not agent.problem)
            yield Reading(SILENCE, (name,), time.monotonic() - agent.heard_at)

    async def _keep(self, name: str, channel: grpc.aio.Channel) -> None:
        agent = self.all[name] = Agent(name, channel, self._service.agents.exchange(channel))
        try:
            await keep_running(f"watching cluster {name}", lambda: self._watch_one(agent))
        finally:
            del self.all[name]
            self._tell_of_labels()

    def _tell_of_labels(self) -> None:
        for listener in self.label_listeners:
            listener()

    async def _watch_one(self, agent: Agent) -> None:
        call = agent.stub.WatchCluster(WatchClusterRequest(), wait_for_ready=True)
        in_contact = asyncio.Event()

        async def listen() -> None:
            async for response in call:
                self._note(agent, response.summary)
                in_contact.set()

        async def measure() -> None:
            await in_contact.wait()
            await agent.distance.measure(lambda: agent.exchange.round_trip(self._service.config.agent_timeout_seconds))

        try:
            await until_first_ends(listen(), measure())
            raise UnavailableError("its agent has stopped")
        except Exception as error:
            agent.problem = describe(error)
            raise
        finally:
            call.cancel()

    def _note(self, agent: Agent, summary: ClusterSummary) -> None:
        if summary.cluster.name != agent.name:
            raise UnavailableError(f'the agent at its address serves the cluster "{summary.cluster.name}"')
        before = {} if agent.problem else agent.room_counters
        selected, pools = agent.selected_labels, agent.room_counters.keys()
        agent.set_summary(summary)
        agent.labels = dict(summary.cluster.labels) | self._service.agents.invited_labels(agent.name)
        agent.problem = summary.cluster.message if not summary.cluster.ready else ""
        agent.room_counters = dict(summary.room_counters)
        if agent.selected_labels is not selected or agent.room_counters.keys() != pools:
            self._tell_of_labels()
        if not agent.problem:
            for pool, counter in agent.room_counters.items():
                if before.get(pool) != counter:
                    for listener in self.listeners:
                        listener(pool)
