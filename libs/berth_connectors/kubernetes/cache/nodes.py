"""Mirrors the cluster's nodes."""

from collections.abc import Sequence

import msgspec

from berth_connectors.interface import ClusterEvents
from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.informer import list_all
from berth_connectors.kubernetes.client.objects import Condition, Part
from berth_core.model import NOT_READY, Ability, Node, Taint
from berth_core.syntax.quantities import parse_thousandths, to_amount


class _Metadata(Part, frozen=True):
    name: str
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class _Taint(Part, frozen=True):
    key: str
    effect: str
    value: str = ""


class _Spec(Part, frozen=True):
    taints: tuple[_Taint, ...] = ()
    unschedulable: bool = False


class _Status(Part, frozen=True):
    allocatable: dict[str, str] = msgspec.field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()


class _Node(Part, frozen=True):
    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


_decode = msgspec.json.Decoder(_Node).decode


class NodeMirror:
    def __init__(self, events: ClusterEvents, abilities: frozenset[Ability]) -> None:
        self.nodes: dict[str, Node] = {}
        self._events = events
        self._abilities = abilities

    async def ask(self, api: Api, name: str) -> Node | None:
        """Read a node past every cache. The watch can be dead for a while before that shows."""
        found, _ = await list_all(api, "/api/v1/nodes", fieldSelector=f"metadata.name={name}")
        return self._read(found[0]) if found else None

    def is_lost(self, name: str) -> bool:
        return name not in self.nodes or bool(self.nodes[name].trouble)

    async def replace(self, objects: Sequence[msgspec.Raw]) -> None:
        self._update(dict.fromkeys(self.nodes) | {node.name: node for node in map(self._read, objects)})

    def apply(self, changes: Sequence[tuple[msgspec.Raw, bool]]) -> None:
        read = [(self._read(raw), deleted) for raw, deleted in changes]
        self._update({node.name: None if deleted else node for node, deleted in read})

    def _update(self, latest: dict[str, Node | None]) -> None:
        removed = [name for name, node in latest.items() if node is None and name in self.nodes]
        for name in removed:
            del self.nodes[name]
        changed = {name: node for name, node in latest.items() if node and node != self.nodes.get(name)}
        self.nodes.update(changed)
        if removed:
            self._events.nodes_removed(removed)
        if changed:
            self._events.nodes_changed(list(changed.values()))

    def _read(self, raw: msgspec.Raw) -> Node:
        node = _decode(raw)
        unready = any(each.type == "Ready" and each.status != "True" for each in node.status.conditions)
        return Node(
            node.metadata.name,
            {name: to_amount(name, parse_thousandths(name, text)) for name, text in node.status.allocatable.items()},
            node.metadata.labels,
            tuple(Taint(taint.key, taint.value, taint.effect) for taint in node.spec.taints),
            node.spec.unschedulable,
            self._abilities,
            trouble=f"are {NOT_READY}" if unready else "",
        )
