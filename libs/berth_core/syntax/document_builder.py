"""Builds documents of plain data from what a YAML or JSON reader finds, and keeps count of their size."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from berth_core.error_text import describe
from berth_core.errors import InputError

MAX_DEPTH = 64
MAX_ALIASED_SIZE = 32 * 2**20  # What a file's aliases may expand to, in characters.
MAX_NUMBER_LENGTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep; flatten it"
MERGE = object()
NO_KEY = object()

_VALUE_SIZE = 8  # What any value counts for in an alias, so that empty ones cannot be multiplied for free.
_SMALL_BYTES = 1024
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class LimitError(InputError):
    """A watcher's refusal. It says where in the file, and reading the file another way would not help."""


@dataclass(slots=True)
class Collection:
    """A mapping or list whose end has not come yet."""

    value: Any
    key: Any  # In a mapping, the key whose value comes next, NO_KEY or MERGE. In a list, None.
    anchor: str | None
    expanded_before: int
    bytes_before: int
    height: int = 1
    merged: list[dict[str, Any]] | None = None


class Watcher(Protocol):
    """Looks at a file while it is parsed, and raises LimitError as soon as it is past a limit."""

    def check(self, builder: "Builder") -> None:
        """Called after every few hundred values."""

    def close(self, builder: "Builder") -> Any:
        """Return what to keep of the innermost collection, which is complete. Small, deep ones are left out."""


class _Anchored(NamedTuple):
    value: Any
    expanded: int
    json_bytes: int
    height: int


class Builder:
    """PyYAML's own composer recurses in C, which deep nesting can crash, and cannot be stopped halfway."""

    def __init__(self, watcher: Watcher | None) -> None:
        self.documents: list[Any] = []
        self.open: list[Collection] = []
        self.json_bytes = 0  # The least that all values so far would take as JSON.
        self._watcher = watcher
        self._anchors: dict[str, _Anchored] = {}
        self._expanded = 0
        self._aliased = 0

    def check(self) -> None:
        if self._watcher:
            self._watcher.check(self)

    def start(self, value: Any, anchor: str | None = None) -> None:
        if len(self.open) >= MAX_DEPTH:
            raise InputError(TOO_DEEP)
        key = NO_KEY if type(value) is dict else None
        self.open.append(Collection(value, key, anchor, self._expanded, self.json_bytes))
        self._expanded += _VALUE_SIZE
        self.json_bytes += 2

    def end(self) -> None:
        done = self.open[-1]
        for source in done.merged or ():
            for key, value in source.items():
                done.value.setdefault(key, value)
        self.json_bytes += not done.value  # It has no last value whose comma can count as its own.
        kept, size = done.value, self.json_bytes - done.bytes_before
        if done.anchor:
            self._anchors[done.anchor] = _Anchored(kept, self._expanded - done.expanded_before, size, done.height)
        if self._watcher and (size > _SMALL_BYTES or len(self.open) <= 3):
            kept = self._watcher.close(self)
        self.open.pop()
        self._add(kept, done.height)

    def scalar(self, value: Any, length: int, anchor: str | None = None) -> None:
        size = length + 3 if type(value) is str else 2
        self._expanded += _VALUE_SIZE + length
        self.json_bytes += size
        if anchor:
            self._anchors[anchor] = _Anchored(value, _VALUE_SIZE + length, size, 0)
        self._add(value, 0)

    def alias(self, anchor: str) -> None:
        found = self._anchors.get(anchor)
        if found is None:
            raise InputError(f"the alias {describe('*' + anchor)} names no anchor that is complete before it")
        self._aliased += found.expanded
        self._expanded += found.expanded
        if self._aliased > MAX_ALIASED_SIZE:
            raise InputError(f"its aliases expand to more than {MAX_ALIASED_SIZE >> 20} MiB; use fewer of them")
        if len(self.open) + found.height > MAX_DEPTH:
            raise InputError(TOO_DEEP)
        is_merged = any(each.key is MERGE for each in self.open[-2:])  # Its keys may all be overridden.
        self.json_bytes += 2 if is_merged else found.json_bytes
        self._add(found.value, found.height)

    def end_document(self) -> None:
        self._anchors.clear()

    def _add(self, value: Any, height: int) -> None:
        if not self.open:
            if value is not None:
                self.documents.append(value)
            return
        parent = self.open[-1]
        key = parent.key
        if height >= parent.height:
            parent.height = height + 1
        if key is None:
            parent.value.append(value)
        elif key is NO_KEY:
            if type(value) is not str and value is not MERGE:
                raise InputError(f"a key must be text, not {describe(value)}; is a template left unfilled?")
            if type(value) is str and value in parent.value:
                raise duplicate(value)
            parent.key = value
        elif key is MERGE:
            sources = value if isinstance(value, list) else [value]
            if not all(isinstance(source, dict) for source in sources):
                raise InputError('"<<" takes a mapping or a list of mappings')
            if parent.merged is not None:
                raise duplicate("<<")
            parent.merged, parent.key = sources, NO_KEY
        else:
            parent.value[key] = value
            parent.key = NO_KEY


def exact_number(text: str) -> float | Decimal:
    if len(text) > MAX_NUMBER_LENGTH or len(text.lower().partition("e")[2]) > 10:
        raise InputError(f"the number {describe(text)} is too long")
    exact, number = Decimal(text), float(text)
    return number if Decimal(repr(number)) == exact else exact


def check_text(text: str) -> None:
    if _NOT_TEXT.search(text):
        raise InputError(f"{describe(text)} has a NUL character or half of a surrogate pair; remove it")


def duplicate(key: str) -> InputError:
    return InputError(f"the key {describe(key)} appears twice in one mapping; remove one")
