"""The same on lists with more CPU-only, multi-GPU and model-bound jobs, beside a plain version of FGD's rule"""

import random
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks import job_mixes
from tests.benchmarks.figures import Figure
from tests.benchmarks.shared_gpus import method
from tests.benchmarks.shared_gpus.published import PUBLISHED
from tests.support import traces
from tests.support.placement_checker import rows

RUNS = 1


class Mix(NamedTuple):
    cpu_only: float = 0.0  # Of the jobs. With 0, each part is as in the default list.
    multi_gpu: float = 0.0  # Of the GPUs asked for.
    model_bound: float = 0.0  # Of the jobs with GPUs.


MIXES = {
    "cpu25": Mix(cpu_only=0.25),
    "cpu30": Mix(cpu_only=0.3),
    "cpu40": Mix(cpu_only=0.4),
    "multi20": Mix(multi_gpu=0.2),
    "multi40": Mix(multi_gpu=0.4),
    "multi50": Mix(multi_gpu=0.5),
    "models20": Mix(model_bound=0.2),
    "models25": Mix(model_bound=0.25),
    "models33": Mix(model_bound=0.33),
    "all-three": Mix(0.25, 0.4, 0.2),
}


def run(
    folder: Path,
    yardstick: float,
    lists: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    clusters: int = 1,
) -> list[Figure]:
    figures, seeds = [], list(dict.fromkeys(seeds or method.SEEDS))
    for name in method.chosen([*PUBLISHED, *MIXES], lists):
        nodes = method.gpu_nodes()
        jobs = {seed: method.at_demand(job_list(name, seed), nodes, seed) for seed in seeds}
        plain = statistics.mean(method.by_plain_fgd(nodes, jobs[seed], seed) for seed in seeds)
        figures.append(Figure(f"{name}: plain FGD, mean", plain, method.UNIT, decimals=2))
        if name in PUBLISHED:  # These show how near the plain version comes to the real one.
            figures.append(Figure(f"{name}: FGD, published", PUBLISHED[name].fgd, method.UNIT, decimals=2))
        else:
            results = [method.by_berth(folder / f"{name}-{seed}", nodes, jobs[seed], clusters) for seed in seeds]
            figures += method.berths_figures(name, results, plain)
    return figures


def job_list(name: str, seed: int) -> list[dict]:
    if name in PUBLISHED:
        return rows(traces.job_list(name))
    mix = MIXES[name]
    shares = job_mixes.Mix(seed, "first", mix.cpu_only, mix.multi_gpu)
    listed = job_mixes.resample(rows(traces.job_list("default")), shares)
    return _bound_to_models(listed, mix.model_bound, seed) if mix.model_bound else listed


def _bound_to_models(listed: list[dict], part: float, seed: int) -> list[dict]:
    """Draw the model-bound jobs whole from `gpuspec10`, so that each names models that suit its size."""
    dice = random.Random(f"models {seed}")
    bound = [row for row in rows(traces.job_list("gpuspec10")) if row["gpu_spec"]]
    return [dice.choice(bound) if int(row["num_gpu"]) and dice.random() < part else row for row in listed]
