"""A mesh of equal simulated nodes, and the steps that the benchmarks on it share."""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh, private_mesh
from berth_api.v1.job_pb2 import JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_submit.intake.validation import MAX_JOBS
from tests.benchmarks.figures import WrongResultError

CLUSTERS, JOBS_PER_NODE = 4, 100
NODE_CPUS = 128
_SIZES = [("500m", "1Gi"), ("500m", "4Gi"), ("1", "1Gi"), ("1", "4Gi")]


def mesh_of(
    folder: Path, nodes_by_pool: Mapping[str, int], settings: Mapping[str, object] | None = None
) -> AbstractContextManager[PrivateMesh]:
    """Every cluster gets its part of each pool's nodes. The first pool is the default."""
    folder.mkdir(mode=0o700)
    capacity = {"cpu": str(NODE_CPUS), "memory": "512Gi", "pods": "110"}
    default, clusters = next(iter(nodes_by_pool)), []
    for number in range(CLUSTERS):
        nodes = [
            {"name": f"{pool}-{index}", "capacity": capacity, "labels": {} if pool == default else {"berth/pool": pool}}
            for pool, count in nodes_by_pool.items()
            for index in range(number, count, CLUSTERS)
        ]
        file = folder / f"nodes-{number}.json"
        file.write_text(json.dumps(nodes))
        clusters.append({"name": f"sim-{number}", "connector": "simulated", "nodes": file})
    pools = [{"name": pool} for pool in nodes_by_pool]
    return private_mesh({"clusters": clusters, "pools": pools, "defaultPool": default, **(settings or {})}, folder)


def mixed_jobs(count: int, pool: str = "") -> list[SubmitJobsRequest]:
    """Return as few requests as hold so many endless jobs, of four sizes in turn."""
    kinds = [
        JobSpec(template=JobTemplate(command=["work"], requests={"cpu": cpu, "memory": memory}, pool=pool))
        for cpu, memory in _SIZES
    ]
    jobs = [kinds[number % len(kinds)] for number in range(count)]
    return [SubmitJobsRequest(jobs=jobs[first : first + MAX_JOBS]) for first in range(0, count, MAX_JOBS)]


def submit(mesh: PrivateMesh, requests: Sequence[SubmitJobsRequest], user: str) -> list[str]:
    metadata = (*mesh.credential, ("berth-as", user))
    replies = [mesh.api.SubmitJobs(request, metadata=metadata, timeout=CALL_SECONDS) for request in requests]
    return [job_id for reply in replies for job_id in reply.ids]


def await_placements(watch: PlacementWatch, count: int) -> float:
    """Return when the last of so many was heard of, by time.perf_counter."""
    placed = 0
    while placed < count:
        if (latest := watch.wait_for_more(placed, CALL_SECONDS)) == placed:
            raise WrongResultError(f"placing stopped after {placed:,} of {count:,} jobs")
        placed = latest
    return watch.last_placed_at


def starts_in(folder: Path) -> list[dict[str, Any]]:
    """Return what the clusters' journals say was started."""
    journals = folder.glob("clusters/*/journal*.jsonl")
    lines = (json.loads(line) for journal in journals for line in journal.read_text().split("\n")[:-1])
    return [line for line in lines if line["event"] == "start"]


def check_starts(folder: Path, job_ids: Sequence[str]) -> None:
    if sorted(str(start["job"]) for start in starts_in(folder)) != sorted(job_ids):
        raise WrongResultError("the clusters did not start just the jobs that had room, each once")
