"""Thousandths of GPUs allocated at 130% demand on the trace's five lists, beside FGD's published figures"""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.figures import Figure
from tests.benchmarks.shared_gpus import method
from tests.support import traces
from tests.support.placement_checker import rows

RUNS = 1
RATE_TARGET = 1.0


class Published(NamedTuple):
    fgd: float
    best_fit: float


PUBLISHED = {
    "default": Published(95.39, 93.08),
    "cpu200": Published(95.05, 92.40),
    "gpuspec10": Published(94.95, 93.30),
    "multigpu30": Published(96.46, 94.72),
    "gpushare100": Published(86.90, 85.01),
}


def run(
    folder: Path,
    yardstick: float,
    lists: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    clusters: int = 1,
) -> list[Figure]:
    figures = []
    for name in method.chosen(PUBLISHED, lists):
        nodes, listed = method.gpu_nodes(), rows(traces.job_list(name))
        results = [
            method.by_berth(folder / f"{name}-{seed}", nodes, method.at_demand(listed, nodes, seed), clusters)
            for seed in dict.fromkeys(seeds or method.SEEDS)
        ]
        rate = statistics.mean(result.rate for result in results) / yardstick
        figures += [
            Figure(f"{name}: best fit, published", PUBLISHED[name].best_fit, method.UNIT, decimals=2),
            Figure(f"{name}: FGD, published", PUBLISHED[name].fgd, method.UNIT, decimals=2),
            *method.berths_figures(name, results, PUBLISHED[name].fgd),
            Figure(f"{name}: rate against the yardstick", rate, "times", decimals=2, at_least=RATE_TARGET),
        ]
    return figures
