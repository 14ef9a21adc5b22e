"""Finds what a pod needs that only a Kubernetes cluster's own scheduler can see to."""

from berth_core.jobspec.fields import Fields
from berth_core.model import VOLUME_CLAIM

# Volumes whose zone, attach limits or exclusive use only the cluster's scheduler checks.
_SCHEDULED_VOLUMES = (
    *(VOLUME_CLAIM, "ephemeral", "awsElasticBlockStore", "azureDisk"),
    *("cinder", "gcePersistentDisk", "iscsi", "rbd"),
)


def read_prerequisites(spec: Fields) -> tuple[tuple[str, str], ...]:
    """Return the kind and name of each. What is malformed is left for the cluster to refuse."""
    gates = [("schedulingGates", str(gate.get("name"))) for gate in _entries(spec, "schedulingGates")]
    return tuple(sorted({*claims(spec), *gates}))


def claims(spec: Fields) -> list[tuple[str, str]]:
    """Even a bound claim counts: only the cluster's scheduler checks that its volume can be attached."""
    found = [("resourceClaims", str(claim.get("name"))) for claim in _entries(spec, "resourceClaims")]
    for volume in _entries(spec, "volumes"):
        for kind in _SCHEDULED_VOLUMES:
            if source := volume.get(kind):
                claim = source.get("claimName") if isinstance(source, dict) else None
                found.append((kind, str(claim or volume.get("name"))))
    return found


def _entries(spec: Fields, key: str) -> list[Fields]:
    listed = spec.get(key)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
