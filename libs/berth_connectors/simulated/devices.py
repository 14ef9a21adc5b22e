"""Which of a simulated node's GPUs each started run has.

Nothing here knows how many GPUs a node has, or how full one is. So an overbooked node shows in the journal, as a number
past its last device or as shares that add up to more than one.
"""

import functools
import itertools
from collections import Counter

from berth_core.model import GPU, GPU_SHARE, Shape

MAX_NUMBERED = 1024  # A run with more GPUs than this gets no numbers.

Numbers = tuple[int, ...]


class Devices:
    def __init__(self) -> None:
        self._taken: dict[str, int] = {}  # By node, a bit for each device.
        self._shared: dict[tuple[str, int], Numbers] = {}  # By node and slot.
        self._sharers: Counter[tuple[str, int]] = Counter()

    def take(self, node: str, shape: Shape, slot: int, recorded: Numbers = ()) -> Numbers:
        """Return the run's devices: those `recorded` earlier, else its slot's, else the lowest untouched ones."""
        count, is_share = _wanted(shape)
        if not count:
            return ()
        if is_share:
            self._sharers[node, slot] += 1
            if (node, slot) in self._shared:
                return self._shared[node, slot]
        taken = self._taken.get(node, 0)
        numbers = recorded or _lowest_untouched(taken, count)
        self._taken[node] = taken | _bits(numbers)
        if is_share:
            self._shared[node, slot] = numbers
        return numbers

    def give_back(self, node: str, slot: int, numbers: Numbers) -> None:
        if self._shared.get((node, slot)) == numbers:
            self._sharers[node, slot] -= 1
            if self._sharers[node, slot]:
                return
            del self._sharers[node, slot], self._shared[node, slot]
        self._taken[node] &= ~_bits(numbers)


@functools.lru_cache(maxsize=1024)
def _wanted(shape: Shape) -> tuple[int, bool]:
    requests = dict(shape.requests)
    if GPU_SHARE in requests:
        return 1, True
    count = requests.get(GPU, 0)
    return count if count <= MAX_NUMBERED else 0, False


@functools.lru_cache(maxsize=1024)
def _lowest_untouched(taken: int, count: int) -> Numbers:
    return tuple(itertools.islice((number for number in itertools.count() if not taken >> number & 1), count))


@functools.lru_cache(maxsize=1024)
def _bits(numbers: Numbers) -> int:
    return sum(1 << number for number in numbers)
