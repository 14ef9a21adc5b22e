"""The clusters of a simulation, as a pool's queue reaches them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from berth_core.placement.dry_run import Room
from berth_core.queue.backoff import KeyQueue, Outcome, SchedulingKey
from berth_core.queue.job_queue import Batch, JobQueue, KeyDemand
from berth_core.simulation.agent import Agent, member_ids
from berth_core.simulation.attempt import Attempt
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler


class Fleet:
    def __init__(self, clusters: Sequence[Cluster], scheduler: Scheduler, seed: int) -> None:
        self.node_count = sum(len(cluster.nodes) for cluster in clusters)
        self._scheduler = scheduler
        self._random = np.random.default_rng(seed)
        self._agents = {cluster.name: Agent(cluster, scheduler.decision) for cluster in clusters}
        self._feasible: dict[SchedulingKey, bool] = {}

    @property
    def room_counter(self) -> int:
        """Rises when room may have appeared."""
        return sum(agent.room_counter for agent in self._agents.values())

    def add(self, run: Run) -> None:
        self._agents[run.cluster].add(run)

    def remove(self, run: Run) -> None:
        self._agents[run.cluster].remove(run)

    def set_holds(self, holds: Sequence[tuple[Job, HeldRoom]]) -> None:
        for name, agent in self._agents.items():
            agent.set_holds((job, room) for job, room in holds if room.cluster == name)

    def judge(self, queue: JobQueue, key_queues: Iterable[KeyQueue], now: float) -> bool:
        """Mark the keys that no node could ever hold, and say whether there are new ones."""
        infeasible = [each for each in key_queues if not (each.infeasible or self._could_ever_fit(each.key, now))]
        if infeasible:
            queue.set_infeasible((each, True) for each in infeasible)
        return bool(infeasible)

    def _could_ever_fit(self, key: SchedulingKey, now: float) -> bool:
        if key not in self._feasible:
            self._feasible[key] = any(agent.could_ever_fit(key, now) for agent in self._agents.values())
        return self._feasible[key]

    def soonest(self, job: Job, now: float) -> dict[str, Room]:
        return {name: self._agents[name].soonest(job, now) for name in sorted(self._agents)}

    def place(self, job: Job, now: float) -> list[Run]:
        """Start one job if it has room anywhere."""
        return self.schedule(Batch([job.id], [0], [KeyDemand(job.key, 1, True)], 0), {job.id: job}, now)[0]

    def schedule(self, batch: Batch, jobs: Mapping[int, Job], now: float) -> tuple[list[Run], dict[int, Outcome]]:
        """Return the runs that start, and every job's outcome."""
        outcomes = dict.fromkeys(batch.job_ids, Outcome.NO_ROOM)
        if (hopeful := self._with_room(batch, jobs, now)) is None:
            return [], outcomes
        tried, agents = [jobs[each] for each in hopeful.job_ids], list(self._agents.values())
        runs, unplaced = Attempt(hopeful, tried, agents, self._scheduler, now, self._random).make()
        return runs, outcomes | unplaced | {run.job.id: Outcome.LEFT_QUEUE for run in runs}

    def _with_room(self, batch: Batch, jobs: Mapping[int, Job], now: float) -> Batch | None:
        """Leave out the keys for which too little is free."""
        keys = [demand.key for demand in batch.demands]
        holders = member_ids(jobs[keys[0].holder]) if keys[0].holder else range(0)
        answers = [agent.has_room(keys, holders, now) for agent in self._agents.values()]
        kept = []
        for index, demand in enumerate(batch.demands):
            if any(roomy[index] for roomy in answers):
                kept.append(index)
            elif not (demand.wide or holders):
                for agent in self._agents.values():
                    agent.learn(demand)
        if len(kept) == len(keys):
            return batch
        if not kept:
            return None
        places = {index: place for place, index in enumerate(kept)}
        return batch._replace(
            job_ids=[each for each, index in zip(batch.job_ids, batch.demand_indexes, strict=True) if index in places],
            demand_indexes=[places[index] for index in batch.demand_indexes if index in places],
            demands=[batch.demands[index] for index in kept],
        )
