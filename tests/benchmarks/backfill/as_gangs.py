"""The KTH log as gangs of one-CPU members on 100 nodes, beside the same log on one node"""

from pathlib import Path

from tests.benchmarks.backfill import logs
from tests.benchmarks.backfill.timed_replay import replay
from tests.benchmarks.figures import Figure

RUNS = 1
TARGET_PERCENT = 20


def run(folder: Path, yardstick: float, log_jobs: int | None = None) -> list[Figure]:
    log = logs.write_log(folder / "log.swf", logs.kth_jobs(log_jobs))
    single, _ = replay(folder / "one-node", log, logs.KTH_CPUS)
    gangs, seconds = replay(folder / "gangs", log, logs.KTH_CPUS, gangs=True)
    difference = 100 * abs(gangs.slowdown / single.slowdown - 1)
    return [
        Figure("mean bounded slowdown, gangs", gangs.slowdown, "", decimals=1),
        Figure("  on one node", single.slowdown, "", decimals=1),
        Figure("  they differ by", difference, "%", decimals=1, at_most=TARGET_PERCENT),
        Figure("longest wait, gangs", gangs.longest, "s"),
        Figure("  on one node", single.longest, "s"),
        Figure("the replay of gangs took", seconds, "s"),
    ]
