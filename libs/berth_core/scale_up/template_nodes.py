"""Template nodes: those that a cluster's autoscaler could add. They exist in views, and never in the node cache."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from berth_core.framework.fit import MAX_COLUMN_AMOUNT
from berth_core.framework.node_table import Catalog, Ints, Nodes
from berth_core.model import TEMPLATE_NODE_PREFIX, Node
from berth_core.scale_up.capacity import Growth
from berth_core.syntax.node_files import HOSTNAME_LABEL


def is_template_node(name: str) -> bool:
    return name.startswith(TEMPLATE_NODE_PREFIX)


def type_of(name: str) -> str:
    return name.removeprefix(TEMPLATE_NODE_PREFIX).rpartition(" #")[0]


def template_node_names(growth: Growth, taken: Collection[str], most_empty: int) -> list[str]:
    """Return those of the type that are taken, and as many empty ones as the type has left."""
    kind = growth.machine.name
    own = {name for name in taken if type_of(name) == kind}
    numbered = (f"{TEMPLATE_NODE_PREFIX}{kind} #{number})" for number in itertools.count(1))
    empty = (name for name in numbered if name not in own)
    names = [*own, *itertools.islice(empty, max(0, min(growth.nodes - len(own), most_empty)))]
    # More can be taken than are left, once a node has come that is not ready yet.
    return sorted(names, key=lambda name: (len(name), name))


def template_node(machine: Node, name: str) -> Node:
    return msgspec.structs.replace(machine, name=name, labels={**machine.labels, HOSTNAME_LABEL: name})


class Extension:
    """Adds empty template nodes to views of one catalog.

    The real nodes stay in the view with no room, so that rules between pods still see who is in which zone.
    """

    def __init__(self, real: Nodes, template_nodes: Sequence[Node]) -> None:
        self.rows = {node.name: row for row, node in enumerate(template_nodes, len(real))}
        self._catalog = Catalog([*real.catalog.nodes, *template_nodes], real.catalog.default_pool)
        listed = {name for node in template_nodes for name in node.capacity}
        self._resources = (*real.resources, *sorted(listed.difference(real.resources)))
        columns = [
            [min(node.capacity.get(name, 0), MAX_COLUMN_AMOUNT) for node in template_nodes] for name in self._resources
        ]
        self._added = np.array(columns, dtype=np.int64)

    def of(self, real: Nodes) -> Nodes:
        capacity: Ints = np.zeros((len(self._resources), len(self._catalog.nodes)), dtype=np.int64)
        capacity[:, len(real) :] = self._added
        free = capacity.copy()
        capacity[: len(real.resources), : len(real)] = real.capacity
        idle = np.append(real.idle_seconds, np.zeros(len(self.rows)))
        return replace(
            real, catalog=self._catalog, resources=self._resources, capacity=capacity, free=free, idle_seconds=idle
        )
