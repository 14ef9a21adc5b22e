"""One round of `schedule_once`: 10,000 tasks of the trace's shapes on 10,000 hosts, bin-packing CPU and memory"""

import csv
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from berth.matcher import Matcher, Offer, Result, Task
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.support import traces

TASKS = HOSTS = 10_000
RATE_TARGET = 2.0
_GPU = "nvidia.com/gpu"
_SLACK = 1e-8  # Fitness this close to the best is a tie.

Amounts = tuple[int, int, int]  # Millicores, MiB and GPUs.


def run(folder: Path, yardstick: float) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    needs, machines = _read(traces.job_list("default"), "num_gpu", TASKS), _read(traces.NODES, "gpu", HOSTS)
    began = time.perf_counter()
    tasks, offers = make_inputs(needs, machines)
    called = time.perf_counter()
    result = Matcher(fitness="bin-pack(cpu, memory)").schedule_once(tasks, offers)
    ended = time.perf_counter()
    placed = check(needs, machines, result)
    rate = placed / (ended - called)
    return [
        Figure("assignments", rate, "per s"),
        Figure("against the yardstick", rate / yardstick, "times", decimals=2, at_least=RATE_TARGET),
        Figure("with making tasks and offers", placed / (ended - began), "per s"),
        Figure("placed", placed, f"of {TASKS:,}"),
        Figure("hosts used", len(result.assignments), f"of {HOSTS:,}"),
    ]


def make_inputs(needs: Sequence[Amounts], machines: Sequence[Amounts]) -> tuple[list[Task], list[Offer]]:
    """Tasks and hosts are named by their indexes."""
    tasks = [
        Task(str(index), cpu=f"{cpu}m", memory=mib << 20, resources={_GPU: gpus})
        for index, (cpu, mib, gpus) in enumerate(needs)
    ]
    offers = [
        Offer(f"offer-{index}", str(index), cpu=f"{cpu}m", memory=mib << 20, resources={_GPU: gpus})
        for index, (cpu, mib, gpus) in enumerate(machines)
    ]
    return tasks, offers


def check(needs: Sequence[Amounts], machines: Sequence[Amounts], result: Result) -> int:
    """Replay the round with none of Berth's code, and return how many tasks it placed."""
    pairs = [(int(each.task.id), int(host)) for host, found in result.assignments.items() for each in found.tasks]
    if sorted([task for task, _ in pairs] + list(map(int, result.failures))) != list(range(len(needs))):
        raise WrongResultError("the result does not have each task once")
    for name, found in result.assignments.items():
        if [offer.id for offer in found.offers] != [f"offer-{name}"]:
            raise WrongResultError(f"the assignment to host {name} does not use that host's offer")
    hosts, capacity = dict(pairs), np.array(machines).T.copy()
    used = np.zeros_like(capacity)
    for task, need in enumerate(needs):
        after = used + np.array(need)[:, None]
        fitness = np.where((after <= capacity).all(axis=0), (after[:2] / capacity[:2]).mean(axis=0), -1)
        if (host := hosts.get(task)) is None:
            if fitness.max() >= 0:
                raise WrongResultError(f"task {task} was not placed, though host {fitness.argmax()} had room")
        elif fitness[host] < 0:
            raise WrongResultError(f"task {task} overbooks host {host}")
        elif fitness[host] < fitness.max() - _SLACK:
            raise WrongResultError(f"task {task} went to host {host}, though {fitness.argmax()} would be fuller")
        else:
            used[:, host] += need
    return len(pairs)


def _read(path: Path, gpu_column: str, count: int) -> list[Amounts]:
    with path.open(newline="") as file:
        rows = [(int(row["cpu_milli"]), int(row["memory_mib"]), int(row[gpu_column])) for row in csv.DictReader(file)]
    return list(islice(cycle(rows), count))
