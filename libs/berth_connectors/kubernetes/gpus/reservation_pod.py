"""The pod that holds one GPU for its sharers, and what its state means for them."""

import re

import msgspec

from berth_connectors.interface import Launch
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.gpus.sharer_pod import DEVICE_VARIABLE
from berth_core.jobspec.exported import GPU_MAP_PREFIX
from berth_core.model import CPU, GPU, MEMORY

CONTAINER = "hold"
# It ignores SIGTERM, so when someone deletes it, the device stays held for so long while its sharers are stopped.
_GRACE_SECONDS = 45
_SCRIPT = f"trap '' TERM; echo \"device ${DEVICE_VARIABLE}\"; while sleep 86400; do :; done"
_REPORT = re.compile(r"^device (.*)\n", re.MULTILINE)
_ONE_DEVICE = re.compile(r"(GPU|MIG)-[\w/-]+|\d+", re.ASCII)
_RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# It requests nothing else, and says so, since a quota wants it said.
_RESOURCES = {"requests": {CPU: "0", MEMORY: "0"}, "limits": {CPU: "1", MEMORY: "128Mi", GPU: "1"}}


def reservation_name(launch: Launch) -> str:
    return f"{GPU_MAP_PREFIX}{launch.key}-held"  # A job's pod ends in its key, so none has this name.


def reservation_body(launch: Launch, cluster: str, image: str) -> bytes:
    name = reservation_name(launch)
    marks = {objects.RESERVATION_NAME: name, objects.NODE: launch.node, objects.GPU_SLOT: str(launch.gpu_slot)}
    container = {"name": CONTAINER, "image": image, "command": ["sh", "-c", _SCRIPT]}
    spec = {
        "containers": [container | {"resources": _RESOURCES, "securityContext": _RESTRICTED}],
        "schedulerName": objects.NO_SCHEDULER,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "tolerations": [{"operator": "Exists"}],  # It must outlast any sharer.
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    annotations = marks | objects.NOT_TO_BE_EVICTED
    metadata = {"name": name, "labels": {objects.CLUSTER_LABEL: cluster}, "annotations": annotations}
    return msgspec.json.encode({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def is_reservation(pod: Pod, cluster: str) -> bool:
    metadata = pod.metadata
    return (
        metadata.annotations.get(objects.RESERVATION_NAME) == metadata.name
        and metadata.labels.get(objects.CLUSTER_LABEL) == cluster
    )


def reported(log: bytes) -> str | None:
    found = _REPORT.search(log.decode(errors="replace"))
    return found[1] if found else None


def is_one_device(value: str) -> bool:
    return bool(_ONE_DEVICE.fullmatch(value))


def how_it_was_lost(pod: Pod) -> str:
    """Return a clause if the pod has let go of its device, or is about to."""
    if pod.is_terminal and pod.status.reason:
        return f"was ended by its kubelet ({pod.status.reason}: {pod.status.message})"
    disruption = pod.condition("DisruptionTarget", "True")
    if disruption and (pod.is_terminal or pod.metadata.deletion_timestamp):
        return f"was evicted ({disruption.message or disruption.reason})"
    if pod.metadata.deletion_timestamp:
        return "was deleted"
    ends = [end.message or end.reason for each in pod.container_statuses if (end := each.state.terminated)]
    return f"has ended ({'; '.join(ends) or pod.status.phase})" if ends or pod.is_terminal else ""


def why_it_waits(pod: Pod) -> str:
    waits = (each.state.waiting for each in pod.container_statuses)
    return next((f"{each.reason}: {each.message}" for each in waits if each and each.message), "")
