"""Reads CSV as people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.syntax.yaml_json import decode_text

# Skipping any other unknown column could hide a misspelt one.
_FOR_PEOPLE = ("comment", "comments", "description", "note", "notes", "remark", "remarks")
_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_HEADER_SEARCH_ROWS = 50
# Spreadsheets write 4 as 4.0 or 4,00. With three zeros, it could as well mean 4000.
_WHOLE_NUMBER = re.compile(r"\+?([0-9]{1,18})(?:[.,]0{1,2})?")
_SCIENTIFIC = re.compile(r"([0-9])[.,]([0-9]{1,17})[eE]\+?([0-9]{1,2})")


class Row(NamedTuple):
    filename: str
    line: int
    cells: Mapping[str, str]  # Every column of the file, by its known name, without padding.

    def text(self, column: str) -> str:
        """Return a cell, which is empty if the file has no such column."""
        return self.cells.get(column, "")

    def integer(self, column: str, default: int | None = None) -> int:
        """Return a whole number of zero or more. Without a default, the cell must be filled."""
        text = self.cells.get(column, "")
        if not text and default is not None:
            return default
        if match := _WHOLE_NUMBER.fullmatch(text):
            return int(match[1])
        # 3.2000E+04 shows every digit, whereas 2.6214E+05 has lost one.
        if (match := _SCIENTIFIC.fullmatch(text)) and len(match[2].rstrip("0")) <= int(match[3]) <= len(match[2]):
            return int(match[1] + match[2][: int(match[3])])
        raise self.error(column, "write a whole number of zero or more in plain digits, such as 4000")

    def error(self, column: str, remedy: str) -> InputError:
        value = describe(text) if (text := self.text(column)) else "empty"
        return InputError(f"{self.filename}, line {self.line}: {column} is {value}; {remedy}")


def read_table(
    content: bytes,
    filename: str,
    columns: Collection[str],
    *,
    required: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> list[Row]:
    """Return the rows under the header. A column of notes is skipped, and any other unknown one is refused.

    `aliases` maps another heading to one of `columns`. Titles above the header and empty rows are skipped.
    """
    text = decode_text(content, filename)
    known = {_normalise(heading): column for heading, column in ({c: c for c in columns} | dict(aliases or {})).items()}
    separator, header_line = _find_header(text, filename, known)
    records = _records(text, filename, separator)
    headings = next(cells for line, cells in records if line == header_line)
    names = _name_columns(headings, f"{filename}, line {header_line}", known, required)
    # The first column may number the rows.
    unnamed = [index for index, name in enumerate(names) if not name and index and not headings[index]]
    rows = []
    for line, cells in records:
        if cells == headings or _is_comment(cells):  # Files that were joined repeat their header.
            continue
        cells += [""] * (len(names) - len(cells))
        if stray := next(filter(None, [cells[index] for index in unnamed] + cells[len(names) :]), None):
            raise _without_heading(stray, f"{filename}, line {line}", separator)
        rows.append(Row(filename, line, dict(zip(names, cells, strict=False))))
    return rows


def read_any_table(content: bytes, filename: str, check: Callable[[str], object]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows of a table whose first row names any columns that pass `check`."""
    text = decode_text(content, filename)
    if declared := _SEPARATOR_LINE.match(text):
        text = "\n" + text[declared.end() :]
    first = re.search(r"^[^#\w\n]*\w.*", text, re.MULTILINE)
    separator = declared[1] if declared else max(_SEPARATORS, key=(first[0] if first else "").count)
    # A quote that is never closed takes in this last row, and so is noticed.
    *records, _ = _records(f"{text}\nend{separator}end", filename, separator)
    start = next((at for at, (_, cells) in enumerate(records) if not _is_comment(cells)), None)
    if start is None:
        raise InputError(f"{filename}: it is empty; start with a row that names the columns")
    header_line, headings = records[start]
    named = {at: heading for at, heading in enumerate(headings) if heading}
    try:
        for heading in named.values():
            check(heading)
    except InputError as error:
        raise InputError(f"{filename}, line {header_line}, which names the columns: {error}") from None
    rows = []
    for line, cells in records[start + 1 :]:
        if len(named) > 1 and (cells == headings or _is_comment(cells)):  # In a lone column, either may be a value.
            continue
        for at, cell in enumerate(cells):
            if cell and at not in named and (at or not cell.isdecimal()):  # The first column may number the rows.
                stray = _without_heading(cell, f"{filename}, line {line}", separator)
                raise InputError(f"{stray}. Line {header_line} is read as the headings; if it is a title, remove it")
        if len(cells) <= max(named):
            raise InputError(
                f"{filename}, line {line}: it ends before the column {describe(named[max(named)])}; "
                f"give it a cell for each column, with {separator!r} between them"
            )
        rows.append([cells[at] for at in named])
    return list(named.values()), rows


def _without_heading(cell: str, where: str, separator: str) -> InputError:
    return InputError(
        f"{where}: {describe(cell)} has no column heading; "
        f"remove it, or put quotes around a value that contains {separator!r}"
    )


def _normalise(heading: str) -> str:
    return re.sub(r"[\s_-]+", "", heading.lstrip("#").casefold())


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[1:])


def _records(text: str, filename: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the line on which it starts."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            if reader.line_num > line and any(separator in cell and "\n" in cell for cell in record):
                raise csv.Error("a quoted value runs over several rows")
            cells = [cell.strip() for cell in record]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{filename}, line {line}: {error}; check that every quote is closed") from None


def _find_header(text: str, filename: str, known: Mapping[str, str]) -> tuple[str, int]:
    """Return the separator and the first line that together show the most known headings."""
    best_count, best = 0, ("", 0)
    unreadable = None
    for separator in _SEPARATORS:
        try:
            for line, cells in islice(_records(text, filename, separator), _HEADER_SEARCH_ROWS):
                count = len({known.get(_normalise(cell)) for cell in cells} - {None})
                if count > best_count:
                    best_count, best = count, (separator, line)
        except InputError as error:
            unreadable = unreadable or error
    if not best_count:
        choices = ", ".join(dict.fromkeys(known.values()))
        raise unreadable or InputError(
            f"{filename}: no header row found; start with a row that names some of: {choices}"
        )
    return best


def _name_columns(headings: list[str], where: str, known: Mapping[str, str], required: Collection[str]) -> list[str]:
    names: list[str] = []
    for heading in headings:
        name = known.get(_normalise(heading), "")
        if heading and not name and _normalise(heading) not in _FOR_PEOPLE:
            guess = nearest(_normalise(heading), known)
            choices = ", ".join(dict.fromkeys(known.values()))
            remedy = f'did you mean "{known[guess]}"?' if guess else f"remove it, or use one of: {choices}"
            raise InputError(f'{where}: unknown column "{heading}"; {remedy}')
        if name and name in names:
            raise InputError(f'{where}: the column "{heading}" repeats "{headings[names.index(name)]}"; remove one')
        names.append(name)
    for name in required:
        if name not in names:
            raise InputError(f'{where}: the column "{name}" is missing; add it')
    return names


def as_text(cell: str) -> str:
    """For a cell that is written: keep a spreadsheet from taking it for a formula. One quote can always be undone."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else cell
