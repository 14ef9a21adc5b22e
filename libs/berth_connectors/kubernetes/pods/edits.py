"""Finds out what the cluster has changed in a pod, as far as placement cares."""

from typing import Any

import msgspec
from msgspec.structs import replace

from berth_connectors.kubernetes.client.objects import CLUSTER_LABEL, Part
from berth_connectors.kubernetes.gpus.sharer_pod import on_gpu_nodes, with_share
from berth_connectors.kubernetes.pods.admission import larger_amounts
from berth_core.jobspec.foreign_pods import admitted_rules, resident_shape
from berth_core.jobspec.pod_spec.requests import pod_requests
from berth_core.model import GPU, Requirement, Shape, Toleration

_BINDING_RULES = ("node_selector", "host_ports", "pod_affinity", "pod_anti_affinity", "spread")
_ABSENT = msgspec.Raw(b"null")
# Every pod gets these, so that it outlasts a short outage. Berth places nothing on such nodes.
_USUAL_TOLERATIONS = frozenset(
    Toleration(f"node.kubernetes.io/{state}", "Exists", "", "NoExecute") for state in ("not-ready", "unreachable")
)


class _Container(Part, frozen=True):
    name: str = ""
    resources: msgspec.Raw = _ABSENT
    ports: msgspec.Raw = _ABSENT
    restart_policy: str = ""


class _Spec(Part, frozen=True):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resources: msgspec.Raw = _ABSENT
    overhead: msgspec.Raw = _ABSENT
    node_selector: msgspec.Raw = _ABSENT
    tolerations: msgspec.Raw = _ABSENT
    affinity: msgspec.Raw = _ABSENT
    topology_spread_constraints: msgspec.Raw = _ABSENT
    host_network: bool = False


class _Metadata(Part, frozen=True):
    labels: msgspec.Raw = _ABSENT


class _Pod(Part, frozen=True):
    metadata: _Metadata
    spec: _Spec


_decode = msgspec.json.Decoder(_Pod).decode


def fingerprint(pod: bytes) -> bytes:
    """Return, far faster than `admitted_shape`, a value that is equal for pods with equal shapes."""
    return msgspec.json.encode(_decode(pod))


def admitted_shape(reserved: Shape, sent: bytes, created: bytes, pinned_to: str | None) -> Shape:
    """Return the reserved shape with the created pod's requests, and with each rule that admission has edited."""
    pod = _without_mark(created)
    before, after = admitted_rules(_without_mark(sent), reserved.rules), admitted_rules(pod, reserved.rules)
    usual = _USUAL_TOLERATIONS.difference(before.tolerations)
    after = replace(after, tolerations=tuple(each for each in after.tolerations if each not in usual))
    edits = {
        field: getattr(after, field)
        for field in (*_BINDING_RULES, "labels", "required_nodes", "tolerations")
        if getattr(after, field) != getattr(before, field)
        and set(getattr(after, field) or ()) != set(getattr(reserved.rules, field) or ())
    }
    if pinned_to and edits.get("required_nodes"):
        pin = Requirement("metadata.name", "In", (pinned_to,))
        terms = [replace(term, names=tuple(n for n in term.names if n != pin)) for term in edits["required_nodes"]]
        edits["required_nodes"] = tuple(terms) if all(term.labels or term.names for term in terms) else None
    requests = with_share(pod_requests(pod["spec"]), reserved)
    return replace(reserved, requests=requests, rules=replace(reserved.rules, **edits))


def as_submitted(edited: Shape, pod: bytes) -> Shape:
    """Undo what may have opened nodes to other pods of a shape, since admission need not do the same for this one."""
    own = admitted_rules(msgspec.json.decode(pod), edited.rules)
    rules = replace(
        edited.rules, tolerations=own.tolerations, node_selector=own.node_selector, required_nodes=own.required_nodes
    )
    return on_gpu_nodes(replace(edited, rules=rules))


def differs_only_in_more_tolerations(actual: Shape, reserved: Shape) -> bool:
    same_otherwise = replace(actual, rules=replace(actual.rules, tolerations=reserved.rules.tolerations)) == reserved
    return same_otherwise and set(actual.rules.tolerations) >= set(reserved.rules.tolerations)


def needs_more(actual: Shape, reserved: Shape) -> bool:
    """Say whether a node that was checked for `reserved` might not do for `actual`. Labels are left to the caller."""
    return (
        larger_amounts(actual.requests, reserved.requests) != reserved.requests
        or actual.rules.required_nodes not in (None, reserved.rules.required_nodes)
        or not set(actual.rules.tolerations) >= set(reserved.rules.tolerations)
        or any(set(getattr(actual.rules, field)) - set(getattr(reserved.rules, field)) for field in _BINDING_RULES)
    )


def requests_gpus(pod: bytes) -> bool:
    return GPU in dict(pod_requests(msgspec.json.decode(pod)["spec"]))


def current_shape(known: Shape, raw: bytes | msgspec.Raw) -> Shape:
    """Return a run's shape with what can change in a live pod: its size, its labels, and whether it is ending."""
    live = resident_shape(_without_mark(raw))
    rules = replace(known.rules, labels=live.rules.labels, terminating=live.rules.terminating)
    return replace(known, requests=with_share(live.requests, known), rules=rules)


def _without_mark(raw: bytes | msgspec.Raw) -> dict[str, Any]:
    pod: dict[str, Any] = msgspec.json.decode(raw)
    pod["metadata"].get("labels", {}).pop(CLUSTER_LABEL, None)
    return pod
