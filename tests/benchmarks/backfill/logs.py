"""Reads and writes logs in the Standard Workload Format, with no code of Berth's."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.figures import UnavailableError
from tests.support import traces

KTH, KTH_CPUS = traces.FOLDER / "KTH-SP2.swf", 100


class Job(NamedTuple):
    name: str
    arrival: float
    seconds: float  # How long it runs, which is never past its limit.
    cpus: int
    limit: float  # Infinite if it has none.
    user: int


def kth_jobs(count: int | None = None) -> list[Job]:
    if not KTH.exists():
        raise UnavailableError(traces.ABSENT)
    return read_log(KTH)[:count]


def read_log(path: Path) -> list[Job]:
    """Return the jobs that ran, in order of arrival."""
    jobs = []
    for line in path.read_text().splitlines():
        if (cells := line.split()) and not cells[0].startswith(";"):
            arrival, seconds, estimate = (float(cells[column]) for column in (1, 3, 8))
            cpus = int(cells[7]) if int(cells[7]) > 0 else int(cells[4])
            limit = estimate if estimate > 0 else math.inf
            if seconds > 0 and cpus > 0:
                jobs.append(Job(cells[0], arrival, min(seconds, limit), cpus, limit, int(cells[11])))
    return sorted(jobs, key=lambda job: job.arrival)


def write_log(path: Path, jobs: Sequence[Job]) -> Path:
    with open(path, "w") as stream:
        for name, arrival, seconds, cpus, limit, user in jobs:
            estimate = -1 if limit == math.inf else int(limit)
            stream.write(f"{name} {arrival:.12g} -1 {seconds:.12g} {cpus} -1 -1 {cpus} {estimate} -1 1 {user}")
            stream.write(" -1" * 6 + "\n")
    return path


def offered_load(jobs: Sequence[Job], cpus: int) -> float:
    """Return the work that the jobs bring, as a share of what the machine can do while they arrive."""
    return sum(job.cpus * job.seconds for job in jobs) / (cpus * (jobs[-1].arrival - jobs[0].arrival))
