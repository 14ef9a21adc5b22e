"""Plain EASY backfill (Lifka, 1995), with no code of Berth's."""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Sequence

from tests.benchmarks.backfill.logs import Job


def schedule(jobs: Sequence[Job], cpus: int) -> dict[str, float]:
    """Return when each job starts. They start in order of arrival, but one may pass if it cannot delay the first."""
    arrivals, waiting, free = deque(jobs), [], cpus
    running: list[tuple[float, Job]] = []  # A heap, by real end. Decisions go by the limits alone.
    starts: dict[str, float] = {}
    while arrivals or waiting:
        now = min(arrivals[0].arrival if arrivals else math.inf, running[0][0] if running else math.inf)
        while running and running[0][0] <= now:
            free += heapq.heappop(running)[1].cpus
        while arrivals and arrivals[0].arrival <= now:
            waiting.append(arrivals.popleft())
        promised, spare = None, 0
        for job in waiting:
            if job.cpus > free:
                if promised is None:
                    promised, spare = _promise(job, free, ((starts[r.name] + r.limit, r.cpus) for _, r in running))
                continue
            if promised is not None and (job.limit == math.inf or now + job.limit > promised):
                if job.cpus > spare:
                    continue
                spare -= job.cpus
            starts[job.name], free = now, free - job.cpus
            heapq.heappush(running, (now + job.seconds, job))
        waiting = [job for job in waiting if job.name not in starts]
    return starts


def _promise(first: Job, free: int, latest_ends: Iterable[tuple[float, int]]) -> tuple[float, int]:
    """Return when the first job can surely start, and the CPUs that it then leaves over."""
    when = math.inf
    for end, cpus in sorted(latest_ends):
        if end == math.inf or end > when:
            break
        free += cpus
        if free >= first.cpus:
            when = end
    return when, max(free - first.cpus, 0)
