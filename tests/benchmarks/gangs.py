"""The CPU time of gangs, for each member, beside that of plain jobs with the same labels"""

import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import private_mesh
from berth_api.v1.job_pb2 import GroupSpec, JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.process_usage import cpu_seconds

GANGS, NODES, RACK_NODES = 2000, 2000, 10
CPU_TARGET, GROWTH_TARGET = 5, 12
_CAPACITY = {"cpu": 64_000, "memory": 256 * 2**30, "pods": 110}
_RACK = "example.com/rack"
_REQUESTS = [("500m", "1Gi"), ("500m", "4Gi"), ("1", "1Gi"), ("2", "4Gi")]
_ORDERS_PER_REQUEST = 2000


class Order(NamedTuple):
    size: int  # 0 for a single job.
    requests: tuple[str, str] = _REQUESTS[0]
    topology_key: str = ""


class Cost(NamedTuple):
    cpu_seconds: float
    seconds: float


def run(folder: Path, yardstick: float) -> list[Figure]:
    plan = random.Random(0)
    threes = [Order(3)] * GANGS
    varied = [
        Order(plan.choice([0, 0, *range(2, 9)]), plan.choice(_REQUESTS), plan.choice(["", _RACK])) for _ in range(GANGS)
    ]
    figures, costs = [], {}
    for name, orders in {"gangs of 3": threes, "2 to 8, racks and single jobs": varied}.items():
        members = sum(order.size or 1 for order in orders)
        plain = measure(folder / f"plain-{members}", [Order(0, o.requests) for o in orders for _ in range(o.size or 1)])
        cost = costs[name] = measure(folder / f"gangs-{members}", orders)
        figures += [
            Figure(f"{name}: CPU for each member", 1e6 * cost.cpu_seconds / members, "µs"),
            Figure(f"{name}: CPU for each plain job", 1e6 * plain.cpu_seconds / members, "µs"),
            Figure(f"{name}: CPU", cost.cpu_seconds / plain.cpu_seconds, "times plain", decimals=1, at_most=CPU_TARGET),
        ]
    growth = measure(folder / "tenfold", threes * 10).seconds / costs["gangs of 3"].seconds
    return [*figures, Figure("ten times the gangs of 3", growth, "times as long", decimals=1, at_most=GROWTH_TARGET)]


def measure(folder: Path, orders: Sequence[Order]) -> Cost:
    """Time from the first submission to the last placement, with the CPU of the client and of every service."""
    specs = list(map(_spec, orders))
    requests = [
        SubmitJobsRequest(jobs=specs[first : first + _ORDERS_PER_REQUEST])
        for first in range(0, len(specs), _ORDERS_PER_REQUEST)
    ]
    folder.mkdir(mode=0o700)
    with private_mesh({"clusters": _write_clusters(folder)}, folder) as mesh, PlacementWatch(mesh) as watch:
        used = _cpu_clock(folder)
        before, began = used(), time.perf_counter()
        ids = plain_fleet.submit(mesh, requests, "team")
        # A gang is heard of as well as its members.
        ended = plain_fleet.await_placements(watch, sum(order.size + 1 for order in orders))
        cost = Cost(used() - before, ended - began)
    check(folder, dict(zip(ids, orders, strict=True)))
    return cost


def check(folder: Path, orders: dict[str, Order]) -> None:
    """Judge the clusters' journals: each gang whole, in one cluster and rack, started once, on nodes with room."""
    starts_of, used = defaultdict(list), defaultdict(Counter)
    for start in plain_fleet.starts_in(folder):
        starts_of[str(start.get("gang") or start["job"])].append(start)
        used[start["node"]].update(start["requests"])
    if starts_of.keys() != orders.keys():
        raise WrongResultError("the clusters did not start just the jobs and gangs that were submitted")
    for job_id, order in orders.items():
        starts = starts_of[job_id]
        if sorted(start.get("rank") or 0 for start in starts) != list(range(order.size or 1)):
            raise WrongResultError(f"{job_id} did not start each of its members once")
        places = {tuple(start["node"].split("-")[: 2 if order.topology_key else 1]) for start in starts}
        if len(places) > 1:
            raise WrongResultError(f"the gang {job_id} is spread over {sorted(places)}")
    for node, amounts in used.items():
        if any(amount > _CAPACITY[resource] for resource, amount in amounts.items()):
            raise WrongResultError(f"{node} is overbooked: {dict(amounts)}")


def _spec(order: Order) -> JobSpec:
    template = JobTemplate(
        command=["work"], requests=dict(zip(("cpu", "memory"), order.requests, strict=True)), labels={"app": "train"}
    )
    group = GroupSpec(completions=order.size, gang=True, topology_key=order.topology_key) if order.size else None
    return JobSpec(template=template, group=group)


def _write_clusters(folder: Path) -> list[dict[str, object]]:
    """A node's name tells its cluster and its rack. Every cluster numbers its racks from 0."""
    clusters: list[dict[str, object]] = []
    capacity = {"cpu": f"{_CAPACITY['cpu']}m", "memory": str(_CAPACITY["memory"]), "pods": str(_CAPACITY["pods"])}
    for number in range(plain_fleet.CLUSTERS):
        nodes = [
            {
                "name": f"c{number}-r{i // RACK_NODES}-n{i}",
                "capacity": capacity,
                "labels": {_RACK: f"r{i // RACK_NODES}"},
            }
            for i in range(NODES // plain_fleet.CLUSTERS)
        ]
        file = folder / f"nodes-{number}.json"
        file.write_text(json.dumps(nodes))
        clusters.append({"name": f"sim-{number}", "connector": "simulated", "nodes": file})
    return clusters


def _cpu_clock(folder: Path) -> Callable[[], float]:
    pids = json.loads((folder / "pids.json").read_text()).values()
    return lambda: time.process_time() + sum(map(cpu_seconds, pids))
