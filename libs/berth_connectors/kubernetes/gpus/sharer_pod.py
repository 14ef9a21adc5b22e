"""Makes a pod a sharer: it requests no GPU, and none of its containers can start until a ConfigMap names its device."""

from typing import Any

import msgspec
from msgspec.structs import replace

from berth_connectors.interface import SHARE_VARIABLE, Launch
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.client.objects import Pod
from berth_core.jobspec.exported import FACT_MARK_PREFIX, GPU_MAP_PREFIX
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, Ability, Amounts, Shape, Toleration
from berth_core.syntax.quantities import format_amount

DEVICE_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_SHARE_MARK = FACT_MARK_PREFIX + SHARE_VARIABLE
# Admission gives it to a pod that requests a GPU, which a sharer does not.
_GPU_TAINT = Toleration(GPU, "Exists", "", "NoSchedule")


def share_of(shape: Shape) -> int:
    return dict(shape.requests).get(GPU_SHARE, 0) if Ability.GPU_SHARES in shape.rules.needs else 0


def with_share(requests: Amounts, shape: Shape) -> Amounts:
    """Add the shape's share to what a pod requests, which never shows it."""
    if not (share := share_of(shape)):
        return requests
    return tuple(sorted([*(each for each in requests if each[0] not in (GPU, GPU_SHARE)), (GPU_SHARE, share)]))


def on_gpu_nodes(shape: Shape) -> Shape:
    """Let a share go where a whole GPU may."""
    if not share_of(shape) or _GPU_TAINT in shape.rules.tolerations:
        return shape
    return replace(shape, rules=replace(shape.rules, tolerations=(*shape.rules.tolerations, _GPU_TAINT)))


def slot_of(pod: Pod) -> int:
    mark = pod.metadata.annotations.get(objects.GPU_SLOT, "")
    return int(mark) if mark.isdecimal() and len(mark) <= 9 else NO_SLOT


def as_sharer(spec: dict[str, Any], launch: Launch, reservation: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a copy of the spec, and the pod's marks."""
    config_map = GPU_MAP_PREFIX + launch.key
    variables = [
        {"name": DEVICE_VARIABLE, "valueFrom": {"configMapKeyRef": {"name": config_map, "key": DEVICE_VARIABLE}}},
        {"name": SHARE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{_SHARE_MARK}']"}}},
    ]

    def told(container: dict[str, Any]) -> dict[str, Any]:
        # `env` overrides `envFrom` and the image, which for CUDA says "all".
        own = [each for each in container.get("env") or () if each.get("name") not in (DEVICE_VARIABLE, SHARE_VARIABLE)]
        return container | {"env": [*variables, *own]}

    edits = {kind: list(map(told, spec[kind])) for kind in ("initContainers", "containers") if spec.get(kind)}
    toleration = {key: value for key, value in msgspec.structs.asdict(_GPU_TAINT).items() if value}
    edits["tolerations"] = [*(each for each in spec.get("tolerations") or () if each != toleration), toleration]
    marks = {
        _SHARE_MARK: format_amount(GPU_SHARE, share_of(launch.template.shape)),
        objects.GPU_SLOT: str(launch.gpu_slot),
        objects.GPU_RESERVATION: reservation,
        objects.GPU_MAP: config_map,
    }
    return spec | edits, marks


def device_map(pod: Pod, device: str) -> bytes:
    """The cluster removes it with the pod."""
    owner = {"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid}
    metadata = {"name": pod.metadata.annotations.get(objects.GPU_MAP), "ownerReferences": [owner]}
    return msgspec.json.encode({"metadata": metadata, "immutable": True, "data": {DEVICE_VARIABLE: device}})
