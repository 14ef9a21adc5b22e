"""What an agent tells of its cluster for a forecast. It travels as JSON, so a new field needs a default."""

from collections.abc import Mapping

import msgspec

from berth_core.model import Node, NodeTerm, Shape


class ClusterState(msgspec.Struct, omit_defaults=True):
    default_pool: str = ""
    labels: Mapping[str, str] = {}
    nodes: list[Node] = []
    # What holds room there but is no run of the pool: each shape, with a node for each such pod.
    foreign_pods: list[tuple[Shape, list[str]]] = []
    # By their place in the request, the shapes that the cluster changes, or with None turns away.
    admitted: dict[int, Shape | None] = {}
    namespaces: Mapping[str, Mapping[str, str]] = {}
    volumes: list[tuple[tuple[str, str], tuple[NodeTerm, ...]]] = []
    growth: list[Mapping[str, int]] = []  # The sizes of the nodes that its own autoscaler can still add.
    takes_offers: bool = False
    capped: list[str] = []  # The resources of which it states less than its nodes have.
    foreign_slots: list[int] = []  # One for each node in `foreign_pods`, if any run there shares a GPU.
    gpu_slots: dict[str, int] = {}  # Of the pool's runs that share a GPU, by uid.
