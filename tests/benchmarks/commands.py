"""1,500 short real commands on 16 slots, on the local cluster and on a worker, beside xargs and HyperQueue"""

import contextlib
import importlib.util
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil

import berth
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support.mesh import Mesh, wait_until
from tests.support.workers import Worker, hosts_cluster

COMMANDS = 1500
SLOTS = 16
SLEEPERS = 100
TARGET_SHARE = 0.2
TARGET_MIB = 2
PATIENCE_SECONDS = 300
UNSHARE = ["unshare", "--map-root-user", "--net", "--uts"]


def run(folder: Path, yardstick: float) -> list[Figure]:
    figures = []
    for place in ("local cluster", "worker"):
        with _mesh(folder / place.replace(" ", "-"), place) as (mesh, pids):
            # On both sides of Berth's turn, since a machine's speed drifts.
            before = _xargs_seconds(mesh.folder / "xargs-before")
            rate, cpu = _run_commands(mesh, pids)
            xargs = 2 * COMMANDS / (before + _xargs_seconds(mesh.folder / "xargs-after"))
            figures += [
                Figure(f"commands, {place}", rate, "per s"),
                Figure(f"  xargs -P{SLOTS}", xargs, "per s"),
                Figure("  against xargs", rate / xargs, "times", decimals=2, at_least=TARGET_SHARE),
                Figure("  memory for each running job", _mib_per_job(mesh, pids), "MiB", decimals=2, under=TARGET_MIB),
                *(Figure(f"  CPU per job, {name}", 1000 * used / COMMANDS, "ms", 2) for name, used in cpu.items()),
            ]
    return figures + _hyperqueue(folder / "hyperqueue")


@contextlib.contextmanager
def _mesh(folder: Path, place: str) -> Iterator[tuple[Mesh, dict[str, int]]]:
    local = {"name": "here", "connector": "local", "capacity": {"cpu": SLOTS}}
    with Mesh(folder, {"clusters": [hosts_cluster() if place == "worker" else local]}, ledger="sqlite") as mesh:
        pids = mesh.pids()
        if place == "worker":
            pids["worker"] = Worker(mesh, "one", cpu=str(SLOTS)).joined().process.pid
        client = mesh.client()
        client.wait_many([client.submit(berth.JobSpec(["true"]))], timeout=PATIENCE_SECONDS)
        yield mesh, pids


def _command(marks: Path) -> list[str]:
    """It takes one more word, its number, and adds that to a file."""
    return ["/bin/sh", "-c", 'echo "$1" >> "$0"', str(marks)]


def _check(marks: Path, who: str) -> None:
    ran = Counter(marks.read_text().split() if marks.exists() else ())
    wanted = Counter(map(str, range(COMMANDS)))
    if ran != wanted:
        raise WrongResultError(f"{who} left out {(wanted - ran).total()} commands and added {(ran - wanted).total()}")


def _xargs_seconds(marks: Path) -> float:
    numbers = "\n".join(map(str, range(COMMANDS)))
    started_at = time.perf_counter()
    subprocess.run(["xargs", f"-P{SLOTS}", "-n1", *_command(marks)], input=numbers, text=True, check=True)
    seconds = time.perf_counter() - started_at
    _check(marks, "xargs")
    return seconds


def _run_commands(mesh: Mesh, pids: dict[str, int]) -> tuple[float, dict[str, float]]:
    """Time from before the first job is described until the client has every result. Also return the CPU seconds."""
    client, marks = mesh.client(), mesh.folder / "marks"
    before = _cpu_seconds(pids)
    started_at = time.perf_counter()
    specs = [berth.JobSpec([*_command(marks), str(number)], requests={"cpu": 1}) for number in range(COMMANDS)]
    ids = client.submit_many(specs).ids
    jobs = client.wait_many(ids, timeout=PATIENCE_SECONDS)
    seconds = time.perf_counter() - started_at
    cpu = {name: used - before[name] for name, used in _cpu_seconds(pids).items()}
    if (outcomes := Counter((job.state, len(job.runs)) for job in jobs)) != {("succeeded", 1): COMMANDS}:
        raise WrongResultError(f"not every job succeeded in one run; the states and numbers of runs are {outcomes}")
    _check(marks, "Berth")
    return COMMANDS / seconds, cpu


def _helpers(pids: dict[str, int]) -> list[psutil.Process]:
    """Return every descendant of the agent or worker that is a copy of the interpreter, and so is not a job."""
    helpers, runner = [], psutil.Process(pids.get("worker") or pids["agent-here"])
    for process in runner.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.exe() == runner.exe():
                helpers.append(process)
    return helpers


def _cpu_seconds(pids: dict[str, int]) -> dict[str, float]:
    used = {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}
    # A process that has ended counts in its parent's times, where a shim cannot be told from its commands.
    below = sum(psutil.Process(pids.get("worker") or pids["agent-here"]).cpu_times()[2:4])
    for process in _helpers(pids):
        with contextlib.suppress(psutil.Error):
            below += sum(process.cpu_times()[:4])
    return {"client": time.process_time()} | used | {"shims and commands": below}


def _mib_per_job(mesh: Mesh, pids: dict[str, int]) -> float:
    """Compare the proportional set size of all Berth's processes with sleeping jobs and with none."""

    def mib() -> float:
        return (
            sum(each.memory_full_info().pss for each in (*map(psutil.Process, pids.values()), *_helpers(pids))) / 2**20
        )

    client = mesh.client()
    wait_until(lambda: len(_helpers(pids)) <= 1, interval=0.2)  # Idle shims would count towards the base.
    idle = mib()
    client.submit_many([berth.JobSpec(["sleep", str(PATIENCE_SECONDS)], requests={"cpu": "100m"})] * SLEEPERS)
    wait_until(lambda: len(list(client.list(states=["running"]))) == SLEEPERS, interval=0.2)
    if (found := len(_helpers(pids))) < SLEEPERS:
        raise WrongResultError(f"only {found} supervising processes were found for {SLEEPERS} jobs")
    return (mib() - idle) / SLEEPERS


def _hyperqueue(folder: Path) -> list[Figure]:
    if not importlib.util.find_spec("hyperqueue"):
        print("no row for HyperQueue, which is not installed; run: pip install -e '.[bench]'")
        return []
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *UNSHARE], capture_output=True).returncode:
        print("no row for HyperQueue, which is run only in a network namespace; unshare cannot make one here")
        return []
    folder.mkdir()
    commands = json.dumps([[*_command(folder / "marks"), str(number)] for number in range(COMMANDS)])
    peer = [*UNSHARE, sys.executable, "-P", Path(__file__).with_name("hyperqueue_peer.py"), str(SLOTS)]
    before = _xargs_seconds(folder / "xargs-before")
    done = subprocess.run(peer, input=commands, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    if done.returncode:
        raise WrongResultError(f"HyperQueue failed: {done.stderr[-2000:]}")
    _check(folder / "marks", "HyperQueue")
    seconds, xargs_seconds = float(done.stdout.split()[-1]), (before + _xargs_seconds(folder / "xargs-after")) / 2
    return [
        Figure("commands, HyperQueue with its state in memory", COMMANDS / seconds, "per s"),
        Figure("  against xargs", xargs_seconds / seconds, "times", decimals=2),
    ]
