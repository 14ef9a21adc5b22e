"""Checks requests, limits and overhead."""

import functools
import re

from berth_core.errors import InputError
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, Fields, child, did_you_mean, mapping
from berth_core.jobspec.known_fields import RESOURCES
from berth_core.jobspec.pod_spec.requests import Thousandths, container_totals, is_pod_level
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU
from berth_core.syntax.labels import check_label_key
from berth_core.syntax.quantities import (
    format_amount,
    format_gpus,
    is_bytes,
    parse_gpus,
    parse_quantity,
    parse_thousandths,
    to_amount,
)

_STANDARD = (CPU, MEMORY, "ephemeral-storage")
_NICKNAMES = {"gpu": GPU, "gpus": GPU, "mem": MEMORY, "ram": MEMORY, "disk": "ephemeral-storage"}
_BARE = re.compile(r"[0-9.]+")
_FEWEST_LIKELY_BYTES = 2**20
_LIKELY_MILLICORES = range(500, 100_000)  # From half a CPU to a hundred. Few machines have 500.


def needs_equal_limit(resource: str) -> bool:
    """Say whether Kubernetes forbids overcommitting this resource."""
    return _is_extended(resource) or resource.startswith("hugepages-")


def check_resources(value: object, path: str, review: Review) -> tuple[Thousandths, Thousandths]:
    """Check a `resources` field, and return its requests and limits."""
    resources = mapping(value, path)
    review.check_keys(resources, RESOURCES, path)
    requests = _read_quantities(resources.get("requests"), f"{path}.requests", review)
    limits = _read_quantities(resources.get("limits"), f"{path}.limits", review)
    for name, request in requests.items():
        limit = limits.get(name)
        if needs_equal_limit(name) and limit != request:
            problem = f"this resource needs a limit equal to its request; set {name}: {_show(name, request)} in limits"
        elif limit is not None and request > limit:
            problem = f"{_show(name, request)} is above the limit of {_show(name, limit)}; lower it, or raise the limit"
        else:
            continue
        raise FieldError(child(f"{path}.requests", name), problem)
    return requests, limits


def check_pod_resources(spec: Fields, review: Review) -> None:
    """Check the amounts that belong to the whole Pod. Its containers must have been checked."""
    _read_quantities(spec.get("overhead"), "spec.overhead", review)
    if not spec.get("resources"):
        return
    totals = container_totals(spec)
    requests, limits = check_resources(spec["resources"], "spec.resources", review)
    for section, amounts in (("requests", requests), ("limits", limits)):
        for name, amount in amounts.items():
            path = child(f"spec.resources.{section}", name)
            if not is_pod_level(name):
                raise FieldError(path, "a whole Pod takes only cpu, memory and hugepages; move this to a container")
            if amount < totals.get(name, 0):
                raise FieldError(path, f"the containers ask for {_show(name, totals[name])}; raise it to that or more")


def check_requests(requests: Fields) -> None:
    """Check requests that are to be written into jobs."""
    _read_quantities(requests, "", Review(frozenset(), has_image=False))


def split_share(requests: dict[str, str], limits: dict[str, str]) -> str:
    """Take a part of a GPU out of amounts that were given without a Pod. Return it as the annotation's text, or ""."""
    found = set()
    for section, amounts in (("requests", requests), ("limits", limits)):
        if GPU in amounts:
            try:
                found.add(parse_gpus(amounts[GPU]))
            except InputError as error:
                raise FieldError(child(section, GPU), str(error)) from None
    if not any(each % WHOLE_GPU for each in found):
        return ""
    if len(found) > 1:
        raise FieldError(child("limits", GPU), "it differs from the request; remove it")
    requests.pop(GPU, None)
    limits.pop(GPU, None)
    return format_gpus(found.pop())


def _read_quantities(value: object, path: str, review: Review) -> Thousandths:
    amounts: Thousandths = {}
    for name, quantity in mapping(value, path).items():
        try:
            check_resource_name(name)
            amount = amounts[name] = parse_thousandths(name, quantity)
        except InputError as error:
            raise FieldError(child(path, name), str(error)) from None
        if amount % 1000 and _is_extended(name):
            problem = f"{quantity} is a fraction, but this resource comes in whole units"
            if name == GPU and path:
                share = format_gpus(amount) if amount < WHOLE_GPU else "0.5"
                problem += f'; for a part of one GPU, remove it and set the annotation {GPU_SHARE}: "{share}"'
            raise FieldError(child(path, name), problem)
        if doubt := _doubt_about_unit(name, quantity, amount):
            review.warnings.append(f'{name} "{quantity}" {doubt}')
    return amounts


def _doubt_about_unit(resource: str, quantity: object, thousandths: int) -> str:
    """Say what was probably meant by an amount that is valid, but whose unit seems left out or mistaken."""
    if resource == CPU:
        is_mega = isinstance(quantity, str) and quantity.endswith(("M", "Mi"))
        if (is_mega or thousandths // 1000 in _LIKELY_MILLICORES) and _BARE.fullmatch(
            number := str(quantity).rstrip("Mi")
        ):
            return f"is {thousandths // 1000:,} CPUs; for thousandths of a CPU, write {number}m"
    elif is_bytes(resource):
        if isinstance(quantity, str) and quantity.endswith("m"):
            return f"counts thousandths of a byte; for mebibytes, write {quantity[:-1]}Mi"
        if 0 < thousandths < _FEWEST_LIKELY_BYTES * 1000 and _BARE.fullmatch(str(quantity)):
            larger = f", and for gibibytes {quantity}Gi" if thousandths < 1000 * 1000 else ""
            return f"has no unit, so it counts bytes; for mebibytes, write {quantity}Mi{larger}"
    return ""


@functools.lru_cache(maxsize=256)
def check_resource_name(name: str) -> None:
    if name.startswith("berth/gpu"):
        raise InputError(
            f"Berth keeps this name for itself; for a part of a GPU, a job sets the annotation {GPU_SHARE}, "
            "or uses --gpu 0.25"
        )
    if "/" in name:
        check_label_key(name)
    elif name.startswith("hugepages-"):
        parse_quantity(MEMORY, name.removeprefix("hugepages-"))
    elif name not in _STANDARD:
        otherwise = f"use {', '.join(_STANDARD)}, hugepages-SIZE or a name with a domain, such as {GPU}"
        raise InputError(
            f"unknown resource; {did_you_mean(_NICKNAMES.get(name.lower(), name), (*_STANDARD, GPU), otherwise)}"
        )


def _is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def _show(resource: str, thousandths: int) -> str:
    return format_amount(resource, to_amount(resource, thousandths))
