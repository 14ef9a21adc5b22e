"""Views of a cluster as it would be with some pods gone or added. The cache itself stays as it is."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from berth_core.cache.held_room import less_held, needs_of
from berth_core.framework.fit import MAX_COLUMN_AMOUNT, request_matrix
from berth_core.framework.gpu_shares import in_slots, plus, share_rows, take_each
from berth_core.framework.node_table import Ints, Kept, Mask, Nodes
from berth_core.framework.residents import Residents, residents_of
from berth_core.model import NO_SLOT, Hold, Rules, Shape


class InSlot(tuple[int, Shape]):
    """A pod's node and shape, like any other's, that also tells `Load.of` the slot of its share."""

    slot: int

    @classmethod
    def of(cls, row: int, shape: Shape, slot: int) -> "InSlot":
        pod = cls((row, shape))
        pod.slot = slot
        return pod


class Load(NamedTuple):
    """Pods on nodes, as columns."""

    rows: Ints
    amounts: Ints  # Shape (resources, pods). As from `in_slots`, so add them to room with `plus`.
    kinds: Ints  # Each pod's index in `shapes`.
    shapes: list[Shape]

    @classmethod
    def of(cls, pods: Sequence[tuple[int, Shape]], resources: Sequence[str]) -> "Load":
        distinct: dict[Shape, int] = {}
        kinds = np.array([distinct.setdefault(shape, len(distinct)) for _, shape in pods], dtype=np.int64)
        amounts = np.minimum(request_matrix(list(distinct), resources)[0], MAX_COLUMN_AMOUNT)[:, kinds]
        if share_rows(resources):
            amounts = in_slots(resources, amounts, [pod.slot if isinstance(pod, InSlot) else NO_SLOT for pod in pods])
        return cls(np.array([row for row, _ in pods], dtype=np.int64), amounts, kinds, list(distinct))

    def only(self, chosen: Mask) -> "Load":
        return Load(self.rows[chosen], self.amounts[:, chosen], self.kinds[chosen], self.shapes)

    def per_node(self, node_count: int) -> Ints:
        totals = np.zeros((len(self.amounts), node_count), dtype=np.int64)
        for total, amounts in zip(totals, self.amounts, strict=True):
            np.add.at(total, self.rows, amounts)
        return totals


def keeping(nodes: Nodes, kept: Kept | None) -> Nodes:
    """Hide held room in a view that has no holds yet."""
    if kept is None:
        return nodes
    free = less_held(nodes.resources, nodes.free, kept.needs)
    if share_rows(nodes.resources):
        kept = kept._replace(amounts=nodes.free - free)
    return replace(nodes, free=free, kept=kept)


def room_after(nodes: Nodes, columns: Ints, freed: Ints) -> Ints:
    """Return what some nodes would have free with each of these amounts back. Holders then choose their GPUs anew."""
    free, resources = nodes.free[:, columns], nodes.resources
    if nodes.kept is None or not share_rows(resources):
        return plus(resources, free, freed)
    actual = plus(resources, free + nodes.kept.amounts[:, columns], freed)
    return less_held(resources, actual, nodes.kept.needs.on(columns))


def kept_by(holds: Sequence[tuple[int, Hold]], resources: Sequence[str], node_count: int) -> Kept | None:
    if not holds:
        return None
    needs = needs_of(holds, resources, node_count)
    return Kept(needs.amounts, needs, holds, [(row, hold) for row, hold in holds if _needs_distance(hold.shape.rules)])


def _needs_distance(rules: Rules) -> bool:
    return bool(rules.host_ports or rules.pod_anti_affinity or rules.host_constraints)


def without(nodes: Nodes, load: Load, *, room_only: bool = False) -> Nodes:
    """Leave out some residents. `room_only` is quicker, and enough if no filter looks at who they are."""
    if nodes.kept and share_rows(nodes.resources):  # What was lent went by the devices that holders had chosen.
        actual = plus(nodes.resources, nodes.free + nodes.kept.amounts, load.per_node(len(nodes)))
        freed = keeping(replace(nodes, free=actual), nodes.kept._replace(lending=None))
    else:
        freed = replace(nodes, free=plus(nodes.resources, nodes.free, load.per_node(len(nodes))))
    return freed if room_only else _recount(freed, load, -1)


def with_more(nodes: Nodes, load: Load) -> Nodes:
    """Add pods. Shares that have no slot yet get one as they would from the agent."""
    if rows := share_rows(nodes.resources):
        requests = request_matrix(load.shapes, nodes.resources)[0][:, load.kinds]
        new = (requests[rows.share] > 0) & ~load.amounts[rows.share + 1 :].any(axis=0)
        free = plus(nodes.resources, nodes.free, -load.only(~new).per_node(len(nodes)))
        take_each(nodes.resources, free, load.rows[new], requests[:, new])
    else:
        free = nodes.free - load.per_node(len(nodes))
    return _recount(replace(nodes, free=free), load, 1)


def with_only(nodes: Nodes, load: Load) -> Nodes:
    """Leave out all residents but these, from a view that has no holds."""
    residents, free = Residents(_by_rules(load, 1)), plus(nodes.resources, nodes.capacity, -load.per_node(len(nodes)))
    return replace(nodes, free=free, residents=residents, choosy=residents.choosy)


def _recount(nodes: Nodes, load: Load, sign: int) -> Nodes:
    residents = residents_of(nodes).changed(_by_rules(load, sign))
    return replace(nodes, residents=residents, choosy=residents.choosy)


def _by_rules(load: Load, sign: int) -> dict[Rules, dict[int, int]]:
    groups: dict[Rules, dict[int, int]] = {}
    for row, kind in zip(load.rows.tolist(), load.kinds.tolist(), strict=True):
        counts = groups.setdefault(load.shapes[kind].rules, {})
        counts[row] = counts.get(row, 0) + sign
    return groups
