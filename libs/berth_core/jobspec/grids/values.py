"""A grid's values: checking them, packing them, and finding those of one member."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import MAX_MEMBERS, Axis, Grid
from berth_core.syntax.steps import Steps

MAX_KEYS = 64
MAX_ROWS = 100_000
MAX_VALUE_BYTES = 4096

_ROWS_PER_PIECE = 64  # The ledger stores and reads whole pieces, so this cannot change.
_KEY = re.compile(r"[^\W\d][\w .-]{0,63}")
_DECIMAL_COMMA = re.compile(r"-?[0-9],[0-9]+(?:[eE][-+]?[0-9]+)?")

Values = Mapping[str, str]  # One member's, in the order of the keys.


class Table(NamedTuple):
    """An axis as it was given."""

    keys: Sequence[str]
    values: Sequence[str]  # Row after row.


def check_key(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise InputError(
            f"{describe(key)} cannot be a key; start with a letter, and use up to 64 letters, digits, spaces and _ - ."
        )
    return key


def read_axes(tables: Sequence[Table]) -> tuple[Axis, ...]:
    """Check all that can be told without reading the values."""
    if len(tables) > MAX_KEYS or sum(len(table.keys) for table in tables) > MAX_KEYS:
        raise InputError(f"the grid has more than {MAX_KEYS} keys; use fewer")
    seen: set[str] = set()
    for keys, values in tables:
        if not keys:
            raise InputError("an axis of the grid has no keys; name them")
        for key in map(check_key, keys):
            if key in seen:
                raise InputError(f'the key "{key}" is given twice; give it once, with all its values')
            seen.add(key)
        if not values:
            raise InputError(f'the key "{keys[0]}" has no values; give it one or more')
        if len(values) % len(keys):
            raise InputError(f"{len(values):,} values do not fill rows of {len(keys)} keys; complete the last row")
        if len(values) > MAX_ROWS * len(keys):
            raise InputError(f'the key "{keys[0]}" has more than {MAX_ROWS:,} values; submit them in several parts')
    axes = tuple(Axis(tuple(keys), len(values) // len(keys)) for keys, values in tables)
    if (size := size_of(axes)) > MAX_MEMBERS:
        lengths = " x ".join(f"{axis.length:,}" for axis in axes)
        raise InputError(f"the grid makes {lengths} = {size:,} members, and the limit is {MAX_MEMBERS:,}; use fewer")
    return axes


def size_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.length for axis in axes)


def pack(tables: Sequence[Table], used: Collection[str], warn: Callable[[str], None]) -> Steps[tuple[Grid, Values]]:
    """Return the grid, and each key's longest value. Only the values of the keys that are `used` get warnings."""
    axes = read_axes(tables)
    pieces = []
    longest: dict[str, str] = {}
    doubts: dict[str, str] = {}  # The first of each kind.
    for axis, table in zip(axes, tables, strict=True):
        width, first_seen = len(axis.keys), dict[tuple[str, ...], int]()
        for start in range(0, axis.length, _ROWS_PER_PIECE):
            cells = table.values[start * width : (start + _ROWS_PER_PIECE) * width]
            rows = [tuple(cells[at : at + width]) for at in range(0, len(cells), width)]
            for number, row in enumerate(rows, start + 1):
                if (first := first_seen.setdefault(row, number)) != number:
                    doubts.setdefault("twice", f"values {first} and {number} of {', '.join(axis.keys)} are the same")
                for key, value in zip(axis.keys, row, strict=True):
                    if "\0" in value or len(value.encode()) > MAX_VALUE_BYTES:
                        raise InputError(
                            f'value {number} of "{key}" must be at most {MAX_VALUE_BYTES:,} bytes, with no NUL among '
                            "them; put it in a file, and give the file's name"
                        )
                    if len(value) >= len(longest.get(key, "")):
                        longest[key] = value
                    if key in used and not value:
                        doubts.setdefault("empty", f"value {number} of {key} is empty")
                    elif key in used and "," in value and _DECIMAL_COMMA.fullmatch(value):
                        doubts.setdefault("comma", f"{key} has {describe(value)}, whose comma is not made a point")
            pieces.append(msgspec.json.encode(rows))
            yield
    for doubt in doubts.values():
        warn(f"in the grid, {doubt}")
    return Grid(axes, tuple(pieces)), longest


def pieces_for(axes: Sequence[Axis], indexes: Collection[int]) -> set[int]:
    """Return the numbers of the pieces that hold these members' values."""
    return {piece for index in indexes for _, piece, _ in _places(axes, index)}


def values_at(axes: Sequence[Axis], pieces: Mapping[int, bytes], indexes: Collection[int]) -> dict[int, Values]:
    rows = {number: msgspec.json.decode(piece) for number, piece in pieces.items()}
    return {
        index: {
            key: value
            for axis, piece, row in _places(axes, index)
            for key, value in zip(axis.keys, rows[piece][row], strict=True)
        }
        for index in indexes
    }


def _places(axes: Sequence[Axis], index: int) -> Iterator[tuple[Axis, int, int]]:
    """Yield each axis with a piece and a row in it. The last axis changes fastest."""
    stride, first_piece = size_of(axes), 0
    for axis in axes:
        stride //= axis.length
        piece, row = divmod(index // stride % axis.length, _ROWS_PER_PIECE)
        yield axis, first_piece + piece, row
        first_piece += math.ceil(axis.length / _ROWS_PER_PIECE)
