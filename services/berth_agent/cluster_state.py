"""Copies what a forecast of one pool needs from the node cache."""

import time
from collections.abc import Sequence

from berth_agent.admission import Admit
from berth_agent.cluster import Cluster
from berth_core.model import NO_SLOT, PODS, Shape, decode_shape
from berth_core.placement.inter_pod_rules import is_choosy
from berth_core.simulation.cluster_state import ClusterState
from berth_core.syntax.steps import Steps


def read_state(cluster: Cluster, pool: str, shapes: Sequence[bytes], admit: Admit) -> Steps[ClusterState]:
    cache, choosy = cluster.cache, False
    state = ClusterState(labels=cluster.settings.labels, takes_offers=cluster.settings.takes_offers)
    for index, encoded in enumerate(shapes):
        shape, objection = admit(encoded)
        if objection or shape != decode_shape(encoded):
            state.admitted[index] = None if objection else shape
        choosy |= is_choosy(shape.rules)
        yield
    view = cache.actual(time.monotonic())
    nodes, foreign = view.catalog.nodes, set(cluster.foreign_pods)
    choosy |= bool(view.choosy)  # Rules between pods reach across pools.
    sharing = cache.has_slots
    residents = cache.locate_all() if choosy or sharing else cache.locate(foreign)
    state.default_pool, summary = view.catalog.default_pool, cluster.summary()
    stated = summary.cluster.total_capacity
    state.capped = [name for name, amount in summary.cluster.capacity.items() if name != PODS and stated[name] < amount]
    state.namespaces, state.volumes = cache.namespaces, list(cache.volumes.items())
    state.nodes = [node for node in nodes if choosy or cache.pool_of(node) == pool]
    if cluster.upcoming:
        state.growth = [dict(machine.capacity) for machine in summary.growth]
    # They are read at once, since runs may end between the steps below.
    slots = {key: slot for key in residents if (slot := cache.slot_of(key)) != NO_SLOT} if sharing else {}
    by_shape: dict[Shape, list[str]] = {}
    foreign_slots: dict[Shape, list[int]] = {}
    for key, (row, shape) in residents.items():
        if (key in foreign or shape.rules.pool != pool) and (choosy or cache.pool_of(nodes[row]) == pool):
            by_shape.setdefault(shape, []).append(nodes[row].name)
            foreign_slots.setdefault(shape, []).append(slots.pop(key, NO_SLOT))
        yield
    state.foreign_pods = list(by_shape.items())
    if sharing:
        state.gpu_slots, state.foreign_slots = slots, [slot for some in foreign_slots.values() for slot in some]
    return state
