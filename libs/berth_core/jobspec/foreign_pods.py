"""Reads pods that an API server has already accepted. Nothing here validates, and nothing here refuses."""

from collections.abc import Iterable
from typing import Any, get_args

import msgspec

from berth_core.jobspec.fields import Fields
from berth_core.jobspec.known_fields import PREFERRED, REQUIRED
from berth_core.jobspec.pod_spec.requests import is_sidecar, pod_requests
from berth_core.model import (
    HostPort,
    Labels,
    NodeTerm,
    Operator,
    PodTerm,
    Requirement,
    Rules,
    Selector,
    Shape,
    Spread,
    Toleration,
)
from berth_core.syntax.selectors import in_order

_OPERATORS = frozenset(get_args(Operator))
_NOTHING: Fields = {}


def resident_shape(pod: dict[str, Any]) -> Shape:
    """Return what a pod takes from its node, and what it means for the pods that come after it."""
    metadata, spec = pod.get("metadata") or _NOTHING, pod.get("spec") or _NOTHING
    affinity, anti_affinity, preferred = _pod_terms(spec.get("affinity"))
    rules = Rules(
        namespace=metadata.get("namespace") or "",
        labels=_labels(metadata.get("labels")),
        host_ports=_host_ports(spec),
        pod_affinity=affinity,
        pod_anti_affinity=anti_affinity,
        preferred_pods=preferred,
        terminating=bool(metadata.get("deletionTimestamp")),
    )
    return Shape(pod_requests(spec, pod.get("status")), rules)


def admitted_rules(pod: dict[str, Any], rules: Rules) -> Rules:
    """Return a job's rules as they stand now that admission, which may edit a pod, has seen it."""
    spec = pod.get("spec") or _NOTHING
    labels = (pod.get("metadata") or _NOTHING).get("labels") or _NOTHING
    node_affinity = (spec.get("affinity") or _NOTHING).get("nodeAffinity") or _NOTHING
    required = node_affinity.get(REQUIRED)
    affinity, anti_affinity, preferred = _pod_terms(spec.get("affinity"))
    return msgspec.structs.replace(
        rules,
        labels=_labels(labels),
        node_selector=_equalities(spec.get("nodeSelector")),
        required_nodes=None if required is None else tuple(map(node_term, required.get("nodeSelectorTerms") or ())),
        preferred_nodes=tuple(
            node_term(term.get("preference"), term.get("weight") or 0) for term in node_affinity.get(PREFERRED) or ()
        ),
        tolerations=_tolerations(spec.get("tolerations") or ()),
        host_ports=_host_ports(spec),
        pod_affinity=affinity,
        pod_anti_affinity=anti_affinity,
        preferred_pods=preferred,
        spread=tuple(_spread(each, labels) for each in spec.get("topologySpreadConstraints") or ()),
    )


def _labels(labels: Fields | None) -> Labels:
    return tuple(sorted(labels.items())) if labels else ()


def _equalities(labels: Fields | None) -> Selector:
    return tuple([Requirement(key, "In", (value,)) for key, value in _labels(labels)])


def _requirements(expressions: list[Fields] | None) -> Selector:
    found = []
    for expression in expressions or ():
        key, operator, values = expression.get("key") or "", expression.get("operator"), expression.get("values") or ()
        if operator in _OPERATORS and (values or operator not in ("Gt", "Lt")):
            found.append(Requirement(key, expression["operator"], tuple(sorted(set(values)))))
        else:
            found.append(Requirement(key, "In"))  # What cannot be understood matches nothing.
    return tuple(found)


def label_selector(selector: Fields | None) -> Selector | None:
    if selector is None:
        return None
    return in_order(_equalities(selector.get("matchLabels")) + _requirements(selector.get("matchExpressions")))


def node_term(term: Fields | None, weight: int = 0) -> NodeTerm:
    term = term or _NOTHING
    return NodeTerm(_requirements(term.get("matchExpressions")), _requirements(term.get("matchFields")), weight)


def _pod_terms(affinity: Fields | None) -> tuple[tuple[PodTerm, ...], tuple[PodTerm, ...], tuple[PodTerm, ...]]:
    """Return the required affinity, the required anti-affinity, and the preferred terms of both."""
    if not affinity:
        return (), (), ()
    together, apart = affinity.get("podAffinity") or _NOTHING, affinity.get("podAntiAffinity") or _NOTHING
    return (
        tuple(map(_pod_term, together.get(REQUIRED) or ())),
        tuple(map(_pod_term, apart.get(REQUIRED) or ())),
        tuple(
            _pod_term(term.get("podAffinityTerm"), sign * (term.get("weight") or 0))
            for sign, section in ((1, together), (-1, apart))
            for term in section.get(PREFERRED) or ()
        ),
    )


def _pod_term(term: Fields | None, weight: int = 0) -> PodTerm:
    # The server merged matchLabelKeys into the selector when it created the pod.
    term = term or _NOTHING
    return PodTerm(
        term.get("topologyKey") or "",
        label_selector(term.get("labelSelector")),
        tuple(sorted(set(term.get("namespaces") or ()))),
        label_selector(term.get("namespaceSelector")),
        weight,
    )


def _spread(constraint: Fields, labels: Fields) -> Spread:
    selector = label_selector(constraint.get("labelSelector"))
    if selector is not None:  # Servers before 1.34 leave this merge to the scheduler.
        own = {key: labels[key] for key in constraint.get("matchLabelKeys") or () if key in labels}
        selector = in_order(selector + _equalities(own))
    return Spread(
        constraint.get("topologyKey") or "",
        constraint.get("maxSkew") or 1,
        selector,
        required=constraint.get("whenUnsatisfiable") != "ScheduleAnyway",
        min_domains=constraint.get("minDomains") or 1,
        honour_affinity=constraint.get("nodeAffinityPolicy") != "Ignore",
        honour_taints=constraint.get("nodeTaintsPolicy") == "Honor",
    )


def _tolerations(tolerations: Iterable[Fields]) -> tuple[Toleration, ...]:
    found = {
        Toleration(
            each.get("key") or "", each.get("operator") or "Equal", each.get("value") or "", each.get("effect") or ""
        )
        for each in tolerations
        if each.get("operator") in (None, "", "Equal", "Exists")
    }
    return tuple(sorted(found, key=lambda each: (each.key, each.operator, each.value, each.effect)))


def _host_ports(spec: Fields) -> tuple[HostPort, ...]:
    held = set()
    for container in (*(spec.get("containers") or ()), *filter(is_sidecar, spec.get("initContainers") or ())):
        for port in container.get("ports") or ():
            if number := port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort")):
                held.add(HostPort(number, port.get("protocol") or "TCP", port.get("hostIP") or "0.0.0.0"))
    return tuple(sorted(held, key=lambda port: (port.port, port.protocol, port.ip))) if held else ()
