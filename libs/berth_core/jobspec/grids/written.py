"""Reads axes as people write them: KEY=A,B,C, or a CSV file."""

import re
from collections import Counter

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.grids.values import Table, check_key

MAX_FILE_BYTES = 8 * 2**20

_COMMA = re.compile(r"(?<!\\),")


def parse_axis(text: str) -> Table:
    key, equals, listed = text.partition("=")
    if not equals:
        raise InputError(f"{describe(text)} has no values; write KEY=A,B,C")
    key = check_key(key.strip())
    values = [value.strip().replace("\\,", ",") for value in _COMMA.split(listed)]
    if values == [""]:
        raise InputError(f'the key "{key}" has no values; write {key}=A,B,C')
    if "" in values:
        raise InputError(f'value {values.index("") + 1} of "{key}" is empty; remove the comma that is too many')
    if len(set(values)) < len(values):
        raise InputError(
            f'"{key}" has the value {describe(Counter(values).most_common(1)[0][0])} twice; remove one, '
            "or write \\, for a comma within a value"
        )
    return Table([key], values)


def parse_rows(content: bytes, filename: str) -> Table:
    from berth_core.syntax.csv_tables import read_any_table  # It loads the YAML reader, which --grid can do without.

    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{filename} is larger than {MAX_FILE_BYTES >> 20} MiB; submit its rows in several parts")
    keys, rows = read_any_table(content, filename, check_key)
    if not rows:
        raise InputError(f"{filename}: it has no rows; write the keys in the first row, and each member's values below")
    return Table(keys, [value for row in rows for value in row])
