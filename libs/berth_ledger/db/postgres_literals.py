"""Writes statements out whole, with their values, so that each exchange with PostgreSQL is one message.

The server times out a client that stalls within one message, but not one that stalls between the several messages
of a prepared statement or a COPY. It also plans each statement afresh, for the tables as they are now.
The quoting relies on UTF-8 and standard_conforming_strings, which every connection sets.
"""

import functools
from collections.abc import Sequence
from typing import Any

import msgspec

from berth_ledger.db.database import Row


def statement(sql: str, parameters: Sequence[object]) -> bytes:
    return _translate(sql) % tuple(map(_literal, parameters))


def insertion(table: str, columns: Sequence[str], rows: Sequence[Row]) -> bytes:
    values, varied = [], False
    for column in zip(*rows, strict=True):
        if column.count(column[0]) == len(rows):
            values.append(_literal(column[0]))
        else:
            values.append(b"unnest(%b)" % _array(column))
            varied = True
    source = b"" if varied else b" FROM generate_series(1, %d)" % len(rows)
    return f"INSERT INTO {table} ({', '.join(columns)}) SELECT ".encode() + b", ".join(values) + source


@functools.lru_cache(maxsize=512)
def _translate(sql: str) -> bytes:
    sql = sql.replace("%", "%%").replace("NOT IN ?", "!= ALL (?)").replace("IN ?", "= ANY (?)")
    return sql.replace("?", "%b").encode()


def _literal(value: object) -> bytes:
    match value:
        case None:
            return b"NULL"
        case int():
            return b"%d" % value if value >= 0 else b"(%d)" % value
        case float():
            return b"'%r'::float8" % value
        case str():
            return _quote(value.encode())
        case bytes():
            return b"'\\x%b'::bytea" % value.hex().encode()
        case []:
            return b"'{}'"
        case list():
            # The subquery hides the length. A long list would tempt the planner to read a whole table.
            return b"(SELECT %b)::%b[]" % (_array(value), _element_type(value))
    raise TypeError(f"the ledger cannot store a {type(value).__name__}")


def _quote(text: bytes) -> bytes:
    # PostgreSQL's text has no NUL.
    return b"'%b'" % text.replace(b"'", b"''").replace(b"\0", "\N{REPLACEMENT CHARACTER}".encode())


def _element_type(values: Sequence[Any]) -> bytes:
    types = set(map(type, values))
    for ours, theirs in ((str, b"text"), (bytes, b"bytea"), (float, b"float8")):
        if ours in types:
            return theirs
    return b"bigint"


def _array(values: Sequence[Any]) -> bytes:
    kind = _element_type(values)
    # JSON is far quicker to write, and with no escapes in it differs only in its brackets.
    elements = msgspec.json.encode(values)[1:-1]
    if kind == b"bytea" or b"\\" in elements or (kind == b"bigint" and b"e" in elements):  # In "true" or "false".
        elements = ",".join(map(_element, values)).encode()
    return b"%b::%b[]" % (_quote(b"{%b}" % elements), kind)


def _element(value: str | bytes | int | None) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, int):
        return f"{value:d}"
    text = f"\\x{value.hex()}" if isinstance(value, bytes) else value
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
