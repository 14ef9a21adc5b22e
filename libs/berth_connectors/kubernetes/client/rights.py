"""Asks the API server which of the rights that an agent needs it lacks. A review stores nothing."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from berth_connectors.kubernetes.client.api import Api
from berth_runtime.doctor.report import Check, fault, fine, warning

EXEC_REMEDY = "An operator can bind the role berth-agent-exec of deploy/kubernetes/agent/exec.yaml there."


class Right(NamedTuple):
    verb: str
    resource: str
    group: str = ""
    only_for: str = ""  # Empty if every job needs it.


_VIEW = [
    *(Right(verb, resource) for resource in ("namespaces", "nodes", "pods") for verb in ("list", "watch")),
    Right("list", "poddisruptionbudgets", "policy", only_for="moves"),
    *(Right(verb, "persistentvolumes", only_for="jobs with local or zonal volumes") for verb in ("list", "watch")),
]
_JOBS = [
    *(Right(verb, "pods") for verb in ("create", "get", "delete", "patch")),
    Right("create", "pods/binding"),
    Right("get", "pods/log"),
    Right("create", "pods/eviction", only_for="moves"),
    Right("create", "configmaps", only_for="gangs and shared GPUs"),
]
_RESERVATIONS = [
    *(Right(verb, "pods") for verb in ("create", "get", "delete")),
    Right("create", "pods/binding"),
    Right("get", "pods/log"),
]
# A WebSocket needs "get", and from Kubernetes 1.35 "create" too.
_EXEC = [Right(verb, "pods/exec") for verb in ("get", "create")]


async def check_rights(
    api: Api, namespaces: Iterable[str], *, labels_nodes: bool = False, gpu_share_namespace: str | None = None
) -> list[Check]:
    needed = [("", right) for right in _VIEW] + [(name, right) for name in sorted(namespaces) for right in _JOBS]
    lacking: dict[tuple[str, str], list[str]] = defaultdict(list)
    answers = await asyncio.gather(*(_is_allowed(api, *each) for each in needed))
    for (namespace, right), allowed in zip(needed, answers, strict=True):
        if not allowed:
            lacking[namespace, right.only_for].append(f"{right.verb} {right.resource}")
    checks = []
    for (namespace, only_for), rights in lacking.items():
        where, role = (f'in namespace "{namespace}"', "jobs") if namespace else ("across the cluster", "view")
        problem = f"it may not {', '.join(rights)} {where}{f', which {only_for} need' if only_for else ''}"
        remedy = f"Bind the role berth-agent-{role} of deploy/kubernetes/agent/rbac.yaml there."
        checks.append((warning if only_for else fault)("rights", f"{problem}. {remedy}"))
    if labels_nodes and not await _is_allowed(api, "", Right("patch", "nodes")):
        problem = "it may not patch nodes, so Karpenter adds no node for a job that must keep off a present one"
        checks.append(warning("rights", f"{problem}. Apply deploy/kubernetes/agent/karpenter.yaml."))
    if gpu_share_namespace:
        answers = await asyncio.gather(*(_is_allowed(api, gpu_share_namespace, right) for right in _RESERVATIONS))
        if rights := [
            f"{each.verb} {each.resource}" for each, ok in zip(_RESERVATIONS, answers, strict=True) if not ok
        ]:
            problem = f'it may not {", ".join(rights)} in namespace "{gpu_share_namespace}", which shared GPUs need'
            checks.append(
                fault("rights", f"{problem}. Bind the role of deploy/kubernetes/agent/gpu-shares.yaml there.")
            )
    for namespace in sorted(namespaces):
        if problem := await missing_exec_right(api, namespace):
            checks.append(warning("rights", f"{problem}, which files and `berth exec` need. {EXEC_REMEDY}"))
        if not await _is_allowed(api, namespace, Right("list", "pods", "metrics.k8s.io")):
            problem = f'it may not list pods.metrics.k8s.io in namespace "{namespace}", so what jobs use is unknown'
            checks.append(warning("rights", f"{problem}. Bind the role of deploy/kubernetes/agent/metrics.yaml there."))
    return checks or [fine("rights", "it has the Kubernetes rights that jobs need")]


async def missing_exec_right(api: Api, namespace: str) -> str:
    """Return a clause that names what the agent lacks to run commands in a namespace's pods, or "" if it may."""
    answers = await asyncio.gather(*(_is_allowed(api, namespace, right) for right in _EXEC))
    verbs = [right.verb for right, allowed in zip(_EXEC, answers, strict=True) if not allowed]
    return f'the agent may not {" or ".join(verbs)} pods/exec in namespace "{namespace}"' if verbs else ""


async def _is_allowed(api: Api, namespace: str, right: Right) -> bool:
    resource, _, subresource = right.resource.partition("/")
    asked = {"verb": right.verb, "group": right.group, "resource": resource, "subresource": subresource}
    review = msgspec.json.encode({"spec": {"resourceAttributes": asked | {"namespace": namespace}}})
    reply = await api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
    if not reply.ok:
        raise reply.error()
    return bool(msgspec.json.decode(reply.body)["status"]["allowed"])
