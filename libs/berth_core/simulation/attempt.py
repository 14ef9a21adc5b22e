"""What the Sampler, Decision and Commit do with one batch, in no time and with every cluster's answer."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from berth_core.model import decode_shape
from berth_core.placement.attempts import SPARE_NODES, unplaced_gang, unplaced_job
from berth_core.placement.batch_gangs import Gang, GangNeed, decide_with_gangs, fits_as_sampled
from berth_core.placement.cluster_order import ClusterOrder
from berth_core.placement.decision import NONE, Choices, Source, decide
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.sampling import SamplingOptions
from berth_core.queue.backoff import Outcome
from berth_core.queue.job_queue import Batch
from berth_core.simulation.agent import Agent, member_ids
from berth_core.simulation.model import Job, Run, Scheduler


class Attempt:
    def __init__(
        self,
        batch: Batch,
        jobs: Sequence[Job],
        agents: Sequence[Agent],
        scheduler: Scheduler,
        now: float,
        random: np.random.Generator,
    ) -> None:
        self._jobs, self._agents, self._scheduler, self._now, self._random = jobs, agents, scheduler, now, random
        self._holders = member_ids(jobs[0]) if batch.demands[0].key.holder else range(0)
        self._asked, by_key = batch.member_demands()
        self._shapes = [decode_shape(each.shape) for each in self._asked]
        self._members = [shape for index in batch.demand_indexes for shape in by_key[index]]
        self._firsts = [0, *itertools.accumulate(len(by_key[index]) for index in batch.demand_indexes)]
        self._gangs = {
            place: Gang(self._firsts[place], GangNeed(tuple(by_key[index]), job.key.topology_key))
            for place, (job, index) in enumerate(zip(jobs, batch.demand_indexes, strict=True))
            if job.key.gang
        }

    def make(self) -> tuple[list[Run], dict[int, Outcome]]:
        """Return the runs that start, and the outcomes of the other jobs."""
        sources = self._sample()
        if not any(source.sample.members.any() for source in sources):
            return [], {job.id: Outcome.NO_ROOM for job in self._jobs}
        # No rival takes a first choice, so later ones are worked out only after a conflict.
        choices = self._decide(sources, 1)
        runs = self._reserve(choices)
        if not runs and choices.nodes and (width := self._scheduler.candidate_nodes) > 1:
            runs = self._reserve(choices := self._decide(sources, width))
        counts = Counter(itertools.compress(self._members, choices.candidates[:, 0] != NONE))
        self._scheduler.decision.learn(self._shapes, [counts[index] for index in range(len(self._shapes))])
        return runs, self._outcomes(sources, choices, {run.job.id for run in runs})

    def _sample(self) -> list[Source]:
        scheduler, counted = self._scheduler, Counter(self._members)
        counts = [counted[index] for index in range(len(self._shapes))]
        details = scheduler.decision.reads_nodes or any(gang.need.topology_key for gang in self._gangs.values())
        spare, sources = len(self._members) + SPARE_NODES, []
        for agent in self._agents:
            options = SamplingOptions(agent.cluster.strategy, scheduler.nodes_to_sample_bp, spare, details)
            sample = agent.sample(self._asked, counts, options, self._holders, self._now, self._random)
            sources.append(Source(sample, range(len(counts))))
        return sources

    def _decide(self, sources: Sequence[Source], width: int) -> Choices:
        pipeline, shapes, members, order = self._scheduler.decision, self._shapes, self._members, None
        ranked = [self._scheduler.ranks_every_job or bool(shape.rules.plan) for shape in shapes]
        if any(ranked) and len(sources) > 1:
            order = ClusterOrder([agent.load(self._now) for agent in self._agents], ranked)
        if self._holders:
            pending = PendingJobs(shapes, members, self._jobs[0].key.topology_key)
            return decide_together(pipeline, pending, sources, width, self._random, order=order)
        if gangs := list(self._gangs.values()):
            return decide_with_gangs(pipeline, shapes, members, gangs, sources, width, self._random, order=order)
        return decide(pipeline, shapes, members, sources, width, self._random, order=order)

    def _reserve(self, choices: Choices) -> list[Run]:
        started: dict[int, Run] = {}
        for column in choices.candidates.T.tolist():
            by_source: dict[int, list[Run]] = {}
            for job, (first, stop) in zip(self._jobs, itertools.pairwise(self._firsts), strict=True):
                if column[first] != NONE and job.id not in started:
                    source, names = choices.sources.item(column[first]), [choices.nodes[i] for i in column[first:stop]]
                    run = Run(job, self._agents[source].cluster.name, names, self._now)
                    by_source.setdefault(source, []).append(run)
            for source, runs in by_source.items():
                started |= {run.job.id: run for run in self._agents[source].reserve(runs, self._holders, self._now)}
        return list(started.values())

    def _outcomes(self, sources: Sequence[Source], choices: Choices, started: set[int]) -> dict[int, Outcome]:
        fitting = {gang.need for gang in self._gangs.values() if choices.candidates[gang.start, 0] != NONE}

        @functools.cache
        def fits(need: GangNeed) -> bool:
            pipeline = self._scheduler.decision
            return need in fitting or fits_as_sampled(pipeline, self._shapes, need, sources, self._random)

        def judge(place: int) -> Outcome:
            first = self._firsts[place]
            shape = self._members[first]
            wide = self._asked[shape].wide
            # A service would try again and again. Here nothing changes until room does.
            if not started and (wide or self._holders or choices.candidates[first, 0] != NONE):
                return Outcome.NO_ROOM
            if choices.candidates[first, 0] != NONE:
                return Outcome.CONFLICT
            if gang := self._gangs.get(place):
                return unplaced_gang(lambda: fits(gang.need), wide=wide, covered=True)
            return unplaced_job(choices, shape, wide=wide, covered=True)

        return {job.id: judge(place) for place, job in enumerate(self._jobs) if job.id not in started}
