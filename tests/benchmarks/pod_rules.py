"""Pods with rules between them, against plain pods with the same labels: the CPU for each, and at ten times as many"""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import private_mesh
from berth_api.v1.job_pb2 import Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.pod_rules_checker import check
from tests.benchmarks.process_usage import cpu_seconds

RUNS = 1
NODES, ZONES = 2000, 8
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
PODS_PER_REQUEST = 2400
TARGET_CPU_RATIO, TARGET_GROWTH = 5, 12


class Load(NamedTuple):
    name: str
    groups: int
    size: int
    rule: str = ""  # "apart", "prefer apart" or "spread", within each group. With none, the pods are plain.
    key: str = HOST


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float


SCALED = [Load("groups of 3, apart", 2000, 3, "apart"), Load("spread over hosts", 1, 6000, "spread")]
OTHERS = [
    Load("groups of 3, in different zones", 2000, 3, "apart", ZONE),
    Load("groups of 3, preferably apart", 2000, 3, "prefer apart"),
    Load("groups of 4, apart", 2500, 4, "apart"),
]


def run(folder: Path, yardstick: float) -> list[Figure]:
    plain: dict[tuple[int, int], Cost] = {}
    figures = []
    for number, load in enumerate([*SCALED, *OTHERS]):
        pods = load.groups * load.size
        if (labels := (load.groups, load.size)) not in plain:
            plain[labels] = measure(folder / f"plain-{number}", load._replace(rule=""))
        cost = measure(folder / f"rules-{number}", load)
        ratio = cost.cpu_seconds / plain[labels].cpu_seconds
        figures += [
            Figure(f"{load.name}: CPU for each of {pods:,}", 1e6 * cost.cpu_seconds / pods, "µs"),
            Figure("  against plain pods", ratio, "times", decimals=1, at_most=TARGET_CPU_RATIO),
        ]
        if load in SCALED:
            fewer = load._replace(groups=load.groups // 10) if load.groups > 1 else load._replace(size=load.size // 10)
            growth = cost.seconds / measure(folder / f"tenth-{number}", fewer).seconds
            figures.append(Figure("  time against a tenth as many", growth, "times", decimals=1, at_most=TARGET_GROWTH))
    return figures


def measure(folder: Path, load: Load, node_count: int = NODES) -> Cost:
    """Place a load on a new mesh of one cluster, from the first request to the last placement, and check it."""
    folder.mkdir(mode=0o700)
    capacity = {"cpu": "64", "memory": "256Gi", "pods": "110"}
    nodes = [
        {"name": f"node-{index}", "capacity": capacity, "labels": {ZONE: f"zone-{index % ZONES}"}}
        for index in range(node_count)
    ]
    (folder / "nodes.json").write_text(json.dumps(nodes))
    pods = [make_pod(load, group, member) for group in range(load.groups) for member in range(load.size)]
    requests = [_request(pods[first : first + PODS_PER_REQUEST]) for first in range(0, len(pods), PODS_PER_REQUEST)]
    cluster = {"name": "sim", "connector": "simulated", "nodes": folder / "nodes.json"}
    with private_mesh({"clusters": [cluster]}, folder) as mesh, PlacementWatch(mesh) as watch:
        pids = json.loads((folder / "pids.json").read_text())
        before, started_at = _cpu_seconds(pids), time.perf_counter()
        job_ids = plain_fleet.submit(mesh, requests, "user")
        seconds = plain_fleet.await_placements(watch, len(pods)) - started_at
        cpu = _cpu_seconds(pids) - before
        if json.loads((folder / "pids.json").read_text()) != pids:
            raise WrongResultError("a service died and was restarted")
    check(nodes, dict(zip(job_ids, pods, strict=True)), folder / "clusters" / "sim")
    return Cost(cpu, seconds)


def _cpu_seconds(pids: dict[str, int]) -> float:
    return time.process_time() + sum(map(cpu_seconds, pids.values()))


def _request(pods: list[dict[str, Any]]) -> SubmitJobsRequest:
    content = json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}).encode()
    return SubmitJobsRequest(manifests=[Manifest(filename="pods.json", content=content)])


def make_pod(load: Load, group: int, member: int) -> dict[str, Any]:
    labels = {"app": "store", "group": f"group-{group}"}
    container = {"name": "main", "image": "store", "resources": {"requests": {"cpu": "1", "memory": "2Gi"}}}
    spec: dict[str, Any] = {"containers": [container], "restartPolicy": "Never"}
    term = {"topologyKey": load.key, "labelSelector": {"matchLabels": labels}}
    if load.rule == "apart":
        spec["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    elif load.rule == "prefer apart":
        weighted = {"weight": 100, "podAffinityTerm": term}
        spec["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [weighted]}}
    elif load.rule == "spread":
        spec["topologySpreadConstraints"] = [{**term, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
    metadata = {"name": f"store-{group}-{member}", "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
