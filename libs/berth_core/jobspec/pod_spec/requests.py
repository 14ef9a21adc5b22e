"""What a pod asks of its node, by Kubernetes' rules."""

from collections.abc import Mapping
from typing import Any

from berth_core.errors import InputError
from berth_core.model import CPU, MEMORY, PODS, Amounts
from berth_core.syntax.quantities import MAX_AMOUNT, parse_thousandths, to_amount

Section = Mapping[str, Any]
Thousandths = dict[str, int]


def pod_requests(spec: Section, status: Section | None = None) -> Amounts:
    """Return the requests of a well-formed pod spec, with one `pods` slot and no zeros.

    Give the status of a live pod too, so that a resize in progress is charged for.
    """
    totals = container_totals(spec, status)
    if own := spec.get("resources"):
        limits = {name: amount for name, amount in _read(own.get("limits")).items() if name not in totals}
        totals |= {name: amount for name, amount in (limits | _read(own.get("requests"))).items() if is_pod_level(name)}
    _add(totals, _read(spec.get("overhead")))
    return as_requests(totals)


def as_requests(totals: Thousandths) -> Amounts:
    totals = totals | {PODS: 1000}
    return tuple(sorted([(name, to_amount(name, amount)) for name, amount in totals.items() if amount]))


def container_totals(spec: Section, status: Section | None = None) -> Thousandths:
    """Return the most that the containers ask for at any one time, in thousandths."""
    status = status or {}
    totals: Thousandths = {}
    peak: Thousandths = {}
    for container in spec.get("initContainers") or ():
        requests = _container_requests(container, status)
        if is_sidecar(container):
            _add(totals, requests)
        else:
            _add(requests, totals)  # It runs beside the sidecars that are listed before it.
            _raise(peak, requests)
    for container in spec.get("containers") or ():
        _add(totals, _container_requests(container, status))
    _raise(totals, peak)
    return totals


def is_sidecar(init_container: Section) -> bool:
    return init_container.get("restartPolicy") == "Always"


def is_pod_level(resource: str) -> bool:
    """Say whether `spec.resources` may name this resource."""
    return resource in (CPU, MEMORY) or resource.startswith("hugepages-")


def _container_requests(container: Section, status: Section) -> Thousandths:
    resources = container.get("resources") or {}
    requests = _read({**(resources.get("limits") or {}), **(resources.get("requests") or {})})
    if not status:
        return requests
    granted: Thousandths = {}
    for reported in (*(status.get("containerStatuses") or ()), *(status.get("initContainerStatuses") or ())):
        if reported.get("name") == container.get("name"):
            _raise(granted, _read(reported.get("allocatedResources")))
            _raise(granted, _read((reported.get("resources") or {}).get("requests")))
    if not granted or not _resize_is_infeasible(status):
        _raise(granted, requests)
    return granted


def _resize_is_infeasible(status: Section) -> bool:
    return status.get("resize") == "Infeasible" or any(
        condition.get("type") == "PodResizePending" and condition.get("reason") == "Infeasible"
        for condition in status.get("conditions") or ()
    )


def _read(quantities: Section | None) -> Thousandths:
    if not quantities:
        return {}
    try:
        return {name: parse_thousandths(name, value) for name, value in quantities.items()}
    except InputError:
        return {name: _read_leniently(name, value) for name, value in quantities.items()}


def _read_leniently(resource: str, value: object) -> int:
    """An API server holds quantities that no job may have: hundreds of digits, or a negative one in a status."""
    try:
        return parse_thousandths(resource, value)
    except InputError:
        return MAX_AMOUNT * 1000 if isinstance(value, str) and value[:1].isdigit() else 0


def _add(totals: Thousandths, more: Thousandths) -> None:
    for name, amount in more.items():
        totals[name] = totals.get(name, 0) + amount


def _raise(totals: Thousandths, floor: Thousandths) -> None:
    for name, amount in floor.items():
        totals[name] = max(totals.get(name, 0), amount)
