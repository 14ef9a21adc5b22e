"""Writes statements out whole, with their values, so that each exchange with PostgreSQL is one message.

The server times out a client that stalls within one message, but not one that stalls between the several messages
of a prepared statement or a COPY. It also plans each statement afresh, for the tables as they are now.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
from psycopg.abc import AdaptContext
from psycopg.sql import Literal

from berth_ledger.db.database import Row

# A list travels as one JSON text, since psycopg would take a step in Python for each element.
_ELEMENTS = {
    str: b"json_array_elements_text(%b)",
    bytes: b"decode(json_array_elements_text(%b), 'base64')",
    float: b"json_array_elements_text(%b)::float8",
    int: b"json_array_elements_text(%b)::bigint",
}


def statement(context: AdaptContext, sql: str, parameters: Sequence[object]) -> bytes:
    return _translate(sql) % tuple(_parameter(context, each) for each in parameters)


def insertion(context: AdaptContext, table: str, columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    values, varied = [], False
    for column in zip(*rows, strict=True):
        same = column.count(column[0]) == len(rows)
        values.append(_parameter(context, column[0]) if same else _elements(context, column))
        varied |= not same
    source = b"" if varied else b" FROM generate_series(1, %d)" % len(rows)
    return f"INSERT INTO {table} ({', '.join(columns)}) SELECT ".encode() + b", ".join(values) + source


@functools.lru_cache(maxsize=512)
def _translate(sql: str) -> bytes:
    sql = sql.replace("%", "%%").replace("NOT IN ?", "!= ALL (?)").replace("IN ?", "= ANY (?)")
    return sql.replace("?", "%b").encode()


def _parameter(context: AdaptContext, value: object) -> bytes:
    if isinstance(value, list):
        # The subquery hides the length. A long list would tempt the planner to read a whole table.
        return b"ARRAY(SELECT %b)" % _elements(context, value) if value else b"'{}'"
    if value is None:
        return b"NULL"
    if isinstance(value, int):
        return b" %d" % value  # The space keeps a minus sign from joining one before it, which would begin a comment.
    return Literal(storable(value)).as_bytes(context)


def _elements(context: AdaptContext, values: Sequence[Any]) -> bytes:
    """Return an expression that gives a row for each value."""
    types = set(map(type, values))
    encoded = msgspec.json.encode(values)
    if bool in types or b"\\u0000" in encoded:
        encoded = msgspec.json.encode(list(map(storable, values)))
    kind = next((kind for kind in _ELEMENTS if kind in types), int)
    return _ELEMENTS[kind] % Literal(encoded.decode()).as_bytes(context)


def storable(value: object) -> object:
    """Flags and enumerations are stored as numbers, and PostgreSQL's text has no NUL."""
    if isinstance(value, str):
        return value.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return int(value) if isinstance(value, int) else value
