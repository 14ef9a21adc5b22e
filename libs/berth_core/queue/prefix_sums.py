"""A sorted list that can add up the weights of all that comes before an item."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, Generic, Protocol, TypeVar


class _Ordered(Protocol):
    def __lt__(self, other: Any, /) -> bool: ...


Item = TypeVar("Item", bound=_Ordered)
_CHUNK = 256


class PrefixSums(Generic[Item]):
    """Kept in chunks, each with its sum, so that no change touches more than one."""

    __slots__ = ("_chunks", "_lasts", "_sums", "_weights", "total")

    def __init__(self) -> None:
        self._chunks: list[list[Item]] = []
        self._weights: list[list[int]] = []
        self._sums: list[int] = []
        self._lasts: list[Item] = []  # No item of a chunk is greater, and each of the next chunk is.
        self.total = 0

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def __getitem__(self, index: int) -> Item:
        ends = list(accumulate(map(len, self._chunks)))
        at = bisect_left(ends, index + 1)
        return self._chunks[at][index - ends[at]]

    def add(self, item: Item, weight: int) -> None:
        self.total += weight
        lasts = self._lasts
        if lasts and not lasts[-1] < item:
            at = bisect_left(lasts, item)
            index = bisect_left(self._chunks[at], item)
            self._chunks[at].insert(index, item)
            self._weights[at].insert(index, weight)
            self._sums[at] += weight
            if len(self._chunks[at]) > 2 * _CHUNK:
                self._split(at)
        elif lasts and len(self._chunks[-1]) < _CHUNK:
            self._chunks[-1].append(item)
            self._weights[-1].append(weight)
            self._sums[-1] += weight
            lasts[-1] = item
        else:
            self._chunks.append([item])
            self._weights.append([weight])
            self._sums.append(weight)
            lasts.append(item)

    def remove(self, item: Item) -> None:
        chunk = self._chunks[0]
        if chunk[0] is item:
            at = index = 0
        else:
            at = bisect_left(self._lasts, item)
            chunk = self._chunks[at]
            index = bisect_left(chunk, item)
        del chunk[index]
        weight = self._weights[at].pop(index)
        self.total -= weight
        if chunk:
            self._sums[at] -= weight
        else:
            del self._chunks[at], self._weights[at], self._sums[at], self._lasts[at]

    def before(self, bound: Item) -> int:
        """Add up the weights of the items that sort before a bound."""
        if len(self._chunks) == 1:
            return sum(self._weights[0][: bisect_left(self._chunks[0], bound)])
        at = bisect_left(self._lasts, bound)
        if at == len(self._lasts):
            return self.total
        return sum(self._weights[at][: bisect_left(self._chunks[at], bound)], sum(self._sums[:at]))

    def ceiling(self) -> Item | None:
        """Return an item, perhaps one that was removed, than which none is greater. None if the list is empty."""
        return self._lasts[-1] if self._lasts else None

    def walk(self, mask: int) -> Iterator[tuple[Item, int]]:
        """Yield each item whose weight has a bit of the mask, with the sum of all weights before it."""
        start = 0
        for chunk, weights, total in zip(self._chunks, self._weights, self._sums, strict=True):
            if total & mask:
                passed = start
                for item, weight in zip(chunk, weights, strict=True):
                    if weight & mask:
                        yield item, passed
                    passed += weight
            start += total

    def reweigh(self, weigh: Callable[[Item], int]) -> None:
        self._weights = [list(map(weigh, chunk)) for chunk in self._chunks]
        self._sums = list(map(sum, self._weights))
        self.total = sum(self._sums)

    def validate_state(self, items: list[Item], weigh: Callable[[Item], int]) -> None:
        """Check that the list holds exactly these items, in order and with these weights."""
        assert [item for chunk in self._chunks for item in chunk] == sorted(items), "the items of a sorted list"
        assert self._weights == [list(map(weigh, chunk)) for chunk in self._chunks], "weights"
        assert self._sums == list(map(sum, self._weights)), "sums of weights"
        assert self.total == sum(self._sums), "sums of weights"
        assert not any(last < chunk[-1] for last, chunk in zip(self._lasts, self._chunks, strict=True)), "chunk bounds"
        assert all(last < chunk[0] for last, chunk in zip(self._lasts, self._chunks[1:], strict=False)), "chunk bounds"

    def _split(self, at: int) -> None:
        chunk, weights = self._chunks[at], self._weights[at]
        self._chunks[at : at + 1] = chunk[:_CHUNK], chunk[_CHUNK:]
        self._weights[at : at + 1] = weights[:_CHUNK], weights[_CHUNK:]
        self._sums[at : at + 1] = sum(weights[:_CHUNK]), sum(weights[_CHUNK:])
        self._lasts.insert(at, chunk[_CHUNK - 1])
