"""Turns a saved YAML or JSON file into plain data.

The result holds dicts with text keys, lists, text, ints, floats, bools and None. A number that a float would
change is a Decimal. Aliases share their objects, so treat the result as read-only.
"""

import codecs
import json
import re
from collections.abc import Callable
from typing import Any, cast

import yaml

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.syntax.document_builder import (
    MAX_NUMBER_LENGTH,
    MERGE,
    NO_KEY,
    Builder,
    LimitError,
    Watcher,
    check_text,
    exact_number,
)
from berth_core.syntax.json_reader import JsonReader
from berth_core.syntax.steps import Steps, finish

_EVENTS_PER_STEP = 128
# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BRACKET_FIRST = re.compile(r"\s*[{\[]")

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG_PREFIX = "tag:yaml.org,2002:"
_COLLECTION_TAGS = (None, _TAG_PREFIX + "map", _TAG_PREFIX + "seq")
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
    if "\r" in text:  # Far quicker to find than a pair, and no other thread runs during the search.
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined with `cat` have a byte order mark at the start of each part.
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{filename}, line {line}: it has a NUL character, so it is not text; save it as UTF-8")
    return text.removesuffix("\x1a")  # The end-of-file mark that `copy` adds on Windows.


def load_documents(content: bytes, filename: str, watcher: Callable[[], Watcher] | None = None) -> list[Any]:
    """Return the documents of a YAML or JSON file, without the empty ones."""
    return finish(parse_documents(decode_text(content, filename), filename, watcher))


def parse_documents(text: str, filename: str, watcher: Callable[[], Watcher] | None = None) -> Steps[list[Any]]:
    """Do the work of `load_documents` in steps. `watcher` is called anew for each syntax that is tried."""
    problem = ""
    if _BRACKET_FIRST.match(text):
        try:
            return (yield from _load_json(text, filename, Builder(watcher and watcher())))
        except json.JSONDecodeError as error:
            problem = f"{filename}, line {error.lineno}, column {error.colno}: this is not valid JSON: {error.msg}"
    try:
        # YAML can start with a bracket too.
        return (yield from _load_yaml(text, filename, Builder(watcher and watcher())))
    except InputError as error:
        if not problem or isinstance(error, LimitError) or filename.lower().endswith((".yaml", ".yml")):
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


def _load_json(text: str, filename: str, builder: Builder) -> Steps[list[Any]]:
    try:
        yield from JsonReader(text, builder).read()
    except LimitError:
        raise
    except InputError as error:
        raise InputError(f"{filename}, document {len(builder.documents) + 1}: {error}") from None
    return builder.documents


class _Stream:
    """Hands libyaml a piece at a time. It then copies no whole file, and other threads can run during a long value."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def read(self, size: int) -> str:
        self._at += size
        return self._text[self._at - size : self._at]


def _load_yaml(text: str, filename: str, builder: Builder) -> Steps[list[Any]]:
    try:
        next_event: Callable[[], Any] = _Loader(cast(Any, _Stream(text))).get_event
        while _take_events(next_event, builder, filename):
            builder.check()
            yield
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


def _take_events(next_event: Callable[[], Any], builder: Builder, filename: str) -> bool:
    """Do one step, and say whether there are more."""
    for _ in range(_EVENTS_PER_STEP):
        event = next_event()
        kind = type(event)
        try:
            if kind is yaml.ScalarEvent:
                builder.scalar(_scalar(event, builder), len(event.value), event.anchor)
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                if event.tag not in _COLLECTION_TAGS:
                    raise _unsupported_tag(event.tag)
                builder.start({} if kind is yaml.MappingStartEvent else [], event.anchor)
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                builder.end()
            elif kind is yaml.AliasEvent:
                builder.alias(event.anchor or "")
            elif kind is yaml.DocumentEndEvent:
                builder.end_document()
            elif kind is yaml.StreamEndEvent:
                return False
        except LimitError:
            raise
        except InputError as error:
            line = event.start_mark.line if event.start_mark else 0
            raise InputError(f"{filename}, line {line + 1}: {error}") from None
    return True


def _scalar(event: Any, builder: Builder) -> Any:
    text: str = event.value
    if event.style == '"':  # Only here can an escape spell what the file itself may not hold.
        check_text(text)
    if tag := event.tag:
        if tag in ("!", _TAG_PREFIX + "str", _TAG_PREFIX + "timestamp"):
            return text
        if tag.removeprefix(_TAG_PREFIX) not in ("int", "float", "bool", "null", "merge"):
            raise _unsupported_tag(tag)
    elif event.style:
        return text
    if builder.open and builder.open[-1].key is NO_KEY:
        return MERGE if text == "<<" and not event.anchor else text
    return _plain_value(text)


def _plain_value(text: str) -> Any:
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if text[0] in "0123456789+-." and len(text) <= MAX_NUMBER_LENGTH:
        if text.isdigit() and text.isascii() and (text[0] != "0" or len(text) == 1):
            return int(text)
        if match := _INTEGER.fullmatch(text):
            return int(text.replace("_", ""), 8 if match["octal"] else 0)
        if _FRACTION.fullmatch(text):
            return exact_number(text)
    return text


def _unsupported_tag(tag: str) -> InputError:
    return InputError(f"the YAML tag {describe(tag)} is not supported; remove it, or put the value in quotes")
