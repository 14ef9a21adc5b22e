"""Mirrors the labels of the cluster's namespaces, which rules between pods can select by."""

from collections.abc import Sequence

import msgspec

from berth_connectors.interface import ClusterEvents
from berth_connectors.kubernetes.client.objects import Metadata, Part


class Namespace(Part, frozen=True):
    metadata: Metadata


decode_namespace = msgspec.json.Decoder(Namespace).decode


class NamespaceMirror:
    def __init__(self, events: ClusterEvents) -> None:
        self._events = events
        self._labels: dict[str, dict[str, str]] = {}

    async def replace(self, objects: Sequence[msgspec.Raw]) -> None:
        self._tell({each.metadata.name: each.metadata.labels for each in map(decode_namespace, objects)})

    def apply(self, changes: Sequence[tuple[msgspec.Raw, bool]]) -> None:
        labels = dict(self._labels)
        for raw, deleted in changes:
            metadata = decode_namespace(raw).metadata
            labels[metadata.name] = metadata.labels
            if deleted:
                del labels[metadata.name]
        self._tell(labels)

    def _tell(self, labels: dict[str, dict[str, str]]) -> None:
        if labels != self._labels:
            self._labels = labels
            self._events.namespaces_changed(labels)
