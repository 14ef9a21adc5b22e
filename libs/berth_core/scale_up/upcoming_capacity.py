"""The room that a cluster would have after growing, and the pods that wait for it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from berth_core.cache.node_cache import NodeCache
from berth_core.cache.what_if import Load, with_more
from berth_core.framework.fit import MAX_COLUMN_AMOUNT, fit_table, fits, request_matrix
from berth_core.framework.node_table import Catalog, Ints, Nodes
from berth_core.model import GPU, POOL_LABEL, Ability, NodeTerm, Requirement, Shape
from berth_core.placement.diagnosis import RejectionCount
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.sampling import Demand, Sample, SamplingOptions, eligible_nodes, take_sample
from berth_core.plugins.host_ports import NodePorts
from berth_core.plugins.node_affinity import NodeAffinity
from berth_core.plugins.pod_affinity import InterPodAffinity
from berth_core.plugins.pool_and_abilities import NodePool
from berth_core.plugins.taints import NodeUnschedulable, TaintToleration
from berth_core.plugins.topology_spread import PodTopologySpread
from berth_core.plugins.volume_affinity import VolumeAffinity
from berth_core.scale_up.capacity import Growth, WorkerGroup, growth, stated_capacity
from berth_core.scale_up.template_nodes import Extension, is_template_node, template_node, template_node_names, type_of

_MOST_EMPTY = 256  # Template nodes of one type in a view. A larger batch gets the rest on its next attempt.
# What a cluster's own scheduler checks, once the pod names its pool.
_THEIR_FILTERS = (
    *(NodePool, NodeAffinity, VolumeAffinity, NodeUnschedulable, TaintToleration),
    *(NodePorts, InterPodAffinity, PodTopologySpread),
)


class UpcomingCapacity:
    """A waiting pod is a resident of the cache on a node that the cache does not know: its template node."""

    def __init__(
        self, cache: NodeCache, total: Mapping[str, int], groups: Sequence[WorkerGroup], abilities: frozenset[Ability]
    ) -> None:
        self.passed_over: set[str | Shape] = set()  # Types of node for all jobs, and all types for these shapes.
        self._cache = cache
        # A share names its device, which a node that is not there yet does not have.
        self._total, self._groups, self._abilities = total, groups, abilities - {Ability.GPU_SHARES}
        self._stated = stated_capacity(total, groups)
        self._their_checks = Pipeline(filters=[plugin({}) for plugin in _THEIR_FILTERS])
        self._waiting: dict[str, frozenset[str]] = {}  # By key, the real nodes that the pod is barred from.
        self._types: tuple[Catalog, list[Growth]] | None = None
        self._extension: tuple[Catalog, list[str], Extension] | None = None
        self._settled_at = -1
        cache.grow_in({cache.pool_of(group.machine) for group in groups})

    def expect(self, keys: Iterable[str]) -> None:
        """Take note of those of these residents that are on template nodes."""
        for key in keys:
            if is_template_node(self._cache.node_of(key)):
                self._waiting.setdefault(key, frozenset())

    def rename(self, keys: Iterable[tuple[str, str]]) -> None:
        self._waiting.update({new: self._waiting.pop(old) for old, new in keys if old in self._waiting})

    def waiting_shapes(self) -> list[Shape]:
        return [self._cache.shape_of(key) for key in self._places()]

    def sample(
        self,
        pipeline: Pipeline,
        demands: Sequence[Demand],
        options: SamplingOptions,
        now: float,
        random: np.random.Generator,
    ) -> Sample | None:
        """Return the template nodes that would hold each shape, or None if there are none."""
        if not any(each.admitted for each in demands) or (found := self._view(now)) is None:
            return None
        nodes, _ = found
        requests, _ = request_matrix([each.shape for each in demands], nodes.resources)
        covered = fits(requests, self._allocatable(nodes.resources, now)[:, None]).tolist()
        demands = [
            each._replace(admitted=each.admitted and is_covered and _kind_of(each.shape) not in self.passed_over)
            for each, is_covered in zip(demands, covered, strict=True)
        ]
        sample = take_sample(pipeline, demands, nodes, options._replace(basis_points=0), random)
        return sample if sample.names else None

    def take_room(
        self, pipeline: Pipeline, keys: Sequence[str], names: Sequence[str], shapes: Sequence[Shape], now: float
    ) -> list[tuple[NodeTerm, ...] | str]:
        """Charge each run to its template node. Return the terms that its node must meet one of, or the conflict."""
        if (found := self._view(now)) is None:
            return ["the cluster cannot grow now"] * len(keys)
        nodes, rows = found
        allocatable = self._allocatable(nodes.resources, now)
        limits: dict[Shape, tuple[frozenset[str], tuple[NodeTerm, ...]]] = {}
        results: list[tuple[NodeTerm, ...] | str] = []
        for key, name, shape in zip(keys, names, shapes, strict=True):
            eligible, request = eligible_nodes(pipeline, [shape], nodes)
            if name not in rows or not eligible[0, rows[name]] or _kind_of(shape) in self.passed_over:
                results.append("the node that the cluster could add is spoken for")
            elif not fits(request[:, 0], allocatable):
                results.append("the cluster would pass its total capacity")
            else:
                if shape not in limits:
                    barred = self._barred(pipeline, shape, now)
                    limits[shape] = barred, _terms(shape.rules.pool, nodes.catalog.default_pool, barred)
                self._cache.add([key], [name], [shape])
                self._waiting[key] = limits[shape][0]
                results.append(limits[shape][1])
                allocatable -= request[:, 0]
                nodes = with_more(nodes, Load.of([(rows[name], shape)], nodes.resources))
        return results

    def settle(self, pipeline_of: Callable[[str], Pipeline], now: float) -> None:
        """Charge waiting pods to real nodes that have room for them by now.

        The cluster's scheduler is about to bind them, so that room must not be given to other jobs.
        """
        cache = self._cache
        if not self._waiting or self._settled_at == max(cache.room_counters.values(), default=0):
            return
        homeless: set[Shape] = set()
        for key in self._places():
            if (shape := cache.shape_of(key)) in homeless:
                continue
            nodes = cache.actual(now)
            rows = np.flatnonzero(eligible_nodes(pipeline_of(shape.rules.pool), [shape], nodes)[0][0])
            names = (nodes.catalog.nodes[row].name for row in rows.tolist())
            if name := next((name for name in names if name not in self._waiting[key]), ""):
                cache.remove([key])
                cache.add([key], [name], [shape], now)
            else:
                homeless.add(shape)
        self._settled_at = max(cache.room_counters.values(), default=0)

    def blamed_for(self, key: str) -> set[str | Shape]:
        """Return what to pass over, now that this pod has waited in vain."""
        shape, node = self._cache.shape_of(key), self._cache.node_of(key)
        blamed: set[str | Shape] = {_kind_of(shape)}
        # A claim or a scheduling gate can hold up a pod, and one job must not stop the growth for all.
        if is_template_node(node) and Ability.POD_FEATURES not in shape.rules.needs:
            blamed.add(type_of(node))
        return blamed

    def at_best(self, emptied: Nodes, now: float) -> Nodes:
        """Return a view in which there is one empty node of each type that could be added, and no other room."""
        types = self._growth(self._cache.actual(now))
        added = [template_node(each.machine, name) for each in types for name in template_node_names(each, (), 1)]
        return Extension(emptied, added).of(emptied)

    def refusals(self, shape: Shape, now: float) -> list[RejectionCount]:
        """Count the nodes with GPUs that the cluster could add, if the shape is a share, for which it adds none."""
        types = self._growth(self._cache.actual(now)) if Ability.GPU_SHARES in shape.rules.needs else []
        if not (count := sum(each.nodes for each in types if each.machine.capacity.get(GPU))):
            return []
        reason = "are yet to be added by an autoscaler, and no cluster grows for a share of a GPU"
        return [RejectionCount(min(count, 2**20), reason, "Ask for a whole GPU, or have an operator add a node.")]

    def _places(self) -> dict[str, str]:
        """Return the template node of each pod that still waits, oldest first."""
        places = {key: node for key in self._waiting if is_template_node(node := self._cache.node_of(key))}
        self._waiting = {key: self._waiting[key] for key in places}
        return places

    def _growth(self, real: Nodes) -> list[Growth]:
        if self._types is None or self._types[0] is not real.catalog:
            types = [
                each._replace(machine=msgspec.structs.replace(each.machine, abilities=self._abilities))
                for each in growth(self._total, self._groups, real.catalog.nodes)
            ]
            self._types = real.catalog, types
            self._cache.grow_in({self._cache.pool_of(each.machine) for each in types})
        return self._types[1]

    def _view(self, now: float) -> tuple[Nodes, Mapping[str, int]] | None:
        """Return the cluster with its template nodes and the pods on them, and each template node's index."""
        real = self._cache.actual(now)
        types = [each for each in self._growth(real) if each.machine.name not in self.passed_over]
        if not types or self._cache.closed:
            return None
        places = self._places()
        taken = set(places.values())
        named = [(each.machine, name) for each in types for name in template_node_names(each, taken, _MOST_EMPTY)]
        names = [name for _, name in named]
        if self._extension is None or self._extension[:2] != (real.catalog, names):
            self._extension = real.catalog, names, Extension(real, [template_node(*pair) for pair in named])
        extension = self._extension[2]
        nodes, rows = extension.of(real), extension.rows
        pods = [(rows[node], self._cache.shape_of(key)) for key, node in places.items() if node in rows]
        nodes = with_more(nodes, Load.of(pods, nodes.resources))
        for each in types:
            # Nodes have come that these pods cannot use yet, so the template nodes promise more than is left.
            own = [rows[name] for machine, name in named if machine is each.machine]
            nodes.free[:, own[each.nodes :]] = 0
        return replace(nodes, unbound={}), rows

    def _allocatable(self, resources: Sequence[str], now: float) -> Ints:
        """Return capacity less usage. Where the settings state no capacity, the template nodes are the only limit."""
        real = self._cache.actual(now)
        used = dict(zip(real.resources, (real.capacity - real.free).sum(axis=1, dtype=float).tolist(), strict=True))
        waiting = request_matrix(self.waiting_shapes(), resources)[0].sum(axis=1, dtype=float).tolist()
        left = [
            self._stated[name] - int(used.get(name, 0) + asked) if name in self._stated else MAX_COLUMN_AMOUNT
            for name, asked in zip(resources, waiting, strict=True)
        ]
        return np.array(left, dtype=np.int64)

    def _barred(self, pipeline: Pipeline, shape: Shape, now: float) -> frozenset[str]:
        """Return the present nodes that the cluster's scheduler might pick, although Berth would not."""
        nodes = self._cache.actual(now)
        requests, unlisted = request_matrix([shape], nodes.resources)
        if unlisted:
            return frozenset()
        # Where there is room and yet the job is here, a hold or one of Decision's filters is against it.
        unwanted = fit_table(requests, nodes.free)[0]
        if (allowed := pipeline.allowed(shape, nodes)) is not None:
            unwanted |= ~allowed
        unwanted &= ~nodes.attribute("trouble").map(bool)  # A node that has just come is not ready at first.
        unwanted |= nodes.attribute("name").map(self._cache.is_closed)
        unwanted &= fit_table(requests, nodes.capacity)[0]
        if (theirs := self._their_checks.allowed(shape, nodes)) is not None:
            unwanted &= theirs
        return frozenset(nodes.catalog.nodes[row].name for row in np.flatnonzero(unwanted).tolist())


def _kind_of(shape: Shape) -> Shape:
    """Leave out the time limit, since a job may be sampled for without its own."""
    return Shape(shape.requests, msgspec.structs.replace(shape.rules, terminating=False))


def _terms(pool: str, default_pool: str, barred: Iterable[str]) -> tuple[NodeTerm, ...]:
    names = tuple(Requirement("metadata.name", "NotIn", (name,)) for name in sorted(barred))
    labelled = NodeTerm((Requirement(POOL_LABEL, "In", (pool,)),), names)
    unlabelled = NodeTerm((Requirement(POOL_LABEL, "DoesNotExist"),), names)
    return (labelled, unlabelled) if pool == default_pool else (labelled,)
