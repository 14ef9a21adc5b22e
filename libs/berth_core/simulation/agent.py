"""One cluster of a simulation, with what its agent does."""

import functools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from berth_core.cache.node_cache import NodeCache
from berth_core.cache.what_if import Load, with_only
from berth_core.framework.fit import count_slots, fit_table, request_matrix
from berth_core.framework.gpu_shares import has_share, real_resources, remainders, settle
from berth_core.framework.lending import room_rows, start_times
from berth_core.framework.node_table import Nodes
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, WHOLE_GPU, Hold, Shape, decode_shape
from berth_core.placement import cluster_load
from berth_core.placement.attempts import with_every_node
from berth_core.placement.dry_run import DryRun, PendingJobs, Room
from berth_core.placement.gang_reserve import take_room_for_batch
from berth_core.placement.inter_pod_rules import may_await_others
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.sampling import Demand, Sample, SamplingOptions, take_sample
from berth_core.placement.soonest import soonest_room
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.job_queue import KeyDemand, MemberDemand
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run

_MEMBER_BITS = 20  # Enough for any gang.


def member_ids(job: Job) -> range:
    """Number a job's members, so that ids keep the order of the jobs'."""
    first = job.id << _MEMBER_BITS
    return range(first, first + len(job.key.shape_indexes))


class Agent:
    def __init__(self, cluster: Cluster, decision: Pipeline) -> None:
        self.cluster = cluster
        self._decision = decision
        self._admit = functools.cache(lambda shape: cluster.admit(decode_shape(shape)))
        self._is_share = functools.cache(lambda shape: has_share(decode_shape(shape)))
        self._run_count = 0
        self._cache = cache = NodeCache(cluster.name, cluster.default_pool)
        cache.set_nodes(cluster.nodes)
        cache.namespaces, cache.volumes = cluster.namespaces, cluster.volumes
        self._foreign = [f"foreign {number}" for number in range(len(cluster.foreign_pods))]
        names, shapes = [node for node, _ in cluster.foreign_pods], [each for _, each in cluster.foreign_pods]
        cache.add(self._foreign, names, shapes, slots=cluster.foreign_slots or None)
        self._feasible: dict[Hashable, bool] = {}
        self._last_view: tuple[object, Nodes] | None = None
        self._emptied: Nodes | None = None

    @property
    def room_counter(self) -> int:
        """Rises when room may have appeared."""
        return max(self._cache.room_counters.values(), default=0)

    def add(self, run: Run) -> None:
        """A share whose slot is not known has a device to itself, or it might overfill another's."""
        slots = run.gpu_slots or [NO_SLOT] * len(run.nodes)
        self._cache.add(_keys(run.job), run.nodes, self._member_shapes(run.job.key), run.start, slots)
        self._run_count += len(run.nodes)

    def remove(self, run: Run) -> None:
        self._cache.remove(_keys(run.job))
        self._run_count -= len(run.nodes)

    def set_holds(self, holds: Iterable[tuple[Job, HeldRoom]]) -> None:
        self._cache.set_holds(
            Hold(member, member_ids(job).start, node, shape, room.passed_over)
            for job, room in holds
            for member, node, shape in zip(member_ids(job), room.nodes, self._member_shapes(job.key), strict=True)
        )

    def has_room(self, keys: Sequence[SchedulingKey], holders: Sequence[int], now: float) -> list[bool]:
        """Say which keys might start. For the others too little is free, whatever their rules."""
        self._expect(keys)
        nodes = self._view(now, holders)
        times, shapes = start_times(nodes.lending), [self._shape(key.shapes[0]) for key in keys]
        requests, free = request_matrix(shapes, nodes.resources, times)[0], room_rows(nodes.free, nodes.lending, times)
        if times:
            settle(nodes.resources, free)
        if not any(key.gang for key in keys):
            return list(map(bool, np.any(fit_table(requests, free), axis=1)))
        slots = count_slots(requests, free, 1 << _MEMBER_BITS, nodes.resources).sum(axis=1).tolist()
        return [count >= key.shape_indexes.count(0) for key, count in zip(keys, slots, strict=True)]

    def sample(
        self,
        asked: Sequence[MemberDemand],
        counts: Sequence[int],
        options: SamplingOptions,
        holders: Sequence[int],
        now: float,
        random: np.random.Generator,
    ) -> Sample:
        cache, pipeline = self._cache, self.cluster.sampling
        demands = [
            Demand(self._shape(shape), count, wide or bool(holders), self._admit(shape) is not None)
            for (shape, wide, _), count in zip(asked, counts, strict=True)
        ]
        if holders:
            options = options._replace(every_node=True, held_rows=cache.held_rows(holders))
        nodes = self._view(now, holders)
        searched = {index for index, each in enumerate(asked) if each.gang and each.wide}
        wanted, options = with_every_node(demands, options, searched, len(nodes))
        cache.awaits_arrival |= any(may_await_others(each.shape.rules) for each in demands)
        sample = take_sample(pipeline, wanted, nodes, options, random)
        pipeline.learn([each.shape for each in demands], [0 if each.wide else each.jobs for each in demands])
        return sample

    def learn(self, demand: KeyDemand) -> None:
        """Tell the plugins of jobs that need no sample."""
        counts = [demand.jobs * demand.key.shape_indexes.count(index) for index in range(len(demand.key.shapes))]
        self.cluster.sampling.learn(list(map(self._shape, demand.key.shapes)), counts)

    def load(self, now: float) -> cluster_load.Load:
        nodes = self._cache.actual(now)
        names = real_resources(nodes.resources)
        free = np.maximum(nodes.free[: len(names)].sum(axis=1, dtype=float), 0).tolist()
        left = dict(zip(names, map(int, free), strict=True))
        if shared := int(remainders(nodes.resources, nodes.free).sum()):
            left[GPU], left[GPU_SHARE] = divmod(WHOLE_GPU * left[GPU] + shared, WHOLE_GPU)
        return cluster_load.Load(nodes.cluster, left, self._run_count)

    def reserve(self, runs: Sequence[Run], holders: Sequence[int], now: float) -> list[Run]:
        """Return the runs that get their room."""
        keys: list[str] = []
        names: list[str] = []
        shapes: list[Shape] = []
        places = []
        for run in runs:
            places.append(range(len(keys), len(keys) + len(run.nodes)))
            keys += _keys(run.job)
            names += run.nodes
            shapes += self._member_shapes(run.job.key)
        gangs = [each for each in places if len(each) > 1]
        conflicts = take_room_for_batch(self._cache, self.cluster.checks, keys, names, shapes, now, set(holders), gangs)
        self._run_count += len(keys) - len(conflicts)
        taken = [run for run, own in zip(runs, places, strict=True) if own.start not in conflicts]
        return list(map(self._with_slots, taken)) if self._cache.has_slots else taken

    def _with_slots(self, run: Run) -> Run:
        slots = list(map(self._cache.slot_of, _keys(run.job)))
        return run if set(slots) == {NO_SLOT} else run._replace(gpu_slots=slots)

    def could_ever_fit(self, key: SchedulingKey, now: float) -> bool:
        if (pending := self._pending(key)) is None:
            return False
        untimed = tuple(replace(shape, seconds=0) for shape in pending.shapes), key.shape_indexes, key.topology_key
        if untimed not in self._feasible:
            self._expect([key])
            at_best = self._without_runs(self._cache.at_best(now))
            dry_run = DryRun(self.cluster.sampling, pending, at_best, self._barred(key, now))
            self._feasible[untimed] = bool(dry_run.now().nodes)
        return self._feasible[untimed]

    def soonest(self, job: Job, now: float) -> Room:
        if (pending := self._pending(job.key)) is None:
            return Room()
        self._expect([job.key])
        if self._emptied is None or self._emptied.resources != self._cache.resources:
            self._emptied = self._without_runs(self._cache.actual(now))
        pipeline, emptied, barred = self.cluster.sampling, self._emptied, self._barred(job.key, now)
        return soonest_room(self._cache, pipeline, pending, member_ids(job), now, emptied=emptied, barred=barred)

    def _expect(self, keys: Iterable[SchedulingKey]) -> None:
        if sharing := [key for key in keys if any(map(self._is_share, key.shapes))]:
            shapes = [self._shape(shape) for key in sharing for shape in key.shapes]
            self._cache.expect(shapes, max(len(key.shape_indexes) for key in sharing))

    def _view(self, now: float, holders: Sequence[int]) -> Nodes:
        moment = now, self._cache.counter, holders, self._cache.resources
        if self._last_view is None or self._last_view[0] != moment:
            self._last_view = moment, self._cache.view(now, set(holders))
        return self._last_view[1]

    def _pending(self, key: SchedulingKey) -> PendingJobs | None:
        if None in map(self._admit, key.shapes):
            return None
        return PendingJobs(list(map(self._shape, key.shapes)), key.shape_indexes, key.topology_key)

    def _barred(self, key: SchedulingKey, now: float) -> set[str]:
        """Return the nodes that Decision's filters rule out."""
        if not self._decision.reads_nodes:
            return set()
        nodes = self._cache.actual(now)
        masks = (self._decision.allowed(decode_shape(shape), nodes) for shape in key.shapes)
        return {name for allowed in masks if allowed is not None for name in nodes.catalog.names[~allowed]}

    def _without_runs(self, nodes: Nodes) -> Nodes:
        return with_only(nodes, Load.of(list(self._cache.locate(self._foreign).values()), nodes.resources))

    def _shape(self, shape: bytes) -> Shape:
        return self._admit(shape) or decode_shape(shape)

    def _member_shapes(self, key: SchedulingKey) -> list[Shape]:
        shapes = list(map(self._shape, key.shapes))
        return [shapes[index] for index in key.shape_indexes]


def _keys(job: Job) -> list[str]:
    return list(map(str, member_ids(job)))
