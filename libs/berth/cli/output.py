"""Writes reports. Tables are plain text that is never wrapped or cut, so that grep and awk can read them."""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime

# Control characters, line separators, surrogates, and the marks that reorder text on a terminal.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_WIDEST_PADDING = 64  # One very long name should not push every row off the screen.


def harmless(text: str) -> str:
    """Spell out the characters with which someone's text could steer the reader's terminal or forge a line."""
    return _UNSAFE.sub(lambda match: repr(match[0])[1:-1], text)


def dot_text(text: str) -> str:
    """Graphviz expands backslash escapes and HTML entities even in a quoted label."""
    return harmless(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def mermaid_text(text: str) -> str:
    """Mermaid reads HTML, Markdown, icons and directives in a label, so nearly all punctuation becomes an entity."""
    return re.sub(r"[^\w ,./()-]|_", lambda match: f"#{ord(match[0])};", harmless(text))


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, rest = divmod(round(seconds), 60)
    return "".join(f"{count}{unit}" for count, unit in zip((*divmod(minutes, 60), rest), "hms", strict=True) if count)


def tell(message: str) -> None:
    """Write to standard error."""
    with suppress(OSError):
        sys.stderr.write("".join(harmless(line) + "\n" for line in message.split("\n")))
        sys.stderr.flush()


def print_json(value: object, *, one_line: bool = False) -> None:
    print(json.dumps(value, default=_jsonable, indent=None if one_line else 2), flush=True)


def print_json_array(values: Iterable[object]) -> None:
    """One element a line, which the fast encoder can write. Nothing is printed if fetching them fails."""
    encode = json.JSONEncoder(default=_jsonable).encode
    lines = [encode(value) for value in values]
    print("[\n  " + ",\n  ".join(lines) + "\n]" if lines else "[]")


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    table = [[_cell(value) for value in row] for row in (*([header] if header else []), *rows)]
    widths = [min(max(map(_width, column)), _WIDEST_PADDING) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text stays text in a spreadsheet, and on one line. None is an empty cell, and times are as in JSON."""
    import csv

    from berth_core.syntax.csv_tables import as_text

    def cell(value: object) -> object:
        if isinstance(value, str):
            return harmless(as_text(value))
        return _jsonable(value) if isinstance(value, datetime) else value

    table = [[cell(value) for value in row] for row in (header, *rows)]
    csv.writer(sys.stdout, lineterminator="\n").writerows(table)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return "-" if value is None or value == "" else harmless(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _jsonable(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return vars(value)
