"""Four of the other logs, with several values of keepRoomAfterSeconds"""

from pathlib import Path

from tests.benchmarks.backfill import logs
from tests.benchmarks.backfill.other_logs import JOBS, variations
from tests.benchmarks.backfill.timed_replay import replay
from tests.benchmarks.figures import Figure

RUNS = 1
LOGS = ("1,024 CPUs, larger jobs", "30 times shorter", "heavy load", "a tenth with limits")
PATIENCES = (60, 300, 3600, 36_000)


def run(folder: Path, yardstick: float, log_jobs: int | None = None) -> list[Figure]:
    figures = []
    for number, (name, cpus, jobs) in enumerate(variations(logs.kth_jobs(), log_jobs or JOBS)):
        log = logs.write_log(folder / f"{number}.swf", jobs)
        for seconds in PATIENCES if name in LOGS else ():
            settings = {"pools": [{"name": "default", "keepRoomAfterSeconds": seconds}]}
            waits, _ = replay(folder / f"{number}-{seconds}", log, cpus, settings=settings)
            label = f"{name}, after {seconds:,} s: slowdown"
            figures.append(Figure(label, waits.slowdown, f"longest wait {waits.longest:,.0f} s", decimals=1))
    return figures
