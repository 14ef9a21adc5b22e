"""Judges a schedule against its log, with no code of Berth's."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tests.benchmarks.backfill.logs import Job
from tests.benchmarks.figures import WrongResultError

SHORTEST_COUNTED_SECONDS = 10  # The bound in bounded slowdown.
_ROUNDING_SECONDS = 0.002


class Run(NamedTuple):
    """A job, or one member of a gang."""

    job: str
    node: str
    start: float
    end: float


class Waits(NamedTuple):
    slowdown: float
    mean: float
    longest: float
    each: list[float]  # In the order of the jobs.


def waits(jobs: Sequence[Job], starts: Mapping[str, float]) -> Waits:
    waited = [starts[job.name] - job.arrival for job in jobs]
    slowdowns = (
        max(1, (wait + job.seconds) / max(SHORTEST_COUNTED_SECONDS, job.seconds))
        for job, wait in zip(jobs, waited, strict=True)
    )
    return Waits(statistics.fmean(slowdowns), statistics.fmean(waited), max(waited), waited)


def checked_waits(jobs: Sequence[Job], runs: Sequence[Run], nodes: Mapping[str, int], gangs: bool = False) -> Waits:
    """`nodes` has each node's CPUs. With `gangs`, a job has a run of one CPU for each of its CPUs."""
    if faults := list(_faults(jobs, runs, nodes, gangs)):
        raise WrongResultError(f"the checker found {len(faults):,} faults, first that {faults[0]}")
    return waits(jobs, {run.job: run.start for run in runs})


def _faults(jobs: Sequence[Job], runs: Sequence[Run], nodes: Mapping[str, int], gangs: bool) -> Iterator[str]:
    by_name, counts = {job.name: job for job in jobs}, Counter(run.job for run in runs)
    for job in jobs:
        if counts[job.name] != (expected := job.cpus if gangs else 1):
            yield f"job {job.name} has {counts[job.name]} runs, not {expected}"
    starts: dict[str, float] = {}
    changes = defaultdict(list)
    for name, node, start, end in runs:
        if name not in by_name or node not in nodes:
            yield f"the input has no job {name} or no node {node}"
            continue
        job = by_name[name]
        if start < job.arrival - _ROUNDING_SECONDS:
            yield f"job {name} started at {start}, before its arrival at {job.arrival}"
        if abs(end - start - job.seconds) > _ROUNDING_SECONDS:
            yield f"job {name} ran for {end - start} s, not {job.seconds}"
        if starts.setdefault(name, start) != start:
            yield f"the members of job {name} did not start together"
        cpus = 1 if gangs else job.cpus
        changes[node] += [(start, cpus), (end, -cpus)]
    for node, events in changes.items():
        used = 0
        for time, change in sorted(events):  # At one moment, ends come before starts.
            used += change
            if used > nodes[node]:
                yield f"{node} was overbooked at {time}, with {used} CPUs of {nodes[node]}"
