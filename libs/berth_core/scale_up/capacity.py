"""How much a cluster can hold, counting the nodes that its autoscaler may still add."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from berth_core.framework.fit import MAX_COLUMN_AMOUNT
from berth_core.model import CPU, MEMORY, Node
from berth_core.syntax.node_files import HOSTNAME_LABEL

# A node can allocate less than its machine has, since the system keeps some.
_LEAST_SHARE, _MOST_SHARE = 0.6, 1.1


class WorkerGroup(NamedTuple):
    name: str
    machine: Node
    min: int
    max: int


class Growth(NamedTuple):
    """A type of node that a cluster can still add."""

    machine: Node
    nodes: int  # How many more, at least 1.


def stated_capacity(total: Mapping[str, int], groups: Sequence[WorkerGroup]) -> dict[str, int]:
    """Return the capacity of each resource that the settings speak of. For any other, the present nodes count."""
    summed: Counter[str] = Counter()
    for group in groups:
        summed.update({name: amount * group.max for name, amount in group.machine.capacity.items()})
    return {name: min(amount, 2**62) for name, amount in {**summed, **total}.items()}


def growth(total: Mapping[str, int], groups: Sequence[WorkerGroup], nodes: Sequence[Node]) -> list[Growth]:
    """Return the types of node by which a cluster with these nodes can still grow. It reads every node."""
    if groups:
        sizes = Counter(group.name for node in nodes if (group := group_of(node, groups)))
        found = [Growth(group.machine, group.max - sizes[group.name]) for group in groups]
    elif total and nodes:
        largest = max(nodes, key=lambda node: (node.capacity.get(CPU, 0), node.capacity.get(MEMORY, 0)))
        found = [Growth(_another_like(largest), MAX_COLUMN_AMOUNT)]
    else:
        return []
    unbuilt = {name: amount - sum(node.capacity.get(name, 0) for node in nodes) for name, amount in total.items()}
    capped = [Growth(machine, _how_many(machine, unbuilt, count)) for machine, count in found]
    return [each for each in capped if 0 < each.nodes < MAX_COLUMN_AMOUNT]


def group_of(node: Node, groups: Sequence[WorkerGroup]) -> WorkerGroup | None:
    """A node belongs to a group whose labels it has, or to one without labels whose machine is of its size."""

    def shares(group: WorkerGroup) -> list[float]:
        machine = group.machine.capacity
        return [node.capacity.get(name, 0) / machine[name] for name in (CPU, MEMORY) if machine.get(name)]

    def claims(group: WorkerGroup) -> bool:
        if group.machine.labels:
            return group.machine.labels.items() <= node.labels.items()
        return all(_LEAST_SHARE <= share <= _MOST_SHARE for share in shares(group))

    return min(
        filter(claims, groups),
        key=lambda group: (-len(group.machine.labels), sum(abs(1 - share) for share in shares(group))),
        default=None,
    )


def _how_many(machine: Node, room: Mapping[str, int], most: int) -> int:
    sizes = machine.capacity
    return min([most, *(amount // sizes[name] for name, amount in room.items() if sizes.get(name))])


def _another_like(node: Node) -> Node:
    labels = {key: value for key, value in node.labels.items() if key != HOSTNAME_LABEL}
    taints = tuple(taint for taint in node.taints if not taint.key.startswith("node.kubernetes.io/"))
    return msgspec.structs.replace(node, name="new-node", labels=labels, taints=taints, cordoned=False, trouble="")
