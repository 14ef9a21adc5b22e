"""Kubernetes quantities, in exact arithmetic."""

import functools
import re
from collections.abc import Mapping
from decimal import Decimal

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU

MAX_AMOUNT = 2**63 - 1

_MAX_THOUSANDTHS = MAX_AMOUNT * 1000
_MAX_LENGTH = 100
_POWERS_OF_TEN = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_POWERS_OF_TWO = {"Ki": 10, "Mi": 20, "Gi": 30, "Ti": 40, "Pi": 50, "Ei": 60}
_QUANTITY = re.compile(r"([+-]?)(?=\.?\d)(\d*)(?:\.(\d*))?(?:[eE]([+-]?\d+)|([KMGTPE]i|[numkMGTPE]))?", re.ASCII)
_NEAR_MISS = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([KMGTP])i?B?\s*", re.ASCII | re.IGNORECASE)


def parse_quantity(resource: str, value: object) -> int:
    """Return the amount in the unit that Berth counts the resource in, rounded up and capped at MAX_AMOUNT."""
    return to_amount(resource, parse_thousandths(resource, value))


def parse_thousandths(resource: str, value: object) -> int:
    """Return thousandths of a unit, rounded up. Kubernetes adds up a pod's containers at this precision."""
    if isinstance(value, int) and not isinstance(value, bool):
        thousandths: int | None = min(value * 1000, _MAX_THOUSANDTHS)
    elif isinstance(value, str | float | Decimal) and len(text := str(value)) <= _MAX_LENGTH:
        thousandths = _read(text)
    else:
        thousandths = None
    if thousandths is None:
        raise InputError(f"{describe(value)} is not a quantity; {_advice(resource, value)}")
    if thousandths < 0:
        raise InputError(f"{describe(value)} is negative; write an amount of 0 or more")
    return thousandths


def parse_gpus(value: object) -> int:
    """Return thousandths of a GPU: a share of one, or a whole number of them. Nothing is rounded."""
    advice = "write a part of one GPU in thousandths, from 0.001 to 0.999, or a whole number"
    try:
        thousandths = parse_thousandths(GPU, value)
    except InputError:
        raise InputError(f"{describe(value)} is not an amount of GPUs; {advice}") from None
    if not isinstance(value, int) and _read(str(value), round_up=False) != thousandths:
        raise InputError(f"{describe(value)} is finer than a thousandth of a GPU; {advice}")
    if thousandths > WHOLE_GPU and thousandths % WHOLE_GPU:
        whole = thousandths // WHOLE_GPU
        raise InputError(f"{describe(value)} is over one GPU, but a share is of one; write {whole} or {whole + 1}")
    return thousandths


def format_gpus(thousandths: int) -> str:
    """Return thousandths of a GPU as 0.25, 2 or 2.5."""
    whole, part = divmod(abs(thousandths), WHOLE_GPU)
    return f"{'-' * (thousandths < 0)}{whole}.{part:03}".rstrip("0").rstrip(".")


def to_amount(resource: str, thousandths: int) -> int:
    """Round thousandths up to the unit that Berth counts the resource in."""
    return min(thousandths if resource in (CPU, GPU_SHARE) else -(-thousandths // 1000), MAX_AMOUNT)


def format_amount(resource: str, amount: int) -> str:
    """Return a quantity that reads back as exactly this amount, such as 500m, 4 or 16Gi."""
    if resource == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if resource == GPU_SHARE:
        return format_gpus(amount)
    if not amount or not is_bytes(resource):
        return str(amount)
    units = [(suffix, 2**power) for suffix, power in _POWERS_OF_TWO.items()]
    units += [(suffix, 10**power) for suffix, power in _POWERS_OF_TEN.items() if power >= 0]
    suffix, size = max((unit for unit in units if amount % unit[1] == 0), key=lambda unit: unit[1])
    return f"{amount // size}{suffix}"


def format_amounts(amounts: Mapping[str, int]) -> dict[str, str]:
    """Return each as a quantity, with whole GPUs and shares as one number of GPUs."""
    quantities = {name: format_amount(name, amount) for name, amount in amounts.items() if name != GPU_SHARE}
    if GPU_SHARE in amounts:
        quantities[GPU] = format_gpus(amounts.get(GPU, 0) * WHOLE_GPU + amounts[GPU_SHARE])
    return quantities


def format_measured(size: int) -> str:
    """Return a quantity of bytes to three or four digits, such as 1.52Gi."""
    suffix, power = next(((unit, n) for unit, n in reversed(_POWERS_OF_TWO.items()) if size >= 2**n), ("", 0))
    amount = size / 2**power
    return f"{amount:.{4 if amount >= 999.5 else 3}g}{suffix}"


def is_bytes(resource: str) -> bool:
    return resource in (MEMORY, "ephemeral-storage") or resource.startswith("hugepages-")


@functools.lru_cache(maxsize=4096)
def _read(text: str, round_up: bool = True) -> int | None:
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None
    sign, whole, fraction, exponent, suffix = match.groups("")
    digits = int(whole + fraction) << _POWERS_OF_TWO.get(suffix, 0)
    power = int(exponent or 0) + _POWERS_OF_TEN.get(suffix, 0) - len(fraction) + 3
    # Past these bounds the answer is the cap or one thousandth anyway, and 10**power would take for ever.
    power = max(-2 * _MAX_LENGTH, min(power, _MAX_LENGTH))
    truncated, rest = (digits * 10**power, 0) if power >= 0 else divmod(digits, 10**-power)
    thousandths: int = truncated + (round_up and rest > 0)
    return -thousandths if sign == "-" else min(thousandths, _MAX_THOUSANDTHS)


def _advice(resource: str, value: object) -> str:
    if resource == CPU:
        return "write cores or millicores, such as 2, 0.5 or 500m"
    if not is_bytes(resource):
        return "write a whole number, such as 1"
    if isinstance(value, str) and (match := _NEAR_MISS.fullmatch(value[:_MAX_LENGTH])):
        return f"did you mean {match[1]}{match[2].upper()}i?"
    return "write a number of bytes with a suffix, such as 512Mi or 2Gi"
