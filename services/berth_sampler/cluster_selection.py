"""Chooses which clusters are asked for each shape of a batch."""

import logging
import time
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from berth_api.v1 import decision_pb2
from berth_api.v1.attempt_pb2 import AttemptBatch
from berth_core.model import Ability, Selector, Shape, decode_shape
from berth_core.placement.cluster_load import leading_clusters
from berth_core.placement.older_agents import newer
from berth_core.plugins.sampling_strategies import RemoteNodesSampler, clusters_to_sample
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_sampler.agents import Agent, Agents
from berth_sampler.distance import far_among, has_preferences

log = logging.getLogger(__name__)


class Choice(NamedTuple):
    asked: dict[str, list[int]]  # The demands, by cluster.
    coverage: list[decision_pb2.Coverage.ValueType]  # How much of the fleet that is, for each demand.
    ranks: bool  # Decision will put the clusters in order, and needs their loads.
    far: Set[str]  # Those of the asked clusters that are far away.
    withheld: Set[int]  # The wide demands for which only the near clusters are asked.

    def only(self, demands: Set[int]) -> "Choice":
        asked = {name: kept for name, each in self.asked.items() if (kept := [i for i in each if i in demands])}
        return self._replace(asked=asked, far=self.far & asked.keys(), withheld=self.withheld & demands)


class Chooser:
    """Summaries only narrow a first attempt. A job that finds no node comes again as wide, and then all are asked.

    Far clusters are left out while a near one seems to have room, unless the near ones have just been tried.
    """

    def __init__(self, config: Config, agents: Agents) -> None:
        self._config = config
        self._agents = agents
        self._plugins = PerPool(config, Plugins.sample_nodes)
        self._random = np.random.default_rng()
        self._far: dict[str, set[str]] = {}  # By pool, as last logged.

    def choose(self, batch: AttemptBatch, *, tried_nearby: bool = False) -> Choice:
        now = time.monotonic()
        ready = [agent for agent in self._agents.all.values() if not agent.problem]
        far = self._far_from(batch.pool, ready)
        withheld = set()
        asked: dict[str, list[int]] = {}
        coverage = []
        everywhere, ranks = needs_every_node(batch), False
        linked = _of_unequal_gangs(batch)
        by_kind: dict[tuple[Selector, tuple[Ability, ...]], tuple[list[Agent], list[Agent]]] = {}
        for index, demand in enumerate(batch.demands):
            if not demand.count:  # Its jobs are in another part of the batch.
                coverage.append(decision_pb2.COVERAGE_SOME)
                continue
            shape = decode_shape(demand.shape)
            ranks |= self._is_ranked(shape)
            selector, needs = kind = shape.rules.cluster_selector, newer(shape.rules.needs)
            if kind not in by_kind:
                matching = [agent for agent in ready if agent.may_match(selector)]
                if needs:
                    matching = [agent for agent in matching if not agent.too_old_for(needs)]
                prompt = [agent for agent in matching if not agent.overdue_calls and agent.slow_until <= now]
                by_kind[kind] = matching, prompt
            matching, prompt = by_kind[kind]
            chosen: Sequence[str]
            wide = demand.wide or everywhere
            agents = [agent for agent in matching if not agent.overdue_calls] if wide else prompt
            partly = decision_pb2.COVERAGE_TIMED_OUT if wide else decision_pb2.COVERAGE_SOME
            if far and not tried_nearby and not self._ignores_distance(batch.pool, shape):
                near = [agent for agent in agents if agent.name not in far]
                # No summary shows a holder's room, or room for all the shapes of a gang.
                hopeful = (
                    everywhere or index in linked or agent.outline().has_room(shape.requests)
                    for agent in near
                    if batch.pool in agent.room_counters
                )
                if len(near) < len(agents) and any(hopeful):
                    agents, partly = near, decision_pb2.COVERAGE_SOME
                    if wide:
                        withheld.add(index)
            # The shapes of one gang must be sampled in the same clusters.
            if wide or index in linked:
                chosen = [agent.name for agent in agents]
            else:
                chosen = self._narrow(batch, shape, demand.count, agents)
            coverage.append(decision_pb2.COVERAGE_ALL if len(chosen) == len(matching) else partly)
            for name in chosen:
                asked.setdefault(name, []).append(index)
        return Choice(asked, coverage, ranks and len(asked) > 1, far & asked.keys(), withheld)

    def _far_from(self, pool: str, ready: list[Agent]) -> set[str]:
        distances = {agent.name: agent.distance for agent in ready}
        far = far_among(distances, (agent.name for agent in ready if pool in agent.room_counters))
        for name in (far ^ self._far.get(pool, set())) & distances.keys():
            verdict, milliseconds = "far" if name in far else "near", 1000 * (distances[name].seconds or 0)
            log.info(
                "cluster %s counts as %s in pool %s: a round trip takes %.0f ms", name, verdict, pool, milliseconds
            )
        self._far[pool] = far | (self._far.get(pool, set()) - distances.keys())  # The absent keep what was logged.
        return far

    def _ignores_distance(self, pool: str, shape: Shape) -> bool:
        has_own_policy = type(self._plugins[pool]) is not RemoteNodesSampler
        return has_own_policy or self._is_ranked(shape) or has_preferences(shape.rules)

    def _is_ranked(self, shape: Shape) -> bool:
        return bool(shape.rules.plan) or self._config.ranks_every_job

    def _narrow(self, batch: AttemptBatch, shape: Shape, jobs: int, agents: list[Agent]) -> Sequence[str]:
        if len(agents) > 1:
            # If none seems to have room, their own word on that lets the job be parked at once.
            agents = [agent for agent in agents if agent.outline().has_room(shape.requests)] or agents
        count = clusters_to_sample(self._config.percentage_of_clusters_to_sample, len(agents))
        if count < len(agents):
            if self._is_ranked(shape):
                # No summary counts the jobs that are still in flight.
                burst = batch.jobs_ahead + len(batch.job_ids)
                return leading_clusters([agent.outline().load for agent in agents], shape.requests, count, burst)
            count = max(count, min(jobs, 2))  # One draw must not send a whole batch to one cluster.
        return self._plugins[batch.pool].choose_clusters(shape, [agent.name for agent in agents], count, self._random)


def needs_every_node(batch: AttemptBatch) -> bool:
    """A holder's room is in one cluster, which a sample could miss. Older Submits send every gang so too."""
    return batch.held or batch.HasField("gang")


def _of_unequal_gangs(batch: AttemptBatch) -> set[int]:
    """Return the demands of the gangs whose members differ."""
    if not batch.gangs:
        return set()
    demand_of = dict(zip(batch.job_ids, batch.demand_indexes, strict=True))
    of_each = ({demand_of[gang.first_member + rank] for rank in range(gang.size)} for gang in batch.gangs)
    return {demand for demands in of_each if len(demands) > 1 for demand in demands}
