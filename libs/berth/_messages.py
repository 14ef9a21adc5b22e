"""Makes a message from a caller's values. Numbers and paths become text, and any other misfit is named."""

import numbers
import os
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from berth._errors import InvalidRequestError

M = TypeVar("M", bound=Message)

MISFITS = (TypeError, ValueError, AttributeError)  # What protobuf raises, with no word of the field.

_RANGES = {
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
}


def build(kind: type[M], place: str = "", /, **fields: Any) -> M:
    """Errors put `place` before the field's name. A value may be read twice, so none may be an iterator."""
    try:
        return kind(**fields)
    except MISFITS:
        pass
    for name, value in fields.items():
        try:
            kind(**{name: value})
        except MISFITS:
            fields[name] = _converted(value, kind.DESCRIPTOR.fields_by_name[name], place + name)
    return kind(**fields)


def as_text(value: object, place: str, *, is_secret: bool = False) -> str:
    if isinstance(value, str | bytes | os.PathLike):
        text = os.fsdecode(value)
    # Programs spell a truth value in too many ways for one to be chosen here.
    elif isinstance(value, numbers.Real | Decimal) and not isinstance(value, bool):
        return str(value)
    else:
        raise wrong_type(place, "text, a number or a path", value)
    if not is_utf8(text):
        subject = "its value" if is_secret else f'"{with_escapes(text)}"'
        raise refusal(place, f"{subject} is not valid UTF-8; convert it, or rename what it names")
    return text


def as_list(values: object, place: str) -> list[str]:
    """A lone value is a list of one. Taken apart, job "12" would be jobs "1" and "2"."""
    if isinstance(values, str | bytes | bytearray) or not isinstance(values, Iterable):
        return [as_text(values, place)]
    return [each if isinstance(each, str) else as_text(each, f"{place}[{at}]") for at, each in enumerate(values)]


def as_quantities(amounts: object, place: str) -> dict[str, str]:
    if not hasattr(amounts, "items"):
        raise wrong_type(place, 'a mapping, such as {"cpu": 2}', amounts)
    return {resource: str(amount) for resource, amount in amounts.items()}


def is_utf8(text: str) -> bool:
    """Python holds each byte of a file name, argument or variable that is not UTF-8 as a lone surrogate."""
    return text.isascii() or text.encode(errors="replace").decode() == text


def with_escapes(text: str) -> str:
    r"""Show such a byte as a shell would take it, such as \xe9."""
    return text.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")


def wrong_type(place: str, expected: str, value: object) -> TypeError:
    found = "None" if value is None else type(value).__name__
    return TypeError(f"{place}: expected {expected}, not {found}")


def refusal(place: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{place}: {problem}", "INVALID_ARGUMENT")


def _converted(value: object, field: Any, place: str) -> object:
    """Return what the field takes in place of a value that it has refused."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        if not isinstance(value, Mapping):
            raise wrong_type(place, "a mapping", value)
        keys = [as_text(key, f"a key of {place}") for key in value]
        return {
            key: as_text(each, f'{place}["{key}"]', is_secret=field.name == "env")
            for key, each in zip(keys, value.values(), strict=True)
        }
    if field.type == FieldDescriptor.TYPE_STRING:
        if not field.is_repeated:
            return as_text(value, place)
        return [as_text(each, f"{place}[{at}]") for at, each in enumerate(as_list(value, place))]
    if allowed := _RANGES.get(field.cpp_type):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise wrong_type(place, "a whole number", value)
        problem = "it cannot be negative" if int(value) < allowed.start == 0 else "it is too large"
        raise refusal(place, problem)
    raise wrong_type(place, "True or False" if field.type == FieldDescriptor.TYPE_BOOL else "another type", value)
