"""Mirrors which nodes can reach the volume of each bound claim."""

from collections.abc import Sequence
from typing import Any

import msgspec

from berth_connectors.interface import ClusterEvents
from berth_connectors.kubernetes.client.objects import Metadata, Part
from berth_core.jobspec.foreign_pods import node_term
from berth_core.model import NodeTerm


class _Claim(Part, frozen=True):
    namespace: str = ""
    name: str = ""


class _Selector(Part, frozen=True):
    node_selector_terms: tuple[dict[str, Any], ...] = ()


class _Affinity(Part, frozen=True):
    required: _Selector = _Selector()


class _Spec(Part, frozen=True):
    claim_ref: _Claim = _Claim()
    node_affinity: _Affinity = _Affinity()


class _Status(Part, frozen=True):
    phase: str = ""


class _Volume(Part, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


_decode = msgspec.json.Decoder(_Volume).decode


class VolumeMirror:
    """A bound volume names its claim, so the claims themselves need not be read."""

    def __init__(self, events: ClusterEvents) -> None:
        self._events = events
        self._confined: dict[str, tuple[tuple[str, str], tuple[NodeTerm, ...]]] = {}  # By the volume's name.

    async def replace(self, objects: Sequence[msgspec.Raw]) -> None:
        self._take([(raw, False) for raw in objects], anew=True)

    def apply(self, changes: Sequence[tuple[msgspec.Raw, bool]]) -> None:
        self._take(changes, anew=False)

    def _take(self, changes: Sequence[tuple[msgspec.Raw, bool]], *, anew: bool) -> None:
        confined = {} if anew else dict(self._confined)
        for raw, deleted in changes:
            volume = _decode(raw)
            claim = volume.spec.claim_ref
            terms = tuple(map(node_term, volume.spec.node_affinity.required.node_selector_terms))
            # A released volume still names its claim, whose name a new claim may have by now.
            if terms and volume.status.phase == "Bound" and not deleted:
                confined[volume.metadata.name] = (claim.namespace, claim.name), terms
            else:
                confined.pop(volume.metadata.name, None)
        if confined != self._confined:
            self._confined = confined
            self._events.volumes_changed(dict(confined.values()))
