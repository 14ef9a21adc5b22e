"""Logs of other machines, times, loads and users, made from the KTH log, with default settings, beside EASY"""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from tests.benchmarks.backfill import easy, logs
from tests.benchmarks.backfill.checker import waits
from tests.benchmarks.backfill.logs import KTH_CPUS, Job
from tests.benchmarks.backfill.timed_replay import replay
from tests.benchmarks.figures import Figure

RUNS = 1
JOBS, SEED = 3000, 1
USUAL_LOAD, HEAVY_LOAD = 0.7, 0.9  # The KTH log's own is 0.69.


def run(folder: Path, yardstick: float, log_jobs: int | None = None) -> list[Figure]:
    figures = []
    for number, (name, cpus, jobs) in enumerate(variations(logs.kth_jobs(), log_jobs or JOBS)):
        berth, _ = replay(folder / str(number), logs.write_log(folder / f"{number}.swf", jobs), cpus)
        plain = waits(jobs, easy.schedule(jobs, cpus))
        figures += [
            Figure(f"{name}: slowdown", berth.slowdown, f"EASY {plain.slowdown:,.1f}", decimals=1),
            Figure("  longest wait", berth.longest, f"s, EASY {plain.longest:,.0f}"),
        ]
    return figures


def variations(kth: Sequence[Job], count: int) -> Iterator[tuple[str, int, list[Job]]]:
    """Yield each log's name, its machine's CPUs and its jobs. Each is made from a stretch of its own."""
    dice = random.Random(SEED)

    def stretch() -> Sequence[Job]:
        first = dice.randrange(len(kth) - min(count, len(kth)) + 1)
        return kth[first : first + count]

    def at_load(name: str, cpus: int, jobs: Sequence[Job], load: float = USUAL_LOAD) -> tuple[str, int, list[Job]]:
        factor = logs.offered_load(jobs, cpus) / load
        return name, cpus, [job._replace(arrival=round((job.arrival - jobs[0].arrival) * factor)) for job in jobs]

    yield at_load("16 CPUs", 16, [job._replace(cpus=math.ceil(job.cpus * 16 / KTH_CPUS)) for job in stretch()])
    yield at_load("400 CPUs, the same jobs", 400, stretch())
    yield at_load("1,024 CPUs, larger jobs", 1024, [job._replace(cpus=_larger(job, dice)) for job in stretch()])
    yield at_load("30 times shorter", KTH_CPUS, [_with_times(job, 1 / 30) for job in stretch()])
    yield at_load("5 times longer", KTH_CPUS, [_with_times(job, 5) for job in stretch()])
    yield at_load("heavy load", KTH_CPUS, stretch(), HEAVY_LOAD)
    yield at_load("3 users", KTH_CPUS, [job._replace(user=1 + job.user % 3) for job in stretch()])
    few_limits = [job if dice.random() < 0.1 else job._replace(limit=math.inf) for job in stretch()]
    yield at_load("a tenth with limits", KTH_CPUS, few_limits)


def _larger(job: Job, dice: random.Random) -> int:
    """Return the power of two next above 4 to 16 times the job's CPUs."""
    return min(2 ** math.ceil(math.log2(job.cpus * dice.uniform(4, 16))), 1024)


def _with_times(job: Job, factor: float) -> Job:
    return job._replace(seconds=math.ceil(job.seconds * factor), limit=math.ceil(job.limit * factor))
