"""An agent's picture of its cluster: the nodes, and all that holds room on them."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np

from berth_core.fit import request_matrix
from berth_core.model import CPU, MEMORY, PODS, POOL_LABEL, Node, Rules, Shape
from berth_core.nodes import Catalog, Ints, Nodes

# 4 PiB. With amounts capped here, no sum over a batch overflows an int64.
_MAX_AMOUNT = 2**52


class NodeCache:
    """The nodes and residents are the truth. The columns follow them, and are laid out anew when nodes come or go."""

    def __init__(self, cluster: str, default_pool: str) -> None:
        self.counter = 0  # Grows with every change.
        self.room_counters: dict[str, int] = {}  # By pool, the last change that may have made room.
        self.namespaces: Mapping[str, Mapping[str, str]] = {}
        self.unbound: dict[Rules, set[str]] = {}
        self.awaits_arrival = False  # A job waits that another pod's coming could let in.
        self.closed = False  # By an operator, as a whole.
        self._cluster = cluster
        self._default_pool = default_pool
        self._nodes: dict[str, Node] = {}
        self._troubles: dict[str, str] = {}
        self._closed_nodes: frozenset[str] = frozenset()
        self._residents: dict[str, tuple[str, Shape]] = {}  # The node may be one that is not known.

        self._laid_out = True
        self._rows: dict[str, int] = {}
        self._catalog: Catalog | None = None
        self._resources: tuple[str, ...] = (CPU, MEMORY, PODS)
        self._capacity = np.zeros((len(self._resources), 0), dtype=np.int64)
        self._used = self._capacity.copy()
        self._last_used = np.zeros(0)  # NaN until the node is first looked at.
        self._by_rules: dict[Rules, dict[int, int]] = {}
        self._choosy: dict[Rules, dict[int, int]] = {}

    def set_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            before = self._nodes.get(node.name)
            if before == node:
                continue
            self._nodes[node.name] = node
            self._catalog = None
            if before is None or before.capacity != node.capacity:
                self._laid_out = False
            self._note_room([node.name])

    def remove_nodes(self, names: Sequence[str]) -> None:
        self._note_room(names)  # One domain less can satisfy a rule between pods.
        for name in names:
            self._nodes.pop(name, None)
        self._laid_out = False

    def set_trouble(self, name: str, trouble: str) -> None:
        """Keep jobs off a node for this reason, or let them on again if it is empty."""
        if trouble:
            self._troubles[name] = trouble
        else:
            self._troubles.pop(name, None)
        self._catalog = None
        self._note_room([name])

    def set_closed(self, whole: bool, nodes: frozenset[str]) -> None:
        """Take the operators' cordons, which unlike a cluster's own no job can tolerate."""
        self.closed, self._closed_nodes = whole, nodes
        self._catalog = None
        self.note_room_everywhere()

    def is_closed(self, name: str) -> bool:
        return self.closed or name in self._closed_nodes

    def add(self, keys: Sequence[str], nodes: Sequence[str], shapes: Sequence[Shape], now: float | None = None) -> None:
        """Charge new residents to their nodes. With `now`, those count as just given a job."""
        self._residents.update(zip(keys, zip(nodes, shapes, strict=True), strict=True))
        self.counter += 1
        rows = self._charge(nodes, shapes, 1)
        if now is not None:
            self._last_used[rows] = now
        if keys and self.awaits_arrival:
            self.awaits_arrival = False
            self.note_room_everywhere()

    def rename(self, keys: Iterable[tuple[str, str]]) -> None:
        """Give residents new keys, as pairs of old and new."""
        residents = self._residents
        for old, new in keys:
            residents[new] = residents.pop(old)

    def remove(self, keys: Iterable[str]) -> None:
        """Free the room of those that hold any."""
        gone = [resident for key in keys if (resident := self._residents.pop(key, None)) is not None]
        if gone:
            nodes, shapes = zip(*gone, strict=True)
            self._note_room(nodes)
            self._charge(nodes, shapes, -1)

    def note_room_everywhere(self) -> None:
        self.counter += 1
        self.room_counters = dict.fromkeys(self.room_counters, self.counter)

    def rows(self, names: Sequence[str]) -> Ints:
        """Return each node's index in the view, or -1 if it is not known."""
        self._lay_out()
        rows = self._rows
        return np.array([rows.get(name, -1) for name in names], dtype=np.int64)

    def view(self, now: float) -> Nodes:
        """Return the nodes as they are now. The view is good until the next change."""
        self._lay_out()
        if self._catalog is None:
            nodes = list(self._nodes.values())
            closed = dict.fromkeys(self._nodes if self.closed else self._closed_nodes, "are cordoned by an operator")
            for name, trouble in (self._troubles | closed).items():
                if (row := self._rows.get(name)) is not None:
                    nodes[row] = msgspec.structs.replace(nodes[row], trouble=trouble)
            self._catalog = Catalog(nodes, self._default_pool)
            self._last_used[np.isnan(self._last_used)] = now
        free = self._capacity - self._used
        idle = now - self._last_used
        pods = self._by_rules, self._choosy, self.namespaces, self.unbound
        return Nodes(self._cluster, self._catalog, self._resources, self._capacity, free, idle, *pods)

    def shape_of(self, key: str) -> Shape:
        return self._residents[key][1]

    def pool_of(self, node: Node) -> str:
        return node.labels.get(POOL_LABEL, self._default_pool)

    def _note_room(self, names: Iterable[str]) -> None:
        self.counter += 1
        if self._choosy or self.awaits_arrival:  # Rules between pods reach across pools.
            self.note_room_everywhere()
        for name in names:
            if (node := self._nodes.get(name)) is not None:
                self.room_counters[self.pool_of(node)] = self.counter

    def _charge(self, nodes: Sequence[str], shapes: Sequence[Shape], sign: int) -> list[int]:
        if not self._laid_out:
            return []
        rows, columns = [], []
        distinct: dict[Shape, int] = {}
        for name, shape in zip(nodes, shapes, strict=True):
            row = self._rows.get(name)
            if row is None:
                continue
            rows.append(row)
            columns.append(distinct.setdefault(shape, len(distinct)))
            rules = shape.rules
            counts = self._by_rules.get(rules)
            if counts is None:
                counts = self._by_rules[rules] = {}
                if rules.pod_affinity or rules.pod_anti_affinity or rules.preferred_pods:
                    self._choosy[rules] = counts
            counts[row] = count = counts.get(row, 0) + sign
            if not count:
                del counts[row]
                if not counts:
                    del self._by_rules[rules]
                    self._choosy.pop(rules, None)
        # A resource that no node lists needs no column: a node that brings one causes a new layout.
        requests, _ = request_matrix(list(distinct), self._resources)
        amounts = sign * np.minimum(requests, _MAX_AMOUNT)[:, columns]
        indexes = np.array(rows, dtype=np.int64)
        for used, amount in zip(self._used, amounts, strict=True):
            np.add.at(used, indexes, amount)
        return rows

    def _lay_out(self) -> None:
        if self._laid_out:
            return
        nodes = list(self._nodes.values())
        listed = {resource for node in nodes for resource in node.capacity}
        self._resources = (CPU, MEMORY, PODS, *sorted(listed - {CPU, MEMORY, PODS}))
        columns = [[min(node.capacity.get(name, 0), _MAX_AMOUNT) for node in nodes] for name in self._resources]
        self._capacity = np.array(columns, dtype=np.int64)
        self._used = np.zeros_like(self._capacity)
        self._last_used = np.append(self._last_used, np.nan)[[self._rows.get(name, -1) for name in self._nodes]]
        self._rows = {name: row for row, name in enumerate(self._nodes)}
        self._catalog = None
        self._by_rules, self._choosy = {}, {}
        self._laid_out = True
        residents = self._residents.values()
        self._charge([node for node, _ in residents], [shape for _, shape in residents], 1)
