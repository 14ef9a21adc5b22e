"""1 GiB up and down against sha256sum, 20,000 small files against tar, and one upload for a sweep on two workers"""

import hashlib
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.benchmarks.process_usage import peak_mib
from tests.support.mesh import Mesh
from tests.support.workers import Worker, hosts_cluster

LARGE_MIB = 1024
SMALL_FILES = 20_000
SWEEP_SIZE = 1000
ROUNDS = 3
TARGET_GROWTH_MIB = 100
NEEDED_BYTES = 10 * 2**30
# What a job prints to show that it has every file.
SUM_OF_ALL = "find . -type f -print0 | LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum"


def run(folder: Path, yardstick: float) -> list[Figure]:
    if shutil.disk_usage(folder).free < NEEDED_BYTES:
        raise UnavailableError(f"it needs {NEEDED_BYTES >> 30} GiB of free disk")
    return [*large_file(folder / "large"), *small_files(folder / "small"), *sweep(folder / "sweep")]


def large_file(folder: Path) -> list[Figure]:
    with _mesh(folder, workers=1) as (mesh, workers):
        source, dice = _folder(folder / "source"), random.Random(0)
        with open(source / "data", "wb") as file:
            for _ in range(LARGE_MIB):
                file.write(dice.randbytes(2**20))
        subprocess.run(["sync"], check=True)
        hashing = statistics.median(_time_of("sha256sum", source / "data") for _ in range(ROUNDS))
        _, idle_client, _ = _berth(mesh, "list")
        pids = {"Submit": mesh.pids()["submit"], "agent": mesh.pids()["agent-metal"], "worker": workers[0].process.pid}
        before = {name: psutil.Process(pid).memory_info().rss / 2**20 for name, pid in pids.items()}

        # The result is shifted by a byte, so that the store has none of its chunks.
        script = "sha256sum data; (printf x; head -c -1 data) > out; sha256sum out"
        up, up_peak, job = _berth(mesh, "run", "-d", "--upload", source, "--keep", "out", "--", "sh", "-c", script)
        sums = _output(mesh, job)
        subprocess.run(["sync"], check=True)
        down, down_peak, _ = _berth(mesh, "download", job, "--to", source)
        if sums != _shell("sha256sum data out", source):
            raise WrongResultError("the job's copy of the upload, or the download, differs from its original")
        growth = {"client, upload": up_peak - idle_client, "client, download": down_peak - idle_client}
        growth |= {name: peak_mib(pid) - before[name] for name, pid in pids.items()}
    figures = [Figure("sha256sum of 1 GiB", hashing, "s", decimals=2)]
    for name, seconds in (("upload", up), ("download", down)):
        figures.append(Figure(f"{name} of 1 GiB", seconds, "s", decimals=2))
        figures.append(Figure("  speed against sha256sum", hashing / seconds, "times", decimals=2, at_least=1 / 3))
    return figures + [Figure(f"growth, {name}", mib, "MiB", at_most=TARGET_GROWTH_MIB) for name, mib in growth.items()]


def small_files(folder: Path) -> list[Figure]:
    times: list[tuple[float, float, float]] = []
    with _mesh(folder, workers=1) as (mesh, _):
        for round_number in range(ROUNDS):  # Each has new bytes, which the store lacks.
            dice = random.Random(round_number)
            one, many = _folder(folder / f"one-{round_number}"), folder / f"many-{round_number}"
            (one / "file").write_bytes(dice.randbytes(100))
            for number in range(SMALL_FILES):
                (_folder(many / f"part-{number // 100}") / f"file-{number}.txt").write_bytes(
                    dice.randbytes(dice.randrange(100, 4000))
                )
            subprocess.run(["sync"], check=True)
            tar = _time_of("tar", "-cf", folder / f"{round_number}.tar", "-C", many, ".")
            subprocess.run(["sync"], check=True)
            times.append((tar, _upload_checked(mesh, one), _upload_checked(mesh, many)))
    tar, start_up, upload = map(statistics.median, zip(*times, strict=True))
    return [
        Figure(f"tar of {SMALL_FILES:,} small files", tar, "s", decimals=3),
        Figure("the command with one file", start_up, "s", decimals=3),
        Figure("the command with them all", upload, "s", decimals=3),
        Figure("  the difference, against tar", (upload - start_up) / tar, "times", decimals=2, under=3),
    ]


def sweep(folder: Path) -> list[Figure]:
    with _mesh(folder, workers=2) as (mesh, workers):
        source, data = _folder(folder / "source"), random.Random(0).randbytes(3 * 2**20)
        (source / "data").write_bytes(data)
        (source / "sums").write_text(f"{hashlib.sha256(data).hexdigest()}  data\n")
        started_at = time.perf_counter()
        options = "--count", SWEEP_SIZE, "--cpu", "500m", "--upload", source
        _, _, group = _berth(mesh, "run", "-d", *options, "--", "sha256sum", "--check", "sums")
        client = mesh.client()
        state, seconds = client.wait(group, timeout=1800).state, time.perf_counter() - started_at
        if state != "succeeded" or {job.node for job in client.list(group=group)} != {each.name for each in workers}:
            raise WrongResultError("a member did not find the upload whole, or a worker ran none")
        (counters,) = [each["counters"] for each in mesh.json("services") if each["service"] == "submit"]
    copies = counters["store_bytes_read_by_nodes"] / counters["store_bytes_written_by_clients"]
    return [
        Figure(f"a sweep of {SWEEP_SIZE:,} with an upload", seconds, "s", decimals=1),
        Figure("  fetches for each node", copies / len(workers), "times", decimals=2, at_most=1),
    ]


@contextmanager
def _mesh(folder: Path, workers: int) -> Iterator[tuple[Mesh, list[Worker]]]:
    with Mesh(folder, {"clusters": [hosts_cluster()]}) as mesh:
        yield mesh, [Worker(mesh, f"worker-{number}").joined() for number in range(workers)]
    shutil.rmtree(folder)


def _berth(mesh: Mesh, *arguments: object) -> tuple[float, float, str]:
    """Return a command's time, its peak memory in MiB, and what it printed."""
    started_at, peak = time.perf_counter(), 0.0
    process = mesh.spawn(*arguments, env={"PYTHONDONTWRITEBYTECODE": ""})  # An installed package has its bytecode.
    while True:
        with suppress(ValueError):  # It has just ended.
            peak = peak_mib(process.pid)
        with suppress(subprocess.TimeoutExpired):
            printed, errors = process.communicate(timeout=0.02)
            break
    if process.returncode:
        raise WrongResultError(f"berth {arguments[0]} failed: {errors}")
    return time.perf_counter() - started_at, peak, printed.strip()


def _upload_checked(mesh: Mesh, source: Path) -> float:
    seconds, _, job = _berth(mesh, "run", "-d", "--upload", source, "--", "sh", "-c", SUM_OF_ALL)
    if _output(mesh, job) != _shell(SUM_OF_ALL, source):
        raise WrongResultError(f"the job's copy of {source} differs from it")
    return seconds


def _output(mesh: Mesh, job_id: str) -> str:
    client = mesh.client()
    if (job := client.wait(job_id, timeout=600)).state != "succeeded":
        raise WrongResultError(f"job {job_id} did not succeed: {job.runs}")
    return b"".join(chunk.data for chunk in client.logs(job_id)).decode()


def _time_of(*command: str | Path) -> float:
    started_at = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started_at


def _shell(script: str, folder: Path) -> str:
    return subprocess.run(["sh", "-c", script], cwd=folder, check=True, capture_output=True, text=True).stdout


def _folder(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    return path
