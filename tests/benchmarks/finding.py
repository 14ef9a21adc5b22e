"""`berth list --last 20` with each filter, among a million jobs and among a thousand"""

import contextlib
import json
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import berth
from berth_ledger.db.blocks import BLOCK
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.job_history import ODD, SWEEP, Past, history, write_ledger
from tests.benchmarks.start_up import BERTH
from tests.support.mesh import Mesh, wait_until

RUNS = 1
SIZES = (1000, 1_000_000)
LAST, COMMANDS, CALLS = 20, 2, 5
TARGET_TIMES = 2
FLAGS = {"states": "--state", "label_selector": "--label"}


class Case(NamedTuple):
    key: str
    value: Any
    matches: Callable[[Past], bool]


class Times(NamedTuple):
    command: float
    call: float


def cases(jobs: list[Past]) -> Iterator[Case]:
    """Yield each filter as it matches many jobs, few and none. No group has no members."""
    for key, field, values in [
        ("states", "state", ("succeeded", "failed", "running")),
        ("user", "user", ("user-3", "odd", "nobody")),
        ("pool", "pool", ("default", "odd", "nowhere")),
        ("cluster", "cluster", ("cluster-1", "odd", "nowhere")),
        ("node", "node", ("node-7", "odd", "nowhere")),
    ]:
        for value in values:
            yield Case(key, value, lambda job, field=field, value=value: getattr(job, field) == value)
    for team in ("team-3", "odd", "nobody"):
        yield Case("label_selector", f"team={team}", lambda job, team=team: job.team == team)
    for group in (SWEEP, ODD):
        yield Case("group", str(group), lambda job, group=group: job.group == group)
    yield Case("name", "train-*", lambda job: job.name.startswith("train-"))
    yield Case("name", "odd-?", lambda job: job.name[:-1] == "odd-")
    yield Case("name", "*-x*", lambda job: "-x" in job.name)
    first, middle, last = (jobs[at].submitted_at for at in (0, len(jobs) // 2, -1))
    for moment in (middle, last, last + 1):
        yield Case("since", datetime.fromtimestamp(moment, UTC), lambda job, at=moment: job.submitted_at >= at)
    for moment in (middle, first + 1, first):
        yield Case("until", datetime.fromtimestamp(moment, UTC), lambda job, at=moment: job.submitted_at < at)


def run(folder: Path, yardstick: float) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        meshes, histories = [Mesh(folder / str(size), ledger="sqlite") for size in SIZES], []
        for mesh, size in zip(meshes, SIZES, strict=True):
            histories.append(history(size))
            mesh.state_dir.mkdir(mode=0o700)
            write_ledger(mesh.state_dir / "ledger.db", histories[-1])
            stack.enter_context(mesh)
        began = time.perf_counter()
        questions = [[(case, _answer(jobs, case)) for case in cases(jobs)] for jobs in histories]
        wait_until(lambda: summaries(meshes[-1]) >= SIZES[-1] // BLOCK, timeout=120, interval=0.2)
        figures = [Figure("from the mesh's start to a whole index", time.perf_counter() - began, "s")]
        by_key: dict[str, list[list[Times]]] = {}
        for pair in zip(*questions, strict=True):
            times = [_time(mesh, *question) for mesh, question in zip(meshes, pair, strict=True)]
            by_key.setdefault(pair[0][0].key, []).append(times)
    for key, pairs in by_key.items():
        ratio = max(large.command / small.command for small, large in pairs)
        figures += [
            Figure(f"{key}: the command, at worst", ratio, "times", decimals=2, under=TARGET_TIMES),
            *(
                Figure(f"  the slowest call, {size:,} jobs", 1000 * max(pair[at].call for pair in pairs), "ms", 1)
                for at, size in enumerate(SIZES)
            ),
        ]
    return figures


def _answer(jobs: list[Past], case: Case) -> list[str]:
    return [str(job.id) for job in islice(filter(case.matches, reversed(jobs)), LAST)][::-1]


def summaries(mesh: Mesh) -> int:
    with contextlib.closing(sqlite3.connect(f"{(mesh.state_dir / 'ledger.db').as_uri()}?mode=ro", uri=True)) as ledger:
        return ledger.execute("SELECT count(earliest) FROM job_blocks").fetchone()[0]


def _time(mesh: Mesh, case: Case, answer: list[str]) -> Times:
    """Return the best time of the command, and the median of the Python client's call."""
    command = [BERTH, "list", "--last", str(LAST), FLAGS.get(case.key, f"--{case.key}"), str(case.value), "-o", "json"]
    env = {name: value for name, value in mesh.env.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def timed(listing: Callable[[], list[str]]) -> float:
        began = time.perf_counter()
        listed = listing()
        seconds = time.perf_counter() - began
        if listed != answer:
            raise WrongResultError(f"{case.key}={case.value} in {mesh.folder} listed {listed}, and not {answer}")
        return seconds

    def by_command() -> list[str]:
        return [job["id"] for job in json.loads(subprocess.check_output(command, env=env))]

    with berth.Client(state_dir=mesh.state_dir) as client:
        calls = [
            timed(lambda: [job.id for job in client.list(last=LAST, **{case.key: case.value})]) for _ in range(CALLS)
        ]
    return Times(min(timed(by_command) for _ in range(COMMANDS)), statistics.median(calls))
