"""Runs Berth's benchmarks. A missed target is shown; only a wrong result makes the exit status 1."""

import argparse
import inspect
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from berth.replay.errors import ReplayError
from berth.replay.work_folder import is_in_memory
from tests.benchmarks import (
    accounting,
    backlog,
    commands,
    copies,
    dependencies,
    finding,
    floods,
    gangs,
    kubernetes,
    lone_job,
    make_room,
    mix,
    moves,
    offers,
    packing,
    pod_rules,
    pools,
    postgresql,
    preemption,
    ranking,
    report,
    scale,
    shapes,
    start_up,
    steady,
    sweep,
    time_limits,
    trace_replay,
    tracing,
    transfers,
    vela_testbed,
)
from tests.benchmarks import console as web_console
from tests.benchmarks.backfill import as_gangs, estimates, live, one_node, other_logs, patience
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.benchmarks.joined import far_clusters, tunnels
from tests.benchmarks.shared_gpus import mixes, published

BENCHMARKS = {
    "trace": trace_replay,
    "testbed": vela_testbed,
    "tunnels": tunnels,
    "far-clusters": far_clusters,
    "scale": scale,
    "shapes": shapes,
    "time-limits": time_limits,
    "commands": commands,
    "gangs": gangs,
    "pod-rules": pod_rules,
    "mix": mix,
    "preemption": preemption,
    "backfill": one_node,
    "backfill-gangs": as_gangs,
    "backfill-logs": other_logs,
    "backfill-patience": patience,
    "backfill-live": live,
    "estimates": estimates,
    "floods": floods,
    "packing": packing,
    "shared-gpus": published,
    "shared-gpus-mixes": mixes,
    "postgresql": postgresql,
    "copies": copies,
    "lone-job": lone_job,
    "backlog": backlog,
    "steady": steady,
    "tracing": tracing,
    "start-up": start_up,
    "sweep": sweep,
    "dependencies": dependencies,
    "finding": finding,
    "accounting": accounting,
    "console": web_console,
    "transfers": transfers,
    "pools": pools,
    "ranking": ranking,
    "offers": offers,
    "moves": moves,
    "make-room": make_room,
    "kubernetes": kubernetes,
}
DEFAULT_RUNS = 3
HERE = Path(__file__).resolve().parent
WORK = HERE.parents[1] / ".bench"

console = Console(highlight=False, width=None if sys.stdout.isatty() else 120)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--runs", type=int, metavar="N", help="runs of each benchmark (default: 3, or 1 if slow)")
    parser.add_argument("--peers", action="store_true", help="add kube-scheduler to packing and kubernetes (slow)")
    parser.add_argument("--log-jobs", type=int, metavar="N", help="cut each log of the backfill benchmarks to N jobs")
    parser.add_argument("--stretch", type=int, default=1, metavar="N", help="backfill-live's Nth busiest (default: 1)")
    parser.add_argument("--lists", nargs="+", metavar="LIST", help="only these lists in the shared-gpus benchmarks")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="their seeds (default: 1 2 3)")
    parser.add_argument("--clusters", type=int, default=1, metavar="N", help="their clusters (default: 1)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f'there is no benchmark "{unknown[0]}"; choose from {", ".join(BENCHMARKS)}')
    for option, least in (("runs", 1), ("log-jobs", 100), ("stretch", 1), ("clusters", 1)):
        if (value := getattr(arguments, option.replace("-", "_"))) is not None and value < least:
            parser.error(f"--{option} must be {least} or more")
    WORK.mkdir(exist_ok=True)
    if is_in_memory(WORK):
        parser.error(f"{WORK} is in memory, where no write is durable; make it a link to a folder on a disk")
    console.print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Python {platform.python_version()}\n")
    correct = [run_benchmark(name, arguments) for name in arguments.names or BENCHMARKS]
    return 0 if all(correct) else 1


def run_benchmark(name: str, arguments: argparse.Namespace) -> bool:
    taken = inspect.signature(BENCHMARKS[name].run).parameters
    options = {option: value for option, value in vars(arguments).items() if option in taken}
    run_count = arguments.runs or getattr(BENCHMARKS[name], "RUNS", DEFAULT_RUNS)
    console.print(f"[bold]{name}[/] (runs: {run_count}): {BENCHMARKS[name].__doc__}")
    runs = []
    for number in range(1, run_count + 1):
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=WORK))
        try:
            with console.status(f"run {number} of {run_count}", refresh_per_second=2):
                # Taken anew before each run, since a machine's speed drifts.
                yardstick = measure_yardstick()
                figures = BENCHMARKS[name].run(folder, yardstick, **options)
        except UnavailableError as reason:
            shutil.rmtree(folder)
            console.print(f"skipped: {reason}\n", markup=False)
            return True
        except (WrongResultError, ReplayError) as error:
            console.print(f"FAILED: {error}\nIts files are in {folder}\n", markup=False)
            return False
        shutil.rmtree(folder)
        runs.append([Figure("yardstick", yardstick, "calls per s"), *figures])
    console.print(report.table(runs))
    return True


def measure_yardstick() -> float:
    return float(subprocess.run([sys.executable, "-P", HERE / "yardstick.py"], check=True, capture_output=True).stdout)


if __name__ == "__main__":
    sys.exit(main())
