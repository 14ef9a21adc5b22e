"""Judges each device of a replay from its files alone. It imports nothing of Berth, so it cannot share a mistake."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.support.placement_checker import POD_SLOTS, Fault, rows, rows_by_name

WHOLE = 1000


class Job(NamedTuple):
    cpu: int
    memory: int
    devices: int
    milli: int  # Of each of its devices.
    models: frozenset[str]

    @classmethod
    def of(cls, row):
        devices = int(row["num_gpu"])
        models = frozenset(row.get("gpu_spec", "").split("|")) - {""}
        return cls(
            int(row["cpu_milli"]), int(row["memory_mib"]), devices, int(row["gpu_milli"]) * bool(devices), models
        )


class Node:
    """What is free on it."""

    def __init__(self, row):
        self.cpu, self.memory, self.pods = int(row["cpu_milli"]), int(row["memory_mib"]), POD_SLOTS
        self.model = row["model"]
        self.free = [WHOLE] * int(row["gpu"])

    def suits(self, job):
        return not job.models or self.model in job.models

    def has_room(self, job):
        if job.cpu > self.cpu or job.memory > self.memory or self.pods < 1 or not self.suits(job):
            return False
        return sum(free >= job.milli for free in self.free) >= job.devices

    def take(self, job, devices):
        self.cpu, self.memory, self.pods = self.cpu - job.cpu, self.memory - job.memory, self.pods - 1
        for device in devices:
            self.free[device] -= job.milli


class Placement(NamedTuple):
    job: str
    node: str
    devices: tuple[int, ...]


class Verdict(NamedTuple):
    faults: list[Fault]
    allocated: int  # Thousandths of a GPU.
    # Jobs that were left out, though the jobs before them in the list left them room. Later ones took it.
    overtaken: int


def judge(nodes_csv, jobs_csv, placements_csv, state_dir):
    nodes = {name: Node(row) for name, row in rows_by_name(nodes_csv, "sn").items()}
    jobs = {name: Job.of(row) for name, row in rows_by_name(jobs_csv, "name").items()}
    reported = Counter(
        Placement(row["job"], row["node"], tuple(map(int, row["gpus"].split()))) for row in rows(placements_csv)
    )
    started, ended = _read_journals(state_dir)
    faults = [
        *(Fault("not in a journal", p.job, p.node) for p in reported - started),
        *(Fault("only in a journal", p.job, p.node) for p in started - reported),
        *(Fault("ended", uid) for uid in ended),
    ]
    by_job = defaultdict(list)
    for placement in (reported | started).elements():
        if fault := _misplaced(placement, jobs, nodes):
            faults.append(fault)
        else:
            by_job[placement.job].append(placement)
    faults += [Fault("placed twice", name) for name, each in by_job.items() if len(each) > 1]
    tenants, overtaken, shut_out = defaultdict(list), 0, set()
    for name, job in jobs.items():
        for placement in by_job.get(name, ()):
            nodes[placement.node].take(job, placement.devices)
            for device in placement.devices:
                tenants[placement.node, device].append(job.milli)
        if name not in by_job and job not in shut_out:
            if any(node.has_room(job) for node in nodes.values()):
                overtaken += 1
            else:
                shut_out.add(job)  # No job ends, so for good.
    for (node, device), amounts in tenants.items():
        if WHOLE in amounts and min(amounts) < WHOLE:
            faults.append(Fault("whole-GPU job on a shared device", node, str(device)))
        elif sum(amounts) > WHOLE:
            faults.append(Fault("device overfilled", node, str(device)))
    for name, node in nodes.items():
        faults += [Fault("overbooked", name, what) for what in ("cpu", "memory", "pods") if getattr(node, what) < 0]
    placed = {placement.job for placement in reported | started}
    left_out = {job: name for name, job in jobs.items() if name not in placed and job not in shut_out}
    for job, name in left_out.items():
        if any(node.has_room(job) for node in nodes.values()):
            faults.append(Fault("left out with room", name))
    return Verdict(faults, sum(map(sum, tenants.values())), overtaken)


def _misplaced(placement, jobs, nodes):
    if placement.job not in jobs or placement.node not in nodes:
        return Fault("unknown job or node", placement.job, placement.node)
    job, node, devices = jobs[placement.job], nodes[placement.node], placement.devices
    if not node.suits(job):
        return Fault("wrong GPU model", placement.job, placement.node)
    if not job.devices == len(devices) == len(set(devices)):
        return Fault("wrong number of devices", placement.job, placement.node)
    if not all(0 <= device < len(node.free) for device in devices):
        return Fault("no such device", placement.job, placement.node)
    return None


def _read_journals(state_dir):
    started, ended = Counter(), []
    for journal in Path(state_dir).glob("clusters/*/journal.jsonl"):
        for entry in map(json.loads, journal.read_text(encoding="utf-8").splitlines()):
            if entry["event"] == "start":
                started[Placement(entry["name"], entry["node"], tuple(entry.get("gpus", ())))] += 1
            elif entry["event"] == "end":
                ended.append(entry["uid"])
    return started, ended
