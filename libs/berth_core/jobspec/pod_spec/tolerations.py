"""Reads a Pod's tolerations."""

from typing import Literal

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import FieldError, Fields, choice, entries, parsed, text
from berth_core.jobspec.known_fields import TOLERATION
from berth_core.model import Toleration
from berth_core.syntax.labels import check_label_key, check_label_value

_OPERATORS: tuple[Literal["Equal", "Exists"], ...] = ("Equal", "Exists")
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


def read_tolerations(value: object, review: Review) -> tuple[Toleration, ...]:
    """Return them sorted, so that their order does not make a new shape."""
    if value is None:
        return ()
    found = {_read(fields, path, review) for path, fields in entries(value, "spec.tolerations")}
    return tuple(sorted(found, key=lambda each: (each.key, each.operator, each.value, each.effect)))


def parse_toleration(written: str) -> Fields:
    """Return KEY[=VALUE][:EFFECT] as a Pod has it, for `read_tolerations` to check."""
    pair, _, effect = written.partition(":")
    key, equals, value = pair.partition("=")
    if not key:
        raise InputError(f"{describe(written)} has no key; write KEY[=VALUE][:EFFECT], such as team=ml:NoSchedule")
    fields = {"key": key, "operator": "Equal", "value": value} if equals else {"key": key, "operator": "Exists"}
    return fields | {"effect": effect} if effect else fields


def _read(fields: Fields, path: str, review: Review) -> Toleration:
    review.check_keys(fields, TOLERATION, path)
    key = text(fields.get("key"), f"{path}.key")
    operator = choice(fields.get("operator"), f"{path}.operator", _OPERATORS, _OPERATORS[0])
    value = parsed(fields.get("value"), f"{path}.value", check_label_value)
    effect = choice(fields.get("effect"), f"{path}.effect", _EFFECTS, "")
    if key:
        parsed(key, f"{path}.key", check_label_key)
    elif operator != "Exists":
        raise FieldError(path, 'it has no key; add one, or set "operator: Exists" to tolerate every taint')
    if value and operator == "Exists":
        raise FieldError(f"{path}.value", 'the operator Exists takes no value; remove it, or use "operator: Equal"')
    if fields.get("tolerationSeconds") is not None and effect != "NoExecute":
        raise FieldError(f"{path}.tolerationSeconds", 'it needs "effect: NoExecute"; set that, or remove it')
    return Toleration(key, operator, value, effect)
