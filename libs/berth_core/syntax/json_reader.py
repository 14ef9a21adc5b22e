"""Reads JSON in short steps. The standard decoder gets the values that are small, and larger ones are walked here."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.syntax.document_builder import (
    MAX_DEPTH,
    MAX_NUMBER_LENGTH,
    TOO_DEEP,
    Builder,
    check_text,
    duplicate,
    exact_number,
)

_WINDOW = 4096  # Characters. A value that is no longer is decoded in one call.
_STEP = 512
_SPACE_BETWEEN_DOCUMENTS = re.compile(r"\s*")
_SPACE = re.compile(r"[ \t\n\r]*")


class JsonReader:
    def __init__(self, text: str, builder: Builder) -> None:
        self._text = text
        self._builder = builder
        self._at = 0
        self._paused_at = 0
        self._decode = json.JSONDecoder(
            object_pairs_hook=functools.partial(_json_object, {}),
            parse_float=exact_number,
            parse_int=_json_int,
            parse_constant=_json_constant,
        ).raw_decode

    def read(self) -> Iterator[None]:
        """Raise JSONDecodeError for bad syntax, and InputError for what Berth does not take."""
        while self._peek(_SPACE_BETWEEN_DOCUMENTS):
            if not self._take_small():
                yield from self._walk()
            if self._is_step_over():
                self._builder.check()
                yield

    def _take_small(self) -> bool:
        """Take the next value, unless it is a collection that is long or has a mistake."""
        text, at, builder = self._text, self._at, self._builder
        if not text.startswith(("{", "["), at):
            value, self._at = self._decode(text, at)
            if type(value) is str:
                check_text(value)
            builder.scalar(value, len(value) if type(value) is str else 0)
            return True
        if text.startswith(("[]", "{}"), at):
            builder.start([] if text[at] == "[" else {})
            builder.end()
            self._at += 2
            return True
        try:
            value, length = self._decode(text[at : at + _WINDOW])
        except (json.JSONDecodeError, RecursionError):
            return False
        size = _checked_size(value, len(builder.open))
        builder.start(value)
        builder.json_bytes += size - 2
        builder.end()
        self._at += length
        return True

    def _walk(self) -> Iterator[None]:
        yield  # The attempt to decode it whole was a step.
        is_mapping = self._text[self._at] == "{"
        closing = "}" if is_mapping else "]"
        self._builder.start({} if is_mapping else [])
        self._at += 1
        has_more = self._peek() != closing
        while has_more:
            if is_mapping:
                self._take_key()
            if not self._take_small():
                yield from self._walk()
            if self._is_step_over():
                self._builder.check()
                yield
            if has_more := self._peek() != closing:
                self._pass(",")
        self._at += 1
        self._builder.end()

    def _take_key(self) -> None:
        if self._peek() != '"':
            raise json.JSONDecodeError("Expecting property name enclosed in double quotes", self._text, self._at)
        self._take_small()
        self._peek()
        self._pass(":")

    def _pass(self, delimiter: str) -> None:
        if not self._text.startswith(delimiter, self._at):
            raise json.JSONDecodeError(f"Expecting '{delimiter}' delimiter", self._text, self._at)
        self._at += 1
        self._peek()

    def _peek(self, space: re.Pattern[str] = _SPACE) -> str:
        """Skip white space, and return the next character, if there is one."""
        character = self._text[self._at : self._at + 1]
        if character.isspace() and (skipped := space.match(self._text, self._at)):
            self._at = skipped.end()
            return self._text[self._at : self._at + 1]
        return character

    def _is_step_over(self) -> bool:
        if self._at - self._paused_at < _STEP:
            return False
        self._paused_at = self._at
        return True


def _json_object(known_keys: dict[str, str], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The decoder shares equal keys only within one call, so each item of a long list would have copies."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise duplicate(key)
        check_text(key)
        mapping[known_keys.setdefault(key, key)] = value
    return mapping


def _json_int(text: str) -> int:
    if len(text) > MAX_NUMBER_LENGTH:
        raise InputError(f"the number {describe(text)} is too long")
    return int(text)


def _json_constant(text: str) -> None:
    raise InputError(f"{text} is not a number that JSON allows")


def _checked_size(value: object, depth: int) -> int:
    """Return the least that a value takes as JSON, counted as Builder does."""
    if isinstance(value, str):
        check_text(value)
        return len(value) + 3
    if not isinstance(value, dict | list):
        return 2
    if depth >= MAX_DEPTH:
        raise InputError(TOO_DEEP)
    size = 2 + sum(map(len, value)) + 3 * len(value) if isinstance(value, dict) else 2
    for child in value.values() if isinstance(value, dict) else value:
        size += _checked_size(child, depth + 1)
    return size
