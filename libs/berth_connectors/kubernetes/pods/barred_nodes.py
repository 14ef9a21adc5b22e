"""Keeps a pod that waits for a new node off some present ones, in words that the cluster's autoscaler accepts.

Karpenter ignores a pod that has `matchFields` or selects by host name, so under it the nodes get a label of Berth's.
Elsewhere they must not: the Cluster Autoscaler expects a new node to have every label of a present one but that name.
"""

import asyncio
import hashlib
import logging
from collections.abc import Sequence

import msgspec

from berth_connectors.interface import Launch
from berth_connectors.kubernetes.cache.nodes import NodeMirror
from berth_connectors.kubernetes.client.api import MERGE_PATCH, Api
from berth_connectors.kubernetes.client.objects import MARK_PREFIX
from berth_core.errors import UnavailableError
from berth_core.model import NodeTerm, Requirement
from berth_core.syntax.node_files import HOSTNAME_LABEL

log = logging.getLogger(__name__)

_NODE_ID = MARK_PREFIX + "node-id"
_KARPENTER_LABEL = "karpenter.sh/nodepool"


class BarredNodes:
    def __init__(self, api: Api, nodes: NodeMirror) -> None:
        self._api = api
        self._nodes = nodes
        self._has_warned = False

    def has_karpenter(self) -> bool:
        return any(_KARPENTER_LABEL in node.labels for node in self._nodes.nodes.values())

    async def by_label(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        """Return the launches with labels in place of the names that their node terms rule out."""
        terms = {term for launch in launches for term in launch.node_terms if term.names}
        if not terms:
            return launches
        names = sorted({name for term in terms for each in term.names for name in each.values})
        under_karpenter = self.has_karpenter()
        found = await asyncio.gather(*(self._label(name, under_karpenter) for name in names))
        labels = dict(zip(names, found, strict=True))
        written = {term: _rewritten(term, labels) for term in terms}
        return [each._replace(node_terms=tuple(written.get(t, t) for t in each.node_terms)) for each in launches]

    async def _label(self, name: str, under_karpenter: bool) -> tuple[str, str] | None:
        labels = node.labels if (node := self._nodes.nodes.get(name)) else {}
        node_id = hashlib.sha256(name.encode()).hexdigest()[:16]  # A name can be too long for a label.
        if under_karpenter and (labels.get(_NODE_ID) == node_id or await self._give_id(name, node_id)):
            return _NODE_ID, node_id
        return (HOSTNAME_LABEL, labels[HOSTNAME_LABEL]) if HOSTNAME_LABEL in labels else None

    async def _give_id(self, name: str, node_id: str) -> bool:
        patch = msgspec.json.encode({"metadata": {"labels": {_NODE_ID: node_id}}})
        try:
            reply = await self._api.call("PATCH", f"/api/v1/nodes/{name}", patch, content_type=MERGE_PATCH)
            if not reply.ok and reply.status != 404:
                raise reply.error()
        except UnavailableError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "Karpenter may add no node for a job, since the node %s cannot be labelled: %s", name, error
                )
            return False
        return True


def _rewritten(term: NodeTerm, labels: dict[str, tuple[str, str] | None]) -> NodeTerm:
    values: dict[str, list[str]] = {}
    unlabelled = []  # A kubelet gives every node a host name, but someone may have removed it.
    for barred in term.names:
        if label := labels[barred.values[0]]:
            values.setdefault(label[0], []).append(label[1])
        else:
            unlabelled.append(barred)
    bars = (Requirement(key, "NotIn", tuple(each)) for key, each in values.items())
    return NodeTerm((*term.labels, *bars), tuple(unlabelled))
