"""Writes an update into a stored template, and validates the result as a submission is."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from berth_core.jobspec.annotations import POOL, PRIORITY
from berth_core.jobspec.fields import Fields
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.jobspec.pod_spec.requests import pod_requests
from berth_core.jobspec.pod_spec.resources import needs_equal_limit, split_share
from berth_core.model import GPU, GPU_SHARE, Ability, Template
from berth_core.syntax.quantities import format_amount, format_gpus, parse_quantity

_TIME_LIMIT = "activeDeadlineSeconds"


class Update(NamedTuple):
    """What is not given stays as it is."""

    priority: int | None = None
    pool: str = ""
    requests: Mapping[str, str] = {}
    limits: Mapping[str, str] = {}
    time_limit_seconds: int | None = None  # 0 removes the limit.


class Difference(NamedTuple):
    """A value that is not set is empty."""

    field: str
    before: str
    after: str


class Revision(NamedTuple):
    template: Template
    differences: list[Difference]  # With none, the job stays as it is.
    warnings: list[str]


def revise(old: Template, update: Update, fleet: Fleet) -> Revision:
    """Raise FieldError if a job like the updated one could not be submitted."""
    pod = msgspec.json.decode(old.pod)
    metadata, spec = pod["metadata"], pod["spec"]
    overhead = Counter(dict(old.shape.requests)) - Counter(dict(pod_requests(spec)))  # An export's is not stored.
    del overhead[GPU_SHARE]
    for key, value in ((PRIORITY, update.priority), (POOL, update.pool or None)):
        if value is not None:
            metadata["annotations"] = (metadata.get("annotations") or {}) | {key: str(value)}
    if update.time_limit_seconds:
        spec[_TIME_LIMIT] = update.time_limit_seconds
    elif update.time_limit_seconds == 0:
        spec.pop(_TIME_LIMIT, None)
    asked, limits = dict(update.requests), dict(update.limits)
    if GPU in asked or GPU in limits:
        _set_share(pod, split_share(asked, limits))
    named = sorted({*asked, *limits})
    for resource in named:
        _set_amounts(_holder(spec, resource), resource, asked.get(resource), limits.get(resource))

    if update.time_limit_seconds is None and update.pool in ("", old.shape.rules.pool):
        fleet = fleet._replace(time_limits={})  # The job keeps the limit that it was accepted with.
    job = read_pod(pod, fleet._replace(default_pool=old.shape.rules.pool))
    read = job.template
    # The other rules and the retries may have come from outside the Pod: from its Job, or its owner.
    shares = {Ability.GPU_SHARES}
    rules = replace(
        old.shape.rules,
        needs=tuple(sorted({*old.shape.rules.needs} - shares | {*read.shape.rules.needs} & shares)),
        pool=read.shape.rules.pool,
        host_constraints=read.shape.rules.host_constraints,
        fitness=read.shape.rules.fitness,
    )
    requests = tuple(sorted((Counter(dict(read.shape.requests)) + overhead).items()))
    new = replace(old, pod=read.pod, shape=replace(read.shape, requests=requests, rules=rules), priority=read.priority)
    before, after = _settings(old), _settings(new)
    differences = [Difference(field, before.get(field, ""), after.get(field, "")) for field in before | after]
    doubts = [each for each in job.warnings if each.startswith(tuple(f'{resource} "' for resource in named))]
    doubts += [job.given_limit] if job.given_limit else []
    return Revision(new, [each for each in differences if each.before != each.after], doubts)


def _set_share(pod: Fields, share: str) -> None:
    """A share takes the place of the first container's whole GPUs. An empty one makes way for them."""
    metadata, container = pod["metadata"], pod["spec"]["containers"][0]
    if not share:
        (metadata.get("annotations") or {}).pop(GPU_SHARE, None)
        return
    metadata["annotations"] = (metadata.get("annotations") or {}) | {GPU_SHARE: share}
    for section in ("requests", "limits"):
        if GPU in _amounts(container, section):
            del container["resources"][section][GPU]


def _holder(spec: Fields, resource: str) -> Fields:
    """An amount belongs to the first container, unless the Pod states its own."""
    holder: Fields = (
        spec if resource in _amounts(spec, "requests") | _amounts(spec, "limits") else spec["containers"][0]
    )
    return holder


def _amounts(holder: Fields, section: str) -> Fields:
    return dict((holder.get("resources") or {}).get(section) or {})


def _set_amounts(holder: Fields, resource: str, request: str | None, limit: str | None) -> None:
    requests, limits = _amounts(holder, "requests"), _amounts(holder, "limits")
    if needs_equal_limit(resource):
        request, limit = (limit if request is None else request), (request if limit is None else limit)
    elif limit is None and resource in limits:
        asked = requests.get(resource, limits[resource])
        if parse_quantity(resource, asked) == parse_quantity(resource, limits[resource]):
            limit = request  # A limit that was the request stays the request.
    for section, amounts, amount in (("requests", requests, request), ("limits", limits, limit)):
        if amount is not None:
            holder["resources"] = (holder.get("resources") or {}) | {section: amounts | {resource: amount}}


def _settings(template: Template) -> dict[str, str]:
    spec = msgspec.json.decode(template.pod)["spec"]
    found = {"priority": str(template.priority), "pool": template.shape.rules.pool}
    found["time_limit_seconds"] = str(spec.get(_TIME_LIMIT) or "")
    for holder in (spec["containers"][0], spec):
        limits = _amounts(holder, "limits")
        own_limits = {resource: amount for resource, amount in limits.items() if not needs_equal_limit(resource)}
        for section, amounts in (("requests", limits | _amounts(holder, "requests")), ("limits", own_limits)):
            for resource, amount in amounts.items():
                found[f"{section}.{resource}"] = format_amount(resource, parse_quantity(resource, amount))
    if share := dict(template.shape.requests).get(GPU_SHARE):
        found[f"requests.{GPU}"] = format_gpus(share)
    return found
