"""A service's measurements. They are recorded for whole batches, or worked out when somebody scrapes them."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from berth_runtime.metric_names import PHASE, Metric

Labels = tuple[str, ...]
Reading = tuple[Metric, Labels, float]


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

    def read(self) -> dict[tuple[Metric, Labels], float]:
        """Return the counters and the gauges."""
        gauges = {(metric, labels): value for source in self._sources for metric, labels, value in source()}
        return {**self._counts, **gauges}
