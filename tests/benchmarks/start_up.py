"""`berth list` on a small queue, against a Python that only imports gRPC"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from berth.replay.inputs import read_inputs
from berth.replay.playback import Observer, play
from tests.benchmarks.figures import Figure, WrongResultError

JOBS = 20
ROUNDS = 15
TARGET_TIMES = 3
BERTH = Path(sys.executable).with_name("berth")
COMMANDS = {
    "import grpc": [sys.executable, "-c", "import grpc"],
    "berth list": [BERTH, "list"],
    "berth list -o json": [BERTH, "list", "-o", "json"],
}


def run(folder: Path, yardstick: float) -> list[Figure]:
    nodes, jobs, state_dir = folder / "nodes.csv", folder / "jobs.csv", folder / "state"
    nodes.write_text(f"sn,cpu_milli,memory_mib\nnode,{JOBS // 2 * 1000},65536\n")
    jobs.write_text("name,cpu_milli,memory_mib\n" + "".join(f"job-{index},1000,64\n" for index in range(JOBS)))
    plan = read_inputs(nodes, jobs, 1, None)
    state_dir.mkdir(mode=0o700)
    # An installed package has its bytecode, so the first round, which is not counted, must be able to write it.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("BERTH_", "PYTHONDONTWRITE"))}
    env["BERTH_STATE_DIR"] = str(state_dir)
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with plan.mesh(state_dir) as mesh:
        ids = play(mesh, plan.workload, Observer()).job_ids
        for _ in range(1 + ROUNDS):
            for name, command in COMMANDS.items():
                started_at = time.perf_counter()
                done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
                times[name].append(time.perf_counter() - started_at)
                if done.returncode or (name != "import grpc" and _listed(done.stdout) != ids):
                    raise WrongResultError(f"{name} failed, or did not list the {JOBS} jobs: {done.stderr}")
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    figures = [Figure(name, seconds * 1000, "ms") for name, seconds in medians.items()]
    bare = medians.pop("import grpc")
    return figures + [
        Figure(f"{name}, against the import", seconds / bare, "times", decimals=2, under=TARGET_TIMES)
        for name, seconds in medians.items()
    ]


def _listed(output: str) -> list[str]:
    if output.startswith("["):
        return [job["id"] for job in json.loads(output)]
    return [line.split()[0] for line in output.splitlines()[1:]]
