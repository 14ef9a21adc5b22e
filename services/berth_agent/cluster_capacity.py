"""The cluster as a whole: its capacity, its usage and the nodes by which it can grow."""

from collections.abc import Iterator, Mapping, Sequence

from berth_agent.admission import Admission
from berth_api.v1.attempt_pb2 import ClusterSummary
from berth_core.framework.gpu_shares import real_resources, share_rows
from berth_core.framework.node_table import Catalog, Ints, Nodes
from berth_core.model import GPU, GPU_SHARE, PODS, POOL_LABEL, WHOLE_GPU, Shape
from berth_core.placement.cluster_load import Load, total_requests
from berth_core.scale_up.capacity import growth, stated_capacity
from berth_runtime.config.capacity import CapacitySettings

_ALL = slice(None)


class ClusterCapacity:
    """What depends only on the nodes is worked out when they change, and not for each summary."""

    def __init__(self, settings: CapacitySettings) -> None:
        self._total, self._groups = settings.total(), settings.groups()
        self._stated = stated_capacity(self._total, self._groups)
        self._catalog: Catalog | None = None
        self._current: dict[str, int] = {}
        self._capacity: dict[str, int] = {}
        self._machines: list[Mapping[str, int]] = []
        self._capped = False

    def write(self, nodes: Nodes, summary: ClusterSummary, unbound: Sequence[Shape] = ()) -> None:
        self._follow(nodes)
        used, cluster = _used(nodes, unbound), summary.cluster
        cluster.capacity.update(self._current)
        cluster.total_capacity.update(self._capacity)
        cluster.used.update(used)
        cluster.allocatable.update(self._allocatable(used))
        shown = nodes.resources[: rows.share + 1] if (rows := share_rows(nodes.resources)) else nodes.resources
        cluster.largest_room.update(zip(shown, nodes.free[: len(shown)].max(axis=1, initial=0).tolist(), strict=True))
        for machine in self._machines:
            summary.growth.add(capacity=machine)

    def is_capped(self, nodes: Nodes) -> bool:
        if self._stated:
            self._follow(nodes)
        return self._capped

    def load(self, nodes: Nodes, instances: int, unbound: Sequence[Shape] = ()) -> Load:
        self._follow(nodes)
        return Load(nodes.cluster, self._allocatable(_used(nodes, unbound)), instances, self._capped)

    def _allocatable(self, used: Mapping[str, int]) -> dict[str, int]:
        left = {name: max(amount - used.get(name, 0), 0) for name, amount in self._capacity.items()}
        if shared := used.get(GPU_SHARE):
            left[GPU], left[GPU_SHARE] = divmod(max(WHOLE_GPU * left.get(GPU, 0) - shared, 0), WHOLE_GPU)
        return left

    def _follow(self, nodes: Nodes) -> None:
        if nodes.catalog is self._catalog:
            return
        self._catalog = nodes.catalog
        self._current = _sums(nodes, nodes.capacity)
        self._capacity = self._current | self._stated
        self._capped = any(
            name != PODS and amount < self._current.get(name, 0) for name, amount in self._stated.items()
        )
        self._machines = [each.machine.capacity for each in growth(self._total, self._groups, nodes.catalog.nodes)]


def within_capacity(load: Load, admitted: Sequence[Admission], gang_counts: Sequence[int] | None) -> list[Admission]:
    """Add an objection to each shape that the stated capacity has no room for. A gang needs room for all members."""
    together = gang_counts and total_requests(zip((shape.requests for shape, _ in admitted), gang_counts, strict=True))
    judged = []
    for shape, objection in admitted:
        if not objection and (resource := load.lacks(together or shape.requests)):
            objection = f"their cluster has too little {resource} left of the capacity that it states"
        judged.append(Admission(shape, objection))
    return judged


def by_pool(nodes: Nodes) -> Iterator[tuple[str, dict[str, int], dict[str, int]]]:
    """Yield each pool that has nodes here, with their capacity and what is used of it."""
    default = nodes.catalog.default_pool
    pools, codes = nodes.catalog.column("pool or default", lambda node: node.labels.get(POOL_LABEL, default))
    for code, pool in enumerate(pools):
        chosen = (codes == code).nonzero()[0]
        yield str(pool), _sums(nodes, nodes.capacity[:, chosen]), _used(nodes, (), chosen)


def _used(nodes: Nodes, unbound: Sequence[Shape], chosen: Ints | slice = _ALL) -> dict[str, int]:
    """Pods that wait for a new node count too. Shares are summed by themselves, and their devices are not counted."""
    free = nodes.free[:, chosen]
    used = _sums(nodes, nodes.capacity[:, chosen] - free)
    if (rows := share_rows(nodes.resources)) and (taken := WHOLE_GPU - free[rows.share + 1 :]).any():
        used[GPU] -= int((taken > 0).sum())
        used[GPU_SHARE] = int(taken.sum())
    for shape in unbound:
        for name, amount in shape.requests:
            used[name] = min(used.get(name, 0) + amount, 2**62)
    return used


def _sums(nodes: Nodes, amounts: Ints) -> dict[str, int]:
    names = real_resources(nodes.resources)
    sums = amounts[: len(names)].sum(axis=1, dtype=float).tolist()
    return {name: min(int(total), 2**62) for name, total in zip(names, sums, strict=True)}
