"""Runs `berth replay --timed` as an operator would, and judges the placements that it writes."""

import csv
import json
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.benchmarks.backfill import logs
from tests.benchmarks.backfill.checker import Run, Waits, checked_waits
from tests.benchmarks.figures import WrongResultError


def replay(
    folder: Path, log: Path, cpus: int, gangs: bool = False, settings: Mapping[str, object] | None = None
) -> tuple[Waits, float]:
    """Return the waits, if the schedule is sound, and the seconds that the command took."""
    folder.mkdir()
    nodes = {f"node-{number}": 1 for number in range(cpus)} if gangs else {"node": cpus}
    placements = folder / "placements.csv"
    options = ["--nodes", write_nodes(folder / "nodes.json", nodes), "--jobs", log, "--placements", placements]
    if gangs:
        options.append("--gangs")
    if settings:
        (folder / "settings.json").write_text(json.dumps(settings))
        options += ["--config", folder / "settings.json"]
    began = time.perf_counter()
    command = [sys.executable, "-P", "-m", "berth", "replay", "--timed", *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - began
    if result.returncode:
        raise WrongResultError(f"berth replay exited with {result.returncode}: {result.stderr}")
    return checked_waits(logs.read_log(log), _read_runs(placements), nodes, gangs), seconds


def write_nodes(path: Path, nodes: Mapping[str, int]) -> Path:
    """Only CPUs are ever short."""
    listed = [
        {"name": name, "capacity": {"cpu": str(cpus), "memory": f"{4 * cpus}Gi", "pods": str(cpus)}}
        for name, cpus in nodes.items()
    ]
    path.write_text(json.dumps(listed))
    return path


def _read_runs(placements: Path) -> Sequence[Run]:
    with open(placements, newline="") as stream:
        return [Run(row["job"], row["node"], float(row["start"]), float(row["end"])) for row in csv.DictReader(stream)]
