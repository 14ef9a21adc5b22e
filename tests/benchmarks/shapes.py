"""Alibaba's GPU trace, and then the same with every job a different shape"""

import csv
import itertools
from pathlib import Path

from berth.replay.inputs import read_inputs
from tests.benchmarks.checked_replay import replay
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.support import traces

CLUSTERS = 4
RATIO_TARGET = 0.25


def run(folder: Path, yardstick: float) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    usual_jobs = traces.job_list("default")
    jobs = write_distinct(usual_jobs, folder / "jobs.csv")
    plan = read_inputs(traces.NODES, jobs, CLUSTERS, None)
    if len(plan.workload.templates) != len(plan.workload):
        raise WrongResultError(f"{len(plan.workload):,} jobs have only {len(plan.workload.templates):,} shapes")
    usual, _ = replay(folder / "trace", read_inputs(traces.NODES, usual_jobs, CLUSTERS, None), traces.NODES, usual_jobs)
    distinct, usage = replay(folder / "distinct", plan, traces.NODES, jobs)
    ratio = distinct.placements_per_second / usual.placements_per_second
    return [
        Figure("durable placements, trace", usual.placements_per_second, "per s"),
        Figure("durable placements, all shapes different", distinct.placements_per_second, "per s"),
        Figure("against the trace", ratio, "times", decimals=2, at_least=RATIO_TARGET),
        Figure("placed", distinct.placed, f"of {len(plan.workload):,}"),
        Figure("GPUs allocated", distinct.gpus_allocated, f"of {distinct.gpus_total:,}"),
        *usage,
    ]


def write_distinct(source: Path, path: Path) -> Path:
    """Copy a job list, adding to each job's memory the fewest MiB that set it apart from all before it."""
    with open(source, encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    taken: dict[str, set[int]] = {}
    for row in rows:
        amounts = taken.setdefault(row["cpu_milli"], set())
        memory = next(each for each in itertools.count(int(row["memory_mib"])) if each not in amounts)
        amounts.add(memory)
        row["memory_mib"] = str(memory)
    with open(path, "w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path
