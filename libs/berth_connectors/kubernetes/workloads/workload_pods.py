"""Reads pods that are not Berth's runs: whether Berth places them, and whether it may move them."""

from typing import Any

from berth_connectors.kubernetes.client.objects import POD_NAME, Owner, Pod
from berth_connectors.workloads import FixedPod, WorkloadPod
from berth_core.jobspec.foreign_pods import admitted_rules, resident_shape
from berth_core.jobspec.pod_spec.prerequisites import claims
from berth_core.model import POOL_LABEL, Rules, Shape

SCHEDULER = "berth"
_MOVABLE = "berth/movable"
# Controllers that replace an evicted pod, and count that as no failure.
_REPLACING = ("ReplicaSet", "StatefulSet", "ReplicationController")
_CLAIMS = (
    "it has a volume claim, a disk or a resource claim, and Berth cannot judge which nodes those reach; "
    "remove schedulerName to leave the pod to the cluster's scheduler"
)


def takes_part(pod: Pod) -> bool:
    """A run, of this Berth or another, is started by its commit alone, whatever scheduler admission gave it."""
    return pod.spec.scheduler_name == SCHEDULER and pod.metadata.annotations.get(POD_NAME) != pod.metadata.name


def read_workload_pod(pod: Pod, whole: dict[str, Any], default_pool: str) -> WorkloadPod:
    metadata, owner, resident = pod.metadata, _controller(pod), resident_shape(whole)
    rules = Rules(pool=metadata.annotations.get(POOL_LABEL, default_pool), namespace=metadata.namespace)
    obstacle = _CLAIMS if claims(whole["spec"]) else ""
    lineage = owner.uid if owner else metadata.uid
    return WorkloadPod(
        metadata.uid,
        f"{metadata.namespace}/{metadata.name}",
        _workload(pod, owner),
        f"{lineage}/{metadata.name}" if owner and owner.kind == "StatefulSet" else lineage,
        pod.spec.node_name,
        Shape(resident.requests, admitted_rules(whole, rules)),
        ready=pod.condition("Ready", "True") is not None,
        leaving=metadata.deletion_timestamp is not None,
        fixed=_why_fixed(pod, owner) or obstacle,
        obstacle=obstacle,
        priority=whole["spec"].get("priority") or 0,
    )


def read_fixed_pod(pod: Pod) -> FixedPod:
    metadata, owner = pod.metadata, _controller(pod)
    name = f"{metadata.namespace}/{metadata.name}"
    return FixedPod(
        metadata.uid, name, pod.spec.node_name, _why_fixed(pod, owner) or _CLAIMS, part_of_node=_is_part_of_node(owner)
    )


def _controller(pod: Pod) -> Owner | None:
    return next((owner for owner in pod.metadata.owner_references if owner.controller), None)


def _is_part_of_node(owner: Owner | None) -> bool:
    return owner is not None and owner.kind in ("DaemonSet", "Node")


def _workload(pod: Pod, owner: Owner | None) -> str:
    metadata = pod.metadata
    if owner is None:
        return f"Pod {metadata.namespace}/{metadata.name}"
    revision = f"-{metadata.labels.get('pod-template-hash')}"
    if owner.kind == "ReplicaSet" and owner.name.endswith(revision):
        return f"Deployment {metadata.namespace}/{owner.name.removesuffix(revision)}"
    return f"{owner.kind} {metadata.namespace}/{owner.name}"


def _why_fixed(pod: Pod, owner: Owner | None) -> str:
    if _is_part_of_node(owner):
        return "it belongs to its node, as a DaemonSet's pod or a static one"
    if pod.metadata.annotations.get(POD_NAME) == pod.metadata.name:
        return "it is the job of another Berth"
    if pod.spec.scheduler_name != SCHEDULER:
        return f'its scheduler is "{pod.spec.scheduler_name}"; set schedulerName: {SCHEDULER} to let Berth move it'
    if owner is None:
        return "it has no controller, so nothing would replace it"
    if owner.kind not in _REPLACING:
        return f"its controller is a {owner.kind}, which may not replace an evicted pod"
    if pod.metadata.annotations.get(_MOVABLE, "true") != "true":
        return f'its annotation {_MOVABLE} is not "true"'
    return ""
