"""What the plugins that guard GPUs, and their like, have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from berth_core.model import Shape

K = TypeVar("K", bound=Hashable)
_MEMORY_JOBS = 50_000
_MOST_KINDS = 256


def is_scarce(resource: str) -> bool:
    """Kubernetes names devices with a vendor's prefix, as in nvidia.com/gpu."""
    return "/" in resource and not resource.startswith("berth/")


class SeesBatch(ABC):
    """A score that counts the batch in hand, of which `learn` tells only afterwards."""

    @abstractmethod
    def see_batch(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None: ...


class SeesSlots:
    """A built-in RoomScore that reads the slots' rows of `gpu_shares`. Other plugins are not shown those."""


class DecayingCounter(Generic[K]):
    """Sums by key, in which the older jobs count for less and less."""

    def __init__(self) -> None:
        self.sums: dict[K, float] = {}
        self._jobs = 0

    def add(self, key: K, amount: float) -> None:
        self.sums[key] = self.sums.get(key, 0.0) + amount

    def age(self, jobs: int) -> None:
        self._jobs += jobs
        if self._jobs > _MEMORY_JOBS:
            self._jobs //= 2
            self.sums = {key: amount / 2 for key, amount in self.sums.items()}
        if len(self.sums) > _MOST_KINDS:
            self.sums = dict(self.largest(_MOST_KINDS // 2))

    def largest(self, count: int) -> list[tuple[K, float]]:
        return sorted(self.sums.items(), key=lambda item: -item[1])[:count]
