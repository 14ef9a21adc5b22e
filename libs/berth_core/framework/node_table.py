"""Nodes as columns, which is how every plugin sees them."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from berth_core.framework.lending import Lending
from berth_core.model import Hold, Node, NodeTerm, Rules

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
T = TypeVar("T", bound=Hashable)
D = TypeVar("D")


class Column(NamedTuple):
    """One attribute of every node: its distinct values, and each node's index among them."""

    values: list[Any]
    codes: Ints

    def map(self, function: Callable[[Any], object], dtype: DTypeLike = np.bool_) -> NDArray[Any]:
        """Return `function` of each node's value, calling it once for each distinct value."""
        return np.array([function(value) for value in self.values], dtype=dtype)[self.codes]


class Catalog:
    """What is fixed about some nodes. A change to any of them makes a new catalog, and so drops what was cached."""

    def __init__(self, nodes: Sequence[Node], default_pool: str = "") -> None:
        self.nodes = nodes
        self.default_pool = default_pool  # The pool of a node that has no pool label.
        self._columns: dict[Hashable, Column] = {}
        self._derived: dict[Hashable, Any] = {}

    @functools.cached_property
    def names(self) -> NDArray[np.object_]:
        return np.array([node.name for node in self.nodes], dtype=object)

    def column(self, key: Hashable, read: Callable[[Node], Hashable]) -> Column:
        """Return `read` of every node, cached under `key`."""
        column = self._columns.get(key)
        if column is None:
            if len(self._columns) >= 256:  # Users choose label keys, so there is no end to them.
                self._columns.clear()
            seen: dict[Hashable, int] = {}
            codes = [seen.setdefault(read(node), len(seen)) for node in self.nodes]
            column = self._columns[key] = Column(list(seen), np.array(codes, dtype=np.int64))
        return column

    def derive(self, key: Hashable, make: Callable[[], D]) -> D:
        """Return what `make` works out from these nodes alone, cached under `key`."""
        found: D | None = self._derived.get(key)
        if found is None:
            if len(self._derived) >= 256:
                self._derived.clear()
            found = self._derived[key] = make()
        return found


class Needs(NamedTuple):
    """What some holds ask of each node."""

    amounts: Ints  # Shape (resources, nodes), with no shares of GPUs.
    shares: Ints  # Shape (turns, nodes): each node's held shares, oldest first, and then zeros.

    def on(self, columns: Ints) -> "Needs":
        return Needs(self.amounts[:, columns], self.shares[:, columns])


class Kept(NamedTuple):
    """The holds that count in a view, each with its node's index."""

    amounts: Ints  # Shape (resources, nodes). What the view hides, which on shared GPUs depends on its room.
    needs: Needs
    holds: Sequence[tuple[int, Hold]]
    choosy: Sequence[tuple[int, Hold]]  # Those with host ports, pod anti-affinity or host constraints.
    lending: Lending | None = None
    start_in: Mapping[int, float] = {}  # By holder that lends, in seconds. Infinity if it has no start time.


@dataclass(frozen=True, slots=True)
class Nodes:
    """Some nodes of one cluster at one moment. Read it, and never write to it."""

    cluster: str
    catalog: Catalog
    resources: tuple[str, ...]
    capacity: Ints  # Shape (resources, nodes).
    free: Ints  # Shape (resources, nodes). Less what is kept for other jobs, so it can be negative.
    idle_seconds: Floats  # Since each node last got a job.
    # For the rules of each pod that holds room: how many such pods each node has, by index. Empty in Decision.
    residents: Mapping[Rules, Mapping[int, int]] = field(default_factory=dict)
    # Those of the residents that have pod affinity or anti-affinity of their own, or a hard ExclusiveHost.
    choosy: Mapping[Rules, Mapping[int, int]] = field(default_factory=dict)
    namespaces: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # Their labels.
    # By a job's rules, the names of the nodes to which the cluster's own scheduler lately did not bind such a job.
    unbound: Mapping[Rules, Set[str]] = field(default_factory=dict)
    kept: Kept | None = None
    # By the namespace and name of a bound claim, the node affinity of its volume, if that has any.
    volumes: Mapping[tuple[str, str], tuple[NodeTerm, ...]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.catalog.nodes)

    @property
    def lending(self) -> Lending | None:
        return None if self.kept is None else self.kept.lending

    def label(self, key: str) -> Column:
        """Return a label of every node, with None where a node lacks it."""
        return self.catalog.column(("label", key), lambda node: node.labels.get(key))

    def attribute(self, name: str) -> Column:
        """Return `name`, `taints`, `cordoned`, `abilities` or `users` of every node."""
        return self.catalog.column(name, lambda node: getattr(node, name))
