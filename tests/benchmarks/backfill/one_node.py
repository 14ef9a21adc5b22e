"""The KTH log as one node of 100 CPUs, with default settings, beside plain EASY backfill"""

from pathlib import Path

from tests.benchmarks.backfill import easy, logs
from tests.benchmarks.backfill.checker import Run, checked_waits
from tests.benchmarks.backfill.timed_replay import replay
from tests.benchmarks.figures import Figure, WrongResultError

RUNS = 1
SLOWDOWN_TARGET, LONGEST_WAIT_TARGET, SECONDS_TARGET = 70, 327_000, 300
EASY_SLOWDOWN, EASY_LONGEST_WAIT = 92.7, 262_194


def run(folder: Path, yardstick: float, log_jobs: int | None = None) -> list[Figure]:
    jobs = logs.kth_jobs(log_jobs)
    starts = easy.schedule(jobs, logs.KTH_CPUS)
    runs = [Run(job.name, "node", starts[job.name], starts[job.name] + job.seconds) for job in jobs]
    plain = checked_waits(jobs, runs, {"node": logs.KTH_CPUS})
    whole = log_jobs is None  # The targets are for the whole log.
    if whole and (round(plain.slowdown, 1), plain.longest) != (EASY_SLOWDOWN, EASY_LONGEST_WAIT):
        raise WrongResultError(f"EASY gives {plain.slowdown:.1f} and {plain.longest:,.0f} s, not its known figures")
    log = logs.KTH if whole else logs.write_log(folder / "log.swf", jobs)
    berth, seconds = replay(folder / "replay", log, logs.KTH_CPUS)
    return [
        Figure("jobs", len(jobs), ""),
        Figure("mean bounded slowdown", berth.slowdown, "", decimals=1, at_most=SLOWDOWN_TARGET if whole else None),
        Figure("  under EASY", plain.slowdown, "", decimals=1),
        Figure("longest wait", berth.longest, "s", at_most=LONGEST_WAIT_TARGET if whole else None),
        Figure("  under EASY", plain.longest, "s"),
        Figure("mean wait", berth.mean, "s"),
        Figure("  under EASY", plain.mean, "s"),
        Figure("the replay took", seconds, "s", under=SECONDS_TARGET if whole else None),
    ]
