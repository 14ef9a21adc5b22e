"""What the configuration adds to a job: its plan's requests and cluster selector, and the default requests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.annotations import PLAN
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, Fields, child, did_you_mean
from berth_core.jobspec.pod_spec.requests import container_totals, is_sidecar, pod_requests
from berth_core.jobspec.pod_spec.resources import needs_equal_limit
from berth_core.model import Labels, Selector
from berth_core.syntax.quantities import format_amount, parse_quantity, to_amount
from berth_core.syntax.selector_templates import fill_selector
from berth_core.syntax.selectors import in_order

_PATH = child("metadata.annotations", PLAN)


class Preset(NamedTuple):
    name: str
    requests: Mapping[str, int] = {}  # The least that a job asks for.
    selector_template: str = ""
    id: str = ""
    service_id: str = ""

    def selector(self, labels: Mapping[str, str] | None) -> Selector:
        facts = dict.fromkeys((".plan.name", ".plan.spec.name"), self.name)
        facts |= dict.fromkeys((".instance.spec.planId", ".plan.spec.id", ".plan.metadata.name"), self.id or self.name)
        facts |= dict.fromkeys(
            (".instance.spec.serviceId", ".plan.spec.serviceId", ".service.spec.id"), self.service_id
        )
        return fill_selector(self.selector_template, facts, labels)


class Presets(NamedTuple):
    presets: Sequence[Preset] = ()
    default_requests: Mapping[str, int] = {}

    def find(self, name: str) -> Preset:
        for preset in self.presets:
            if name in (preset.name, preset.id):
                return preset
        names = [preset.name for preset in self.presets]
        advice = did_you_mean(name, names, f"use one of: {', '.join(names)}" if names else "the configuration has none")
        raise FieldError(_PATH, f"there is no plan called {describe(name)}; {advice}")


def selector_under(preset: Preset, own: Selector, labels: Labels) -> Selector:
    """A job can narrow its plan's choice of clusters, and never widen it."""
    try:
        return in_order(own + preset.selector(dict(labels)))
    except InputError as error:
        raise FieldError(_PATH, f'the plan "{preset.name}" gives a bad cluster selector: {error}') from None


def with_preset_requests(spec: Fields, preset: Preset | None, defaults: Mapping[str, int], review: Review) -> Fields:
    """Return a checked spec with the requests written in, so that its cluster charges what Berth does."""
    for resource, least in preset.requests.items() if preset else ():
        if dict(pod_requests(spec)).get(resource, 0) < least:
            spec = _raised(spec, resource, least)
    stated = {*container_totals(spec), *_stated(spec)} if defaults else set()
    if missing := {resource: amount for resource, amount in defaults.items() if amount and resource not in stated}:
        for resource, amount in missing.items():
            spec = _raised(spec, resource, amount)
        charged = ", ".join(f"{resource}: {format_amount(resource, amount)}" for resource, amount in missing.items())
        review.warnings.append(
            f"a job has neither a request nor a limit for {' or '.join(missing)}, so it is charged the default "
            f"({charged}); request what it needs"
        )
    return spec


def _stated(holder: Fields) -> Fields:
    resources = holder.get("resources") or {}
    return {**(resources.get("limits") or {}), **(resources.get("requests") or {})}


def _raised(spec: Fields, resource: str, least: int) -> Fields:
    if resource in _stated(spec):
        return _with_request(spec, "spec", resource, least)
    first, *others = spec["containers"]
    sidecars = [each for each in spec.get("initContainers") or () if is_sidecar(each)]
    beside = to_amount(resource, container_totals({"containers": others + sidecars}).get(resource, 0))
    return spec | {"containers": [_with_request(first, "spec.containers[0]", resource, least - beside), *others]}


def _with_request(holder: Fields, path: str, resource: str, amount: int) -> Fields:
    resources, quantity = dict(holder.get("resources") or {}), format_amount(resource, amount)
    limits = resources.get("limits") or {}
    if needs_equal_limit(resource):
        resources["limits"] = limits | {resource: quantity}
    elif resource in limits and parse_quantity(resource, limits[resource]) < amount:
        problem = f"its plan requests {quantity}, which is above this limit; raise the limit, or use another plan"
        raise FieldError(child(f"{path}.resources.limits", resource), problem)
    resources["requests"] = (resources.get("requests") or {}) | {resource: quantity}
    return holder | {"resources": resources}
