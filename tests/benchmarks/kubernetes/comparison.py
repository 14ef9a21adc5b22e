"""Times each contender on a control plane of its own, in the same way."""

import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.kubernetes import audit, contenders, manifests
from tests.benchmarks.kubernetes.bare_client import connected, encode_post
from tests.benchmarks.kubernetes.contenders import Named
from tests.support.kubernetes.binding_watch import BindingWatch
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.objects import NODES

TARGET_PERCENT = 80  # Of the ceiling's rate, on each list.
TIMED_PERCENT = 99
STALL_SECONDS = 60.0  # With no binding for this long, a contender has given up.
SETTLE_SECONDS = 3.0  # The same for the last 1%, which is counted but not timed.


class Row(NamedTuple):
    seconds: float  # NaN if too few were placed, so that no ratio is made of it.
    placed: int
    cpu_seconds: dict[str, float]


def compare(folder: Path, nodes: Named, jobs: Named, peers: bool) -> list[Figure]:
    ours = measure(folder / "berth", contenders.berth, nodes, jobs)
    ceiling = measure(folder / "ceiling", contenders.ceiling, nodes, jobs, must_fit=False)
    rows = {"Berth": ours, "ceiling": ceiling}
    ratios = [
        Figure("Berth's share of the ceiling", 100 * ceiling.seconds / ours.seconds, "%", at_least=TARGET_PERCENT)
    ]
    if peers:
        theirs = rows["kube-scheduler"] = measure(folder / "kube-scheduler", contenders.kube_scheduler, nodes, jobs)
        ratios += [
            Figure(f"{name} against kube-scheduler", theirs.seconds / rows[name].seconds, "times", decimals=2)
            for name in ("Berth", "ceiling")
        ]
    timed, total = _timed_count(jobs), f"of {len(jobs):,}"
    return [
        *(Figure(f"{name}: {TIMED_PERCENT}% have a node", row.seconds, "s", decimals=2) for name, row in rows.items()),
        *(Figure(f"{name}: rate", timed / row.seconds, "pods per s") for name, row in rows.items()),
        *(Figure(f"{name}: placed", row.placed, total, at_least=timed) for name, row in rows.items()),
        *ratios,
        *(
            Figure(f"{name}: CPU, {process}", 1000 * seconds / timed, "ms per pod", decimals=2)
            for name, row in rows.items()
            for process, seconds in (row.cpu_seconds | {"all": sum(row.cpu_seconds.values())}).items()
        ),
    ]


def measure(folder: Path, prepare: Callable, nodes: Named, jobs: Named, must_fit: bool = True) -> Row:
    timed = _timed_count(jobs)
    with ControlPlane(folder) as plane:
        with connected(plane.api) as send:
            send([[encode_post(plane.api, NODES, manifests.node(*node))] for node in nodes.items()])
        with prepare(plane, nodes, jobs) as contender, BindingWatch(plane.api) as watch:
            pids = {"client and watcher": os.getpid(), **plane.pids(), **contender.pids}
            before = _cpu_seconds(pids)
            started_at = time.perf_counter()
            contender.submit()
            reached = _await_bindings(watch, timed, STALL_SECONDS)
            cpu_seconds = {name: after - before[name] for name, after in _cpu_seconds(pids).items()}
            _await_bindings(watch, len(jobs), SETTLE_SECONDS)
        bindings, pods = watch.bindings(), list(audit.bound_pods(plane.api))
    if lost := {binding.pod for binding in bindings} - {pod["metadata"]["name"] for pod in pods}:
        raise WrongResultError(f"{folder.name}: {len(lost):,} pods that were counted are gone, such as {min(lost)}")
    if must_fit and (faults := audit.find_faults(pods, nodes, jobs)):
        raise WrongResultError(f"{folder.name}: the audit found {len(faults):,} faults, first: {faults[0]}")
    return Row(bindings[timed - 1].seen_at - started_at if reached else math.nan, len(pods), cpu_seconds)


def _timed_count(jobs: Named) -> int:
    return math.ceil(len(jobs) * TIMED_PERCENT / 100)


def _await_bindings(watch: BindingWatch, count: int, patience: float) -> bool:
    seen, moved_at = 0, time.monotonic()
    while len(watch) < count:
        if len(watch) > seen:
            seen, moved_at = len(watch), time.monotonic()
        elif time.monotonic() - moved_at > patience:
            return False
        time.sleep(0.05)
    return True


def _cpu_seconds(pids: Mapping[str, int]) -> dict[str, float]:
    times = {name: psutil.Process(pid).cpu_times() for name, pid in pids.items()}
    return {name: used.user + used.system for name, used in times.items()}
