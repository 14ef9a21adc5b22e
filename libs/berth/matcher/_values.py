"""Checks the numbers and names that callers give, and brings them into the core's units."""

import math
from collections.abc import Mapping

from berth._errors import InvalidRequestError
from berth_core.errors import InputError
from berth_core.framework.fit import MAX_COLUMN_AMOUNT
from berth_core.model import GPU_SHARE, NETWORK, PORTS
from berth_core.syntax.quantities import parse_quantity

Quantity = int | float | str

_CORE_NAMES = {"disk": "ephemeral-storage", "network": NETWORK, "ports": PORTS}
_PUBLIC_NAMES = {core: public for public, core in _CORE_NAMES.items()}


def invalid(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "INVALID_ARGUMENT")


def public_name(resource: str) -> str:
    return _PUBLIC_NAMES.get(resource, resource)


def read_amounts(owner: str, quantities: Mapping[str, Quantity]) -> dict[str, int]:
    amounts = {}
    for name, quantity in quantities.items():
        resource = _CORE_NAMES.get(check_name(f"a resource of {owner}", name), name)
        if resource == GPU_SHARE:
            raise invalid(f"{owner} has {name}, but the matcher does not share GPUs; give whole ones, or submit a job")
        try:
            amounts[resource] = parse_quantity(resource, quantity)
        except InputError as error:
            raise invalid(f"{name} of {owner}: {error}") from None
        if amounts[resource] > MAX_COLUMN_AMOUNT:
            raise invalid(f"{name} of {owner} is above the limit of 2**52; give less")
    return amounts


def read_attributes(owner: str, attributes: Mapping[str, str]) -> dict[str, str]:
    for name, value in attributes.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise invalid(f"{owner} has the attribute {name!r}: {value!r}; give both name and value as text")
    return dict(attributes)


def check_name(what: str, name: str) -> str:
    if not isinstance(name, str) or not name:
        raise invalid(f"{what} is {name!r}; give it as text that is not empty")
    return name


def check_seconds(what: str, seconds: float) -> float:
    if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
        raise invalid(f"{what} is {seconds!r}; give a number of seconds above 0")
    return seconds
