"""Turns a saved YAML or JSON file into plain data.

The result holds dicts with text keys, lists, text, ints, floats, bools and None. A number that a float would
change is a Decimal. Aliases share their objects, so treat the result as read-only.
"""

import codecs
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import yaml

from berth_core.error_text import describe
from berth_core.errors import InputError

MAX_DEPTH = 64
MAX_ALIASED_SIZE = 32 * 2**20  # What a file's aliases may expand to, in characters.

_VALUE_SIZE = 8  # What any value counts for, so that empty ones cannot be multiplied for free.
_MAX_NUMBER_LENGTH = 100
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep; flatten it"
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SPACE = re.compile(r"\s*")

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG_PREFIX = "tag:yaml.org,2002:"
# As kubectl reads them, except that a lone y or n stays text. So do dates, 1:30, .inf and .nan.
_KEYWORDS: dict[str, bool | None] = {
    spelling: value
    for words, value in (("true yes on", True), ("false no off", False), ("null ~ ", None))
    for word in words.split(" ")
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[+-]?(?:0|[1-9][0-9_]*|(?P<octal>0o?[0-7]+)|0x[0-9a-fA-F]+|0b[01]+)")
_FRACTION = re.compile(r"[+-]?(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-][0-9]{1,4})?")
_HINTS = {
    "```": "remove the Markdown fence",
    "\xa0": "replace the no-break spaces with plain ones",
    "\t": "indent with spaces, not tabs",
}
_MERGE = object()
_NO_KEY = object()


def decode_text(content: bytes, filename: str) -> str:
    """Return the text of a file saved as UTF-8, UTF-16 or UTF-32, with every line ending in a line feed."""
    encoding = _encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{filename}, line {line}: this is not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{filename}, line {line}: it has a NUL character, so it is not text; save it as UTF-8")
    return text.removesuffix("\x1a")  # The end-of-file mark that `copy` adds on Windows.


def load_documents(content: bytes, filename: str) -> list[Any]:
    """Return the documents of a YAML or JSON file, without the empty ones."""
    text = decode_text(content, filename)
    if not text.lstrip().startswith(("{", "[")):
        return _load_yaml(text, filename)
    try:
        return _load_json(text, filename)
    except json.JSONDecodeError as error:
        problem = f"{filename}, line {error.lineno}, column {error.colno}: this is not valid JSON: {error.msg}"
    try:
        return _load_yaml(text, filename)  # YAML can start with a bracket too.
    except InputError:
        if filename.lower().endswith((".yaml", ".yml")):
            raise
        raise InputError(problem) from None


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows as a zero byte beside each of the first characters.
    match [byte == 0 for byte in content[:4]]:
        case [False, True, False, True]:
            return "utf-16-le"
        case [True, False, True, False]:
            return "utf-16-be"
    return "utf-8"


def _exact_number(text: str) -> float | Decimal:
    if len(text) > _MAX_NUMBER_LENGTH or len(text.lower().partition("e")[2]) > 10:
        raise InputError(f"the number {describe(text)} is too long")
    exact, number = Decimal(text), float(text)
    return number if Decimal(repr(number)) == exact else exact


def _check_text(text: str) -> None:
    if _NOT_TEXT.search(text):
        raise InputError(f"{describe(text)} has a NUL character or half of a surrogate pair; remove it")


def _duplicate(key: str) -> InputError:
    return InputError(f"the key {describe(key)} appears twice in one mapping; remove one")


def _load_json(text: str, filename: str) -> list[Any]:
    decoder = json.JSONDecoder(
        object_pairs_hook=_json_object, parse_float=_exact_number, parse_int=_json_int, parse_constant=_json_constant
    )
    documents: list[Any] = []
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            document, position = decoder.raw_decode(text, space.end())
            _check_json(document, 0)
        except (InputError, RecursionError) as error:
            problem = error if isinstance(error, InputError) else _TOO_DEEP
            raise InputError(f"{filename}, document {len(documents) + 1}: {problem}") from None
        if document is not None:
            documents.append(document)
    return documents


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _duplicate(key)
        _check_text(key)
        mapping[key] = value
    return mapping


def _json_int(text: str) -> int:
    if len(text) > _MAX_NUMBER_LENGTH:
        raise InputError(f"the number {describe(text)} is too long")
    return int(text)


def _json_constant(text: str) -> None:
    raise InputError(f"{text} is not a number that JSON allows")


def _check_json(value: object, depth: int) -> None:
    if isinstance(value, str):
        _check_text(value)
    elif isinstance(value, dict | list):
        if depth >= MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        for child in value.values() if isinstance(value, dict) else value:
            _check_json(child, depth + 1)


def _load_yaml(text: str, filename: str) -> list[Any]:
    builder = _Builder()
    try:
        for event in yaml.parse(text, _Loader):
            try:
                builder.take(event)
            except InputError as error:
                line = event.start_mark.line if event.start_mark else 0
                raise InputError(f"{filename}, line {line + 1}: {error}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, column = (mark.line, mark.column) if mark else (0, 0)
        problem = " ".join(filter(None, (error.problem, error.context)))
        problem += _hint(text, line)
        raise InputError(
            f"{filename}, line {line + 1}, column {column + 1}: this is not valid YAML: {problem}"
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(0, text.find(chr(error.character)))) + 1
        raise InputError(f"{filename}, line {line}: remove the control character U+{error.character:04X}") from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{filename}: this is not valid YAML: {error}") from None
    return builder.documents


def _hint(text: str, line: int) -> str:
    """Name the likely cause of a syntax error, which can be a line before the one that the parser blames."""
    nearby = "\n".join(text.split("\n", line + 1)[max(0, line - 1) : line + 1])
    if text.lstrip().startswith("//"):
        return "; remove the // comment"
    return next((f"; {hint}" for sign, hint in _HINTS.items() if sign in nearby), "")


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


@dataclass(slots=True)
class _Collection:
    """A mapping or list whose end has not come yet."""

    value: Any
    anchor: str | None
    size: int = _VALUE_SIZE
    height: int = 1
    key: Any = _NO_KEY
    merged: list[dict[str, Any]] | None = None


class _Builder:
    """Builds documents from parser events. PyYAML's own composer recurses in C, which deep nesting can crash."""

    def __init__(self) -> None:
        self.documents: list[Any] = []
        self._open: list[_Collection] = []
        self._anchors: dict[str, _Anchored] = {}
        self._aliased_size = 0

    def take(self, event: Any) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._add(self._scalar(event), _VALUE_SIZE + len(event.value), 0, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            if event.tag not in (None, _TAG_PREFIX + "map", _TAG_PREFIX + "seq"):
                raise _unsupported_tag(event.tag)
            if len(self._open) >= MAX_DEPTH:
                raise InputError(_TOO_DEEP)
            self._open.append(_Collection({} if isinstance(event, yaml.MappingStartEvent) else [], event.anchor))
        elif isinstance(event, yaml.CollectionEndEvent):
            done = self._open.pop()
            for source in done.merged or ():
                for key, value in source.items():
                    done.value.setdefault(key, value)
            self._add(done.value, done.size, done.height, done.anchor)
        elif isinstance(event, yaml.AliasEvent):
            self._add(*self._follow(event.anchor or ""), None)
        elif isinstance(event, yaml.DocumentEndEvent):
            self._anchors.clear()

    def _scalar(self, event: Any) -> Any:
        text: str = event.value
        if event.style == '"':  # Only here can an escape spell what the file itself may not hold.
            _check_text(text)
        if event.tag in ("!", _TAG_PREFIX + "str", _TAG_PREFIX + "timestamp"):
            return text
        if event.tag and event.tag.removeprefix(_TAG_PREFIX) not in ("int", "float", "bool", "null", "merge"):
            raise _unsupported_tag(event.tag)
        if event.style and not event.tag:
            return text
        if self._open and self._open[-1].key is _NO_KEY and isinstance(self._open[-1].value, dict):
            return _MERGE if text == "<<" and not event.anchor else text
        return _plain_value(text)

    def _follow(self, anchor: str) -> _Anchored:
        found = self._anchors.get(anchor)
        if found is None:
            raise InputError(f"the alias {describe('*' + anchor)} names no anchor that is complete before it")
        self._aliased_size += found.size
        if self._aliased_size > MAX_ALIASED_SIZE:
            raise InputError(f"its aliases expand to more than {MAX_ALIASED_SIZE >> 20} MiB; use fewer of them")
        if len(self._open) + found.height > MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        return found

    def _add(self, value: Any, size: int, height: int, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = _Anchored(value, size, height)
        if not self._open:
            if value is not None:
                self.documents.append(value)
            return
        parent = self._open[-1]
        parent.size += size
        if height >= parent.height:
            parent.height = height + 1
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key is _NO_KEY:
            if value is not _MERGE and not isinstance(value, str):
                raise InputError(f"a key must be text, not {describe(value)}; is a template left unfilled?")
            if isinstance(value, str) and value in parent.value:
                raise _duplicate(value)
            parent.key = value
        elif parent.key is _MERGE:
            sources = value if isinstance(value, list) else [value]
            if not all(isinstance(source, dict) for source in sources):
                raise InputError('"<<" takes a mapping or a list of mappings')
            if parent.merged is not None:
                raise _duplicate("<<")
            parent.merged, parent.key = sources, _NO_KEY
        else:
            parent.value[parent.key] = value
            parent.key = _NO_KEY


def _plain_value(text: str) -> Any:
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if text[0] in "0123456789+-." and len(text) <= _MAX_NUMBER_LENGTH:
        if match := _INTEGER.fullmatch(text):
            return int(text.replace("_", ""), 8 if match["octal"] else 0)
        if _FRACTION.fullmatch(text):
            return _exact_number(text)
    return text


def _unsupported_tag(tag: str) -> InputError:
    return InputError(f"the YAML tag {describe(tag)} is not supported; remove it, or put the value in quotes")
