"""FGD's method: the nodes that have GPUs, a shuffled list that asks for 130% of them, and the thousandths allocated."""

import json
import random
import statistics
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.benchmarks.packing import write_rows
from tests.benchmarks.shared_gpus import checker, plain_fgd
from tests.support import traces
from tests.support.placement_checker import rows

DEMAND = 1.3
SEEDS = (1, 2, 3)
UNIT = "% of the GPUs"


class Result(NamedTuple):
    percent: float
    rate: float  # Placements a second.
    overtaken: int


def chosen(names: Collection[str], wanted: Sequence[str] | None) -> list[str]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    if unknown := [name for name in wanted or () if name not in names]:
        raise UnavailableError(f'it has no list "{unknown[0]}"; choose from {", ".join(names)}')
    return list(wanted or names)


def gpu_nodes() -> list[dict]:
    return [row for row in rows(traces.NODES) if int(row["gpu"])]


def thousandths(row: dict) -> int:
    return int(row["num_gpu"]) * int(row["gpu_milli"])


def at_demand(listed: list[dict], nodes: list[dict], seed: int) -> list[dict]:
    """Shuffle the list, then drop jobs or append random copies until one more would pass the demand."""
    dice, room = random.Random(seed), DEMAND * _capacity(nodes)
    shuffled, jobs = dice.sample(listed, len(listed)), []
    while True:
        row = shuffled[len(jobs)] if len(jobs) < len(shuffled) else dice.choice(listed)
        if (room := room - thousandths(row)) < 0:
            return jobs
        jobs.append(row | {"name": f"job-{len(jobs)}"})


def by_plain_fgd(nodes: list[dict], jobs: list[dict], seed: int) -> float:
    return 100 * plain_fgd.allocated_thousandths(nodes, jobs, seed) / _capacity(nodes)


def by_berth(folder: Path, nodes: list[dict], jobs: list[dict], clusters: int) -> Result:
    """Run the command as a user would, and have the checker judge what it leaves."""
    folder.mkdir()
    files = {name: folder / f"{name}.csv" for name in ("nodes", "jobs", "placements")} | {"state-dir": folder / "state"}
    write_rows(files["nodes"], nodes)
    write_rows(files["jobs"], jobs)
    options = [f"--{name}={value}" for name, value in (files | {"clusters": clusters, "output": "json"}).items()]
    command = [sys.executable, "-P", "-m", "berth", "replay", "--shared-gpus", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise WrongResultError(done.stderr)
    result, verdict = json.loads(done.stdout), checker.judge(*files.values())
    if verdict.faults:
        raise WrongResultError(f"the checker found {len(verdict.faults):,} faults, first {verdict.faults[0]}")
    if (reported := round(result["gpus_allocated"] * checker.WHOLE)) != verdict.allocated:
        raise WrongResultError(f"the replay reports {reported:,} thousandths, and the checker {verdict.allocated:,}")
    return Result(100 * verdict.allocated / _capacity(nodes), result["placed"] / result["seconds"], verdict.overtaken)


def berths_figures(name: str, results: Sequence[Result], to_beat: float) -> list[Figure]:
    percents = [result.percent for result in results]
    return [
        Figure(f"{name}: Berth, mean", statistics.mean(percents), UNIT, decimals=2, at_least=round(to_beat, 2)),
        Figure(f"{name}: Berth, lowest", min(percents), UNIT, decimals=2),
        Figure(f"{name}: Berth, highest", max(percents), UNIT, decimals=2),
        Figure(f"{name}: left out for later jobs, most", max(result.overtaken for result in results), "jobs"),
    ]


def _capacity(nodes: list[dict]) -> int:
    return checker.WHOLE * sum(int(node["gpu"]) for node in nodes)
