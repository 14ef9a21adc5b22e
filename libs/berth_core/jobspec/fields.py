"""Reads one field of a document as a given type. As in Kubernetes, null means that a field is absent."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from berth_core.error_text import describe, nearest, shorten
from berth_core.errors import InputError

MAX_ITEMS = 10_000

Fields = dict[str, Any]
T = TypeVar("T")
Word = TypeVar("Word", bound=str)


class FieldError(InputError):
    """A problem at one place in a Pod. Whoever knows the file and the document adds them."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path}: {problem}" if path else problem)
        self.path = path
        self.problem = problem


def child(path: str, key: str) -> str:
    """Return the path of a key that the user chose."""
    if key.isidentifier():
        return f"{path}.{shorten(key)}" if path else shorten(key)
    return f"{path}[{describe(key)}]"


def did_you_mean(word: object, known: Collection[str], otherwise: str) -> str:
    guess = nearest(word, known) if isinstance(word, str) else None
    return f'did you mean "{guess}"?' if guess else otherwise


def mapping(value: object, path: str) -> Fields:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise FieldError(path, f"expected a mapping of keys to values, not {describe(value)}")
    _check_count(value, path)
    return value


def items(value: object, path: str) -> list[Any]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise FieldError(path, f'expected a list, not {describe(value)}; write [a, b], or start each item with "- "')
    _check_count(value, path)
    return value


def entries(value: object, path: str) -> list[tuple[str, Fields]]:
    """Return each mapping of a list, after its path."""
    if value is None:
        return []
    return [(at := f"{path}[{index}]", mapping(item, at)) for index, item in enumerate(items(value, path))]


def text(value: object, path: str) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise FieldError(path, f"expected text, not {describe(value)}; put it in quotes")
    if "\0" in value:
        raise FieldError(path, "it has a NUL character; remove it")
    return value


def texts(value: object, path: str) -> list[str]:
    found = items(value, path)
    for index, item in enumerate(found):
        if item is None:
            raise FieldError(f"{path}[{index}]", 'this item is null; put it in quotes, or write "" for empty text')
        if not isinstance(item, str) or "\0" in item:
            text(item, f"{path}[{index}]")
    return found


def integer(value: object, path: str, lowest: int, highest: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not lowest <= value <= highest:
        found = "but it is missing" if value is None else f"not {describe(value)}"
        raise FieldError(path, f"expected a whole number from {lowest:,} to {highest:,}, {found}")
    return value


def choice(value: object, path: str, allowed: tuple[Word, ...], default: Word | None = None) -> Word:
    if value in (None, "") and default is not None:
        return default
    for word in allowed:
        if value == word:
            return word
    advice = did_you_mean(value, allowed, f"use {' or '.join(allowed)}")
    raise FieldError(path, f"{'it is missing' if value is None else describe(value) + ' is not allowed'}; {advice}")


def parsed(value: object, path: str, parse: Callable[[str], T]) -> T:
    """Return `parse` of a text field, with the path added to its error."""
    content = text(value, path)
    try:
        return parse(content)
    except InputError as error:
        raise FieldError(path, str(error)) from None


def _check_count(collection: Collection[object], path: str) -> None:
    if len(collection) > MAX_ITEMS:
        raise FieldError(path, f"it has {len(collection):,} entries, and the limit is {MAX_ITEMS:,}")
