"""Clusters, nodes and their GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Cluster:
    name: str
    connector: str | None
    labels: Mapping[str, str]
    ready: bool
    message: str
    node_count: int
    run_count: int
    reservation_count: int
    conflict_count: int
    cordoned: bool
    total_capacity: Mapping[str, int]  # With the room to grow.
    capacity: Mapping[str, int]  # Of its current nodes.
    used: Mapping[str, int]
    allocatable: Mapping[str, int]
    largest_room: Mapping[str, int]  # On one node.
    invitation: str | None = None  # If it dials out: "invited", "expired", "joined" or "revoked".
    free: Mapping[str, int] = field(default_factory=dict)  # On the nodes that take jobs.
    stranded_gpus: int | None = None  # None if its agent does not say.
    held_node_count: int = 0


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One device of a node."""

    id: str | None  # Its number or UUID, if the cluster knows it.
    state: str  # "free", "whole" or "shared".
    used_thousandths: int


@dataclass(frozen=True, kw_only=True)
class Node:
    cluster: str
    name: str
    pool: str
    labels: Mapping[str, str]
    taints: tuple[str, ...]
    cordoned: bool
    capacity: Mapping[str, int]
    used: Mapping[str, int]
    problem: str | None = None  # Why it takes no jobs, a cordon aside, such as "out of contact".
    gpus: tuple[Gpu, ...] = ()
    free: Mapping[str, int] = field(default_factory=dict)
    stranded_gpus: int | None = None  # None if its agent does not say.
    stranded_by: str | None = None  # "cpu" or "memory".
    room_held: bool = False


@dataclass(frozen=True, kw_only=True)
class NodeList:
    nodes: tuple[Node, ...]
    unreachable_clusters: tuple[str, ...]  # Their nodes are missing.
