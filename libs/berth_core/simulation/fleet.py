"""The clusters of a simulation: what the Sampler, Decision, Commit and the agents do with a batch, without delay."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from berth_core.cache.node_cache import NodeCache
from berth_core.framework.fit import count_slots, request_matrix
from berth_core.model import Hold, Shape, decode_shape
from berth_core.placement.batch_gangs import Gang, GangNeed, decide_with_gangs
from berth_core.placement.decision import NONE, Choices, Source, decide
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.gang_reserve import take_room_for_batch
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.queue.backoff import SchedulingKey
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler

_ID_BITS = 20  # Enough for the members of any gang.


def member_ids(job: Job) -> range:
    return range(job.id << _ID_BITS, (job.id << _ID_BITS) + len(job.key.shape_indexes))


def member_shapes(key: SchedulingKey, cluster: Cluster) -> list[Shape]:
    shapes = [cluster.admit(shape) or shape for shape in map(decode_shape, key.shapes)]
    return [shapes[index] for index in key.shape_indexes]


class _Agent(NamedTuple):
    cluster: Cluster
    cache: NodeCache


class Fleet:
    def __init__(self, clusters: Sequence[Cluster], scheduler: Scheduler, seed: int) -> None:
        self._scheduler = scheduler
        self._random = np.random.default_rng(seed)
        self._agents = {each.name: _Agent(each, NodeCache(each.name, each.default_pool)) for each in clusters}
        for cluster, cache in self._agents.values():
            cache.set_nodes(cluster.nodes)
            cache.namespaces, cache.volumes = cluster.namespaces, cluster.volumes
            for number, (node, shape) in enumerate(cluster.foreign_pods):
                cache.add([f"foreign {number}"], [node], [shape])

    def add(self, run: Run) -> None:
        cluster, cache = self._agents[run.cluster]
        cache.add(list(map(str, member_ids(run.job))), run.nodes, member_shapes(run.job.key, cluster), run.start)

    def remove(self, run: Run) -> None:
        self._agents[run.cluster].cache.remove(map(str, member_ids(run.job)))

    def set_holds(self, holds: Sequence[tuple[Job, HeldRoom]]) -> None:
        for name, (cluster, cache) in self._agents.items():
            cache.set_holds(
                Hold(member, job.id, node, shape)
                for job, room in holds
                if room.cluster == name
                for member, node, shape in zip(
                    member_ids(job), room.nodes, member_shapes(job.key, cluster), strict=True
                )
            )

    def with_room(self, keys: Sequence[SchedulingKey], now: float) -> list[bool]:
        """Say which keys might start. For the others, no cluster has enough free room, whatever its rules and holds."""
        found = [False] * len(keys)
        shapes = [decode_shape(key.shapes[key.shape_indexes[0]]) for key in keys]
        for _, cache in self._agents.values():
            nodes = cache.actual(now)
            slots = count_slots(request_matrix(shapes, nodes.resources)[0], nodes.free, 2**20).sum(axis=1).tolist()
            for index, key in enumerate(keys):
                found[index] |= slots[index] >= key.shape_indexes.count(key.shape_indexes[0])
        return found

    def attempt(self, jobs: Sequence[Job], now: float, *, held: bool) -> list[Run]:
        """Start those of a batch's jobs that get nodes."""
        distinct: dict[bytes, int] = {}
        members: list[int] = []
        gangs, starts = [], []
        for job in jobs:
            key = job.key
            indexes = [distinct.setdefault(shape, len(distinct)) for shape in key.shapes]
            own = tuple(indexes[index] for index in key.shape_indexes)
            starts.append(len(members))
            if key.gang:
                gangs.append(Gang(len(members), GangNeed(own, key.topology_key)))
            members += own
        shapes, counts = list(map(decode_shape, distinct)), Counter(members)
        holders = member_ids(jobs[0]) if held else range(0)
        pipeline, sources = self._scheduler.decision, []
        details = pipeline.reads_nodes or any(gang.need.topology_key for gang in gangs)
        for cluster, cache in self._agents.values():
            admitted = enumerate(map(cluster.admit, shapes))
            demands = [Demand(each or shapes[at], counts[at], admitted=each is not None) for at, each in admitted]
            options = SamplingOptions(
                cluster.strategy,
                0,
                len(members),
                details,
                held or bool(gangs),
                cache.held_rows(holders) if held else (),
            )
            sample = take_sample(cluster.sampling, demands, cache.view(now, set(holders)), options, self._random)
            sources.append(Source(sample, range(len(shapes))))
        if held:
            pending = PendingJobs(shapes, members, jobs[0].key.topology_key)
            choices = decide_together(pipeline, pending, sources, 1, self._random)
        elif gangs:
            choices = decide_with_gangs(pipeline, shapes, members, gangs, sources, 1, self._random)
        else:
            choices = decide(pipeline, shapes, members, sources, 1, self._random)
        return list(self._reserve(jobs, starts, choices, holders, now))

    def _reserve(
        self, jobs: Sequence[Job], starts: Sequence[int], choices: Choices, holders: range, now: float
    ) -> Iterator[Run]:
        agents, chosen = list(self._agents.values()), choices.candidates[:, 0].tolist()
        for job, start in zip(jobs, starts, strict=True):
            if chosen[start] != NONE:
                cluster, cache = agents[choices.sources[chosen[start]]]
                keys = list(map(str, member_ids(job)))
                names = [choices.nodes[node] for node in chosen[start : start + len(keys)]]
                shapes, whole = member_shapes(job.key, cluster), [range(len(keys))]
                if not take_room_for_batch(cache, cluster.checks, keys, names, shapes, now, set(holders), whole):
                    yield Run(job, cluster.name, names, now)
