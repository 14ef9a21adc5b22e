"""Reads PodDisruptionBudgets, and evicts pods under them."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from berth_connectors.kubernetes.client.api import Api, DeniedError, Reply
from berth_connectors.kubernetes.client.informer import list_all
from berth_connectors.kubernetes.client.objects import Metadata, Part, Pod
from berth_connectors.workloads import Budget, Denial
from berth_core.errors import InputError
from berth_core.jobspec.foreign_pods import label_selector
from berth_core.syntax.selectors import matches

_NAMED = re.compile(r"[Tt]he disruption budget (\S+) ")


class _Spec(Part, frozen=True):
    selector: dict[str, Any] | None = None


class _Status(Part, frozen=True):
    disruptions_allowed: int = 0
    current_healthy: int = 0
    desired_healthy: int = 0
    expected_pods: int = 0


class _Budget(Part, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _Cause(Part, frozen=True):
    reason: str = ""
    message: str = ""


class _Details(Part, frozen=True):
    causes: tuple[_Cause, ...] = ()


class _Refusal(Part, frozen=True):
    details: _Details = _Details()


def lacking(right: str, role: str, namespace: str = "") -> str:
    where = f' in the namespace "{namespace}"' if namespace else ""
    return f"the agent may not {right}{where}; grant it the role {role} of deploy/kubernetes/agent/rbac.yaml"


async def read_budgets(api: Api, pods: Iterable[Pod]) -> list[Budget]:
    """Return the budgets that cover any of these pods."""
    by_namespace: dict[str, list[Metadata]] = {}
    for pod in pods:
        by_namespace.setdefault(pod.metadata.namespace, []).append(pod.metadata)
    if not by_namespace:
        return []
    try:
        listed, _ = await list_all(api, "/apis/policy/v1/poddisruptionbudgets")
    except DeniedError as error:
        if "forbidden" not in str(error):
            raise
        raise InputError(lacking("list poddisruptionbudgets", "berth-agent-view")) from None
    budgets = []
    for budget in (msgspec.json.decode(raw, type=_Budget) for raw in listed):
        namespace, selector, status = budget.metadata.namespace, label_selector(budget.spec.selector), budget.status
        neighbours = by_namespace.get(namespace, ())
        if selector is not None and (uids := tuple(pod.uid for pod in neighbours if matches(selector, pod.labels))):
            counts = status.disruptions_allowed, status.current_healthy, status.desired_healthy, status.expected_pods
            allowed, healthy, desired, expected = (max(0, count) for count in counts)
            budgets.append(Budget(_name(namespace, budget.metadata.name), allowed, healthy, desired, expected, uids))
    return budgets


async def evict_pod(api: Api, pod: Pod, role: str, *, dry_run: bool, grace_seconds: int | None = None) -> Denial | None:
    """Evict by UID, so that a namesake is never hit. `role` is the one that grants it."""
    metadata = pod.metadata
    options = {"preconditions": {"uid": metadata.uid}, "gracePeriodSeconds": grace_seconds}
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": metadata.name}}
    path = f"{pod.path}/eviction{'?dryRun=All' if dry_run else ''}"
    reply = await api.call("POST", path, msgspec.json.encode(eviction | {"deleteOptions": options}))
    if reply.ok or (reply.status == 404 and metadata.name in reply.message):
        return None
    if words := _budget_words(reply):
        found = _NAMED.search(words)
        budget = _name(metadata.namespace, found[1]) if found else ""
        return Denial(f"{budget or 'its budget'} allows no eviction now ({words})", passing=True, budget=budget)
    if reply.status == 403 and "pods/eviction" in reply.message:
        return Denial(lacking("create pods/eviction", role, metadata.namespace))
    may_pass = reply.status in (401, 409, 429) or (reply.status >= 500 and "more than one" not in reply.message)
    return Denial(f"the cluster refuses the eviction ({reply.message[:300]})", passing=may_pass)


def _name(namespace: str, name: str) -> str:
    return f"PodDisruptionBudget {namespace}/{name}"


def _budget_words(reply: Reply) -> str:
    try:
        causes = msgspec.json.decode(reply.body, type=_Refusal).details.causes
    except msgspec.DecodeError:
        return ""
    return next((cause.message for cause in causes if cause.reason == "DisruptionBudget"), "")
