"""Kubernetes label selectors."""

import re
from collections.abc import Iterable, Mapping

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import Operator, Requirement, Selector
from berth_core.syntax.labels import check_label_key, check_label_value

MAX_SELECTOR_LENGTH = 65_536

_WORD = r"[^\s,()!=<>]"
# Possessive quantifiers keep the time linear on long runs of spaces.
_REQUIREMENT = re.compile(
    rf"""\s*+(?:
        !\s*+(?P<absent>{_WORD}++)
        | (?P<key>{_WORD}++)\s*+(?:
            (?P<sign>==|!=|=|<|>)\s*+(?P<value>{_WORD}*+)
            | (?P<word>in|notin)\s*+\((?P<values>[^()]*+)\)
        )?
    )\s*+(?P<end>,|\Z)""",
    re.VERBOSE,
)
_OPERATORS: dict[str, Operator] = {
    "=": "In",
    "==": "In",
    "in": "In",
    "!=": "NotIn",
    "notin": "NotIn",
    ">": "Gt",
    "<": "Lt",
}
_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")


def parse_selector(text: str) -> Selector:
    """Read a selector such as "zone in (a,b),!spot". Equal selectors give equal values, in whatever order."""
    try:
        return _parse(text)
    except InputError as error:
        raise InputError(f"{describe(text)} is not a label selector: {error}") from None


def in_order(requirements: Iterable[Requirement]) -> Selector:
    """Return a selector that is equal to any other with the same requirements."""
    return tuple(sorted(set(requirements), key=lambda each: (each.key, each.operator, each.values)))


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement_matches(requirement, labels.get(requirement.key)) for requirement in selector)


def requirement_matches(requirement: Requirement, value: str | None) -> bool:
    """Say whether a label's value, or None for a missing label, meets the requirement."""
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    number, bound = _as_integer(value or ""), _as_integer(requirement.values[0])
    if number is None or bound is None:
        return False
    return number > bound if requirement.operator == "Gt" else number < bound


def make_requirement(key: str, operator: Operator, values: list[str]) -> Requirement:
    """Return a checked requirement, with its values sorted."""
    check_label_key(key)
    if operator in ("Gt", "Lt"):
        if len(values) != 1 or _as_integer(values[0]) is None or not values[0].isdigit():
            raise InputError(f'"{key}" must be compared with exactly one whole number of 0 or more')
    elif operator in ("In", "NotIn"):
        if not values:
            raise InputError(f"{operator} needs at least one value")
    elif values:
        raise InputError(f"{operator} takes no values; remove them, or use In or NotIn")
    return Requirement(key, operator, tuple(sorted({check_label_value(value) for value in values})))


def _parse(text: str) -> Selector:
    if len(text) > MAX_SELECTOR_LENGTH:
        raise InputError(f"it is longer than {MAX_SELECTOR_LENGTH:,} characters")
    requirements: set[Requirement] = set()
    position, more = 0, bool(text.strip())
    while more:
        match = _REQUIREMENT.match(text, position)
        if not match:
            rest = text[position:].strip()
            problem = f"{describe(rest)} cannot be read" if rest else "it ends with a comma"
            raise InputError(f'{problem}; write terms such as "zone=a", "zone in (a,b)" or "!spot", joined by commas')
        requirements.add(_requirement_of(match))
        position, more = match.end(), bool(match["end"])
    return in_order(requirements)


def _requirement_of(match: re.Match[str]) -> Requirement:
    if match["absent"]:
        return make_requirement(match["absent"], "DoesNotExist", [])
    if match["sign"]:
        return make_requirement(match["key"], _OPERATORS[match["sign"]], [match["value"]])
    if match["word"]:
        values = [value.strip() for value in match["values"].split(",")]
        return make_requirement(match["key"], _OPERATORS[match["word"]], values)
    return make_requirement(match["key"], "Exists", [])


def _as_integer(text: str) -> int | None:
    return int(text) if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63 else None
