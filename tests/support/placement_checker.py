"""Judges a replay from its files alone. It imports nothing of Berth, so it cannot share a mistake with it."""

import csv
import json
import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

POD_SLOTS = 110
RESOURCES = ("CPU", "memory", "GPUs", "pods")


class Fault(NamedTuple):
    kind: str
    subject: str
    detail: str = ""


class Node(NamedTuple):
    capacity: tuple[int, ...]
    model: str


class Job(NamedTuple):
    needs: tuple[int, ...]
    models: frozenset[str]

    def accepts(self, node):
        return not self.models or node.model in self.models


class Placement(NamedTuple):
    job: str
    cluster: str
    node: str


def find_faults(nodes_csv, jobs_csv, placements_csv, state_dir):
    """Return all that is wrong with a replay whose mesh kept its state in `state_dir`."""
    nodes, jobs = read_nodes(nodes_csv), read_jobs(jobs_csv)
    reported = read_placements(placements_csv)
    started, ended = read_journals(state_dir)
    # What the clusters ran counts as well as what the replay owned up to.
    placements = list((Counter(reported) | Counter(started)).elements())
    known = [placement for placement in placements if placement.job in jobs and placement.node in nodes]
    free = free_room(nodes, jobs, known)
    return [
        *(Fault("unknown job", p.job) for p in placements if p.job not in jobs),
        *(Fault("unknown node", p.node) for p in placements if p.node not in nodes),
        *(Fault("wrong GPU model", p.job, p.node) for p in known if not jobs[p.job].accepts(nodes[p.node])),
        *(Fault("not in a journal", p.job, p.node) for p in Counter(reported) - Counter(started)),
        *(Fault("only in a journal", p.job, p.node) for p in Counter(started) - Counter(reported)),
        *(Fault("ended", job) for job in ended),
        *placed_twice(placements),
        *in_two_clusters(placements),
        *overbooked(free),
        *left_out_with_room(nodes, jobs, known, free),
    ]


def free_room(nodes, jobs, placements):
    free = {name: list(node.capacity) for name, node in nodes.items()}
    for placement in placements:
        for index, amount in enumerate(jobs[placement.job].needs):
            free[placement.node][index] -= amount
    return free


def placed_twice(placements):
    counts = Counter(placement.job for placement in placements)
    return [Fault("placed twice", job) for job, count in counts.items() if count > 1]


def in_two_clusters(placements):
    counts = Counter(node for node, _ in {(placement.node, placement.cluster) for placement in placements})
    return [Fault("node in two clusters", node) for node, count in counts.items() if count > 1]


def overbooked(free):
    return [
        Fault("overbooked", name, resource)
        for name, amounts in free.items()
        for resource, amount in zip(RESOURCES, amounts, strict=True)
        if amount < 0
    ]


def left_out_with_room(nodes, jobs, placements, free):
    def node_with_room(job):
        for name, node in nodes.items():
            if job.accepts(node) and all(need <= room for need, room in zip(job.needs, free[name], strict=True)):
                return name
        return None

    placed = {placement.job for placement in placements}
    left_out = {name: job for name, job in jobs.items() if name not in placed}
    room = {job: node_with_room(job) for job in set(left_out.values())}
    return [Fault("left out with room", name, room[job]) for name, job in left_out.items() if room[job]]


def read_nodes(path):
    return {
        name: Node((int(row["cpu_milli"]), int(row["memory_mib"]), int(row["gpu"]), POD_SLOTS), row["model"])
        for name, row in rows_by_name(path, "sn").items()
    }


def read_jobs(path):
    return {
        name: Job(
            (int(row["cpu_milli"]), int(row["memory_mib"]), whole_gpus(row), 1),
            frozenset(row.get("gpu_spec", "").split("|")) - {""},
        )
        for name, row in rows_by_name(path, "name").items()
    }


def whole_gpus(row):
    return max(int(row["num_gpu"]), math.ceil(int(row.get("gpu_milli") or 0) / 1000))


def read_placements(path):
    # An apostrophe in front keeps a spreadsheet from running a name as a formula.
    return [Placement(*(row[column].removeprefix("'") for column in Placement._fields)) for row in rows(path)]


def read_journals(state_dir):
    """Return the runs that the simulated clusters started, and the names of the jobs whose run ended."""
    started, ended, names = [], [], {}
    for journal in sorted(Path(state_dir).glob("clusters/*/journal.jsonl")):
        for entry in map(json.loads, journal.read_text(encoding="utf-8").splitlines()):
            if entry["event"] == "start":
                names[entry["uid"]] = entry["name"]
                started.append(Placement(entry["name"], journal.parent.name, entry["node"]))
            elif entry["event"] == "end" and entry["uid"] in names:
                ended.append(names[entry["uid"]])
    return started, ended


def rows_by_name(path, column):
    listed = rows(path)
    by_name = {row[column]: row for row in listed}
    if len(by_name) != len(listed):
        raise ValueError(f"{path} repeats a name, so its placements cannot be told apart")
    return by_name


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))
