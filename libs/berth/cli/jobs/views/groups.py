"""A group's members, in few words."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berth import JobState

_MAX_RANGES = 50


def describe_counts(counts: Mapping["JobState", int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)


def describe_indexes(indexes: Sequence[int], total: int) -> str:
    """Write sorted indexes as "1,3-5", and say how many of `total` are left out."""
    ranges: list[str] = []
    for _, pairs in groupby(enumerate(indexes), lambda pair: pair[1] - pair[0]):
        if len(ranges) == _MAX_RANGES:
            break
        run = [index for _, index in pairs]
        ranges.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
        total -= len(run)
    return ",".join(ranges) + (f' and {total:,} more; "-o json" has all' if total > 0 else "")
