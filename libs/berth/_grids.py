"""Turns a GroupSpec's `grid` and `each` into axes."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice

from berth._errors import InvalidRequestError
from berth._messages import as_text, refusal, with_escapes, wrong_type
from berth._types import GroupSpec
from berth_api.v1.job_pb2 import GridAxis
from berth_core.errors import InputError
from berth_core.jobspec.grids.values import MAX_ROWS, Table, read_axes
from berth_core.jobspec.grids.written import MAX_FILE_BYTES, parse_rows


def axes(group: GroupSpec) -> list[GridAxis]:
    if not isinstance(group.grid, Mapping):
        raise wrong_type("group.grid", 'a mapping, such as {"C": [0.1, 1]}', group.grid)
    try:
        tables = [] if group.each is None else [_rows(group.each)]
        for key, values in group.grid.items():
            place = f'group.grid["{key}"]'
            texts = [as_text(value, place) for value in _listed(values, place, "a list of values")]
            tables.append(Table([as_text(key, "a key of group.grid")], texts))
        read_axes(tables)  # The server would refuse these only after an upload.
    except InputError as error:
        raise InvalidRequestError(str(error), "INVALID_ARGUMENT") from None
    return [GridAxis(keys=table.keys, values=table.values) for table in tables]


def _rows(each: object) -> Table:
    if isinstance(each, str | os.PathLike):
        name = with_escapes(os.fsdecode(each))
        try:
            with open(each, "rb") as file:
                return parse_rows(file.read(MAX_FILE_BYTES + 1), name)
        except OSError as error:
            raise InvalidRequestError(f'cannot read "{name}": {error.strerror}', "UNREADABLE_FILE") from None
    keys: list[object] = []
    values = []
    for number, row in enumerate(_listed(each, "group.each", "a CSV file's path, or a list of mappings")):
        place = f"group.each[{number}]"
        if not isinstance(row, Mapping):
            raise wrong_type(place, "a mapping of keys to values", row)
        keys = keys if number else list(row)
        if row.keys() != set(keys):
            raise refusal(place, "its keys are not those of the first row; give every row the same keys")
        values += [as_text(row[key], f'{place}["{key}"]') for key in keys]
    if not values:
        raise refusal("group.each", "it is empty; give it a row for each member")
    return Table([as_text(key, "a key of group.each") for key in keys], values)


def _listed(values: object, place: str, expected: str) -> list[object]:
    """Take only enough to tell that there are too many. A set is refused, since its order differs from run to run."""
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise wrong_type(place, expected, values)
    return list(islice(values, MAX_ROWS + 1))
