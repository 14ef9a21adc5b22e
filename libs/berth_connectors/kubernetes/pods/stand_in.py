"""Makes a pod from a shape, for a dry run. An agent gets a job's own pod only with a reservation."""

from typing import Any

import msgspec
from msgspec.structs import replace

from berth_connectors.interface import Launch, RunTemplate
from berth_core.jobspec.known_fields import REQUIRED
from berth_core.model import GPU_SHARE, PODS, Selector, Shape
from berth_core.syntax.quantities import format_amount

# What the strictest Pod Security level asks for.
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
_LEFT_OUT = ("host_ports", "pod_affinity", "pod_anti_affinity", "spread")


def stand_in(shape: Shape) -> Launch:
    rules = shape.rules
    amounts = {name: format_amount(name, amount) for name, amount in shape.requests if name not in (PODS, GPU_SHARE)}
    container = {"name": "main", "image": "pause", "resources": {"limits": amounts}, "securityContext": _RESTRICTED}
    spec: dict[str, Any] = {
        "containers": [container],
        "nodeSelector": {each.key: each.values[0] for each in rules.node_selector},
        "tolerations": [msgspec.structs.asdict(each) for each in rules.tolerations],
    }
    if rules.runtime_class:
        spec["runtimeClassName"] = rules.runtime_class
    if rules.required_nodes:
        terms = [
            {"matchExpressions": _expressions(term.labels), "matchFields": _expressions(term.names)}
            for term in rules.required_nodes
        ]
        spec["affinity"] = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    pod = msgspec.json.encode({"metadata": {"labels": dict(rules.labels)}, "spec": spec})
    return Launch("preview", 0, "berth", "", RunTemplate(shape, pod, rules.user))


def with_own_rules(previewed: Shape, shape: Shape) -> Shape:
    """Put back the rules that a stand-in does not carry."""
    merged: dict[str, Any] = {
        field: tuple(dict.fromkeys(getattr(shape.rules, field) + getattr(previewed.rules, field)))
        for field in _LEFT_OUT
    }
    return replace(shape, requests=previewed.requests, rules=replace(previewed.rules, **merged))


def _expressions(selector: Selector) -> list[dict[str, Any]]:
    return [msgspec.structs.asdict(each) for each in selector]
