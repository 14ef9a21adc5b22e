"""A service's measurements. They are recorded for whole batches, or worked out when somebody scrapes them."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from berth_core.errors import UnavailableError
from berth_core.model import CPU, GPU, MEMORY
from berth_runtime.telemetry.metric_names import PHASE, Metric

Labels = tuple[str, ...]


class Reading(NamedTuple):
    metric: Metric
    labels: Labels
    value: float


_FETCH_SECONDS = 3.0


class Histogram:
    """Unlike prometheus-client's, it takes a whole batch of values in one step."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self._bounds = np.array(bounds)
        self.counts = np.zeros(len(bounds) + 1, dtype=np.int64)
        self.sum = 0.0

    def add(self, values: ArrayLike) -> None:
        array = np.maximum(values, 0.0)  # Clocks differ between machines.
        self.counts += np.bincount(self._bounds.searchsorted(array), minlength=len(self.counts))
        self.sum += float(array.sum())


class Metrics:
    """For use on the event loop only. It keeps nothing unless it is enabled."""

    def __init__(self, *, enabled: bool = False) -> None:
        self.enabled = enabled
        self.histograms: dict[tuple[Metric, Labels], Histogram] = {}
        self._counts: Counter[tuple[Metric, Labels]] = Counter()
        self._sources: list[Callable[[], Iterable[Reading]]] = []
        self._slow_sources: list[Callable[[], Awaitable[Iterable[Reading]]]] = []

    def count(self, metric: Metric, labels: Labels = (), amount: int = 1) -> None:
        if self.enabled:
            self._counts[metric, labels] += amount

    def observe(self, metric: Metric, labels: Labels, values: ArrayLike) -> None:
        if self.enabled:
            if (metric, labels) not in self.histograms:
                self.histograms[metric, labels] = Histogram(metric.bounds)
            self.histograms[metric, labels].add(values)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.observe(PHASE, (phase,), [time.perf_counter() - began])

    @contextlib.contextmanager
    def reporting(self, source: Callable[[], Iterable[Reading]]) -> Iterator[None]:
        """Ask `source` at each scrape, for the length of the block. It overrules the sources that came before it."""
        self._sources.append(source)
        try:
            yield
        finally:
            self._sources.remove(source)

    @contextlib.contextmanager
    def asking(self, source: Callable[[], Awaitable[Iterable[Reading]]]) -> Iterator[None]:
        """Like `reporting`, for what must be fetched. A scrape does without it if it is late or out of reach."""
        self._slow_sources.append(source)
        try:
            yield
        finally:
            self._slow_sources.remove(source)

    async def read(self) -> dict[tuple[Metric, Labels], float]:
        """Return the counters and the gauges."""
        fetched = await asyncio.gather(*(_or_nothing(source()) for source in self._slow_sources))
        readings = itertools.chain(*fetched, *(source() for source in self._sources))
        return {**self._counts, **{(metric, labels): value for metric, labels, value in readings}}


def by_resource(metric: Metric, owner: str, amounts: Mapping[str, float]) -> list[Reading]:
    """In cores, bytes and devices. Other resources are left out, since anybody can invent a name for one."""
    scales = {CPU: 1000, MEMORY: 1, GPU: 1}
    return [Reading(metric, (owner, name), amounts.get(name, 0) / scale) for name, scale in scales.items()]


async def _or_nothing(readings: Awaitable[Iterable[Reading]]) -> Iterable[Reading]:
    try:
        return await asyncio.wait_for(readings, _FETCH_SECONDS)
    except (TimeoutError, UnavailableError):
        return ()
