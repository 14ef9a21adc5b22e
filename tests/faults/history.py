"""Gathers what the checker reads, as plain data. docs/design/chaos.md describes it."""

import asyncio
import csv
import json
import time

from berth_api.v1 import accounting_pb2, job_pb2, submit_pb2
from tests.faults import books
from tests.faults.load import host_work, mover
from tests.faults.load.traffic import UNFINISHED, state_of

_READ_SECONDS = 30


async def wait_for_quiet(fleet, traffic, seconds):
    """Give up silently once the journals have stood still for `seconds`: the checker names whatever is left."""
    began = moved = time.monotonic()
    written = 0
    request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(states=UNFINISHED), page_size=1)
    while time.monotonic() < min(moved + seconds, began + 4 * seconds):
        size = sum(file.stat().st_size for file in fleet.state_dir.glob("clusters/*/journal.jsonl"))
        if size != written:
            written, moved = size, time.monotonic()
        page = await traffic.call("ListJobs", request, _READ_SECONDS)
        busy = page.jobs or page.next_page_token or (await books.read(fleet))["holds"]
        if not busy and all(map(_is_empty, await _clusters(traffic))):
            return
        await asyncio.sleep(0.3)


async def gather(fleet, traffic, faults=(), readings=()):
    simulated = [*fleet.clusters, mover.CLUSTER] if fleet.whole else fleet.clusters
    journals = {cluster: journal(fleet, cluster) for cluster in simulated}
    nodes = {cluster: _nodes(fleet.node_file(cluster)) for cluster in simulated}
    if fleet.whole:
        journals[host_work.CLUSTER] = list(map(json.loads, fleet.host_journal.read_text().splitlines()))
        nodes[host_work.CLUSTER] = dict.fromkeys(host_work.WORKERS, host_work.CAPACITY)
    return {
        "faults": list(faults),
        "submits": traffic.submits,
        "cancels": traffic.cancels,
        "reads": traffic.reads,
        "errors": dict(traffic.errors),
        "jobs": await _jobs(traffic, groups=False) + await _jobs(traffic, groups=True),
        "clusters": await _clusters(traffic),
        "journals": journals,
        "nodes": nodes,
        "quotas": traffic.quotas,
        "books": [*readings, await books.read(fleet)],
        "failures": await books.failures(fleet),
        "victims": await books.victims(fleet),
        "loans": traffic.loans,
        "downloads": traffic.downloads,
        "plans": traffic.mover.plans,
        "troubles": fleet.troubles,
    }


async def accounting(traffic):
    request = accounting_pb2.GetAccountingRequest(first_day="2000-01-01", by=["user", "cluster"])
    reply = await traffic.call("GetAccounting", request, _READ_SECONDS)
    fields = "user", "cluster", "cpu_hours", "gpu_hours", "memory_gib_hours"
    return [{field: getattr(row, field) for field in fields} for row in reply.rows]


def journal(fleet, cluster):
    # Older segments have numbers in their names, which sort before "journal.jsonl".
    files = sorted((fleet.state_dir / "clusters" / cluster).glob("journal*.jsonl"))
    lines = [line for file in files for line in file.read_text().split("\n")[:-1]]
    return [entry for entry in map(json.loads, lines) if entry["event"] in ("start", "end")]


async def _jobs(traffic, groups):
    request = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(groups=groups), page_size=5000)
    jobs = []
    for _ in range(10_000):
        page = await traffic.call("ListJobs", request, _READ_SECONDS)
        jobs += map(_job, page.jobs)
        if not page.next_page_token:
            return jobs
        request.page_token = page.next_page_token
    raise RuntimeError("the list of jobs has no last page")


def _job(job):
    noted = {"id": job.id, "name": job.name, "state": state_of(job), "group": job.group_id, "index": job.index}
    return noted | {"finished": job.finish_time.ToNanoseconds() / 1e9, "runs": list(map(_run, job.runs))}


def _run(run):
    reason = job_pb2.EndReason.Name(run.end_reason).removeprefix("END_REASON_").lower()
    stamps = {"recorded": run.record_time, "started": run.start_time, "ended": run.end_time}
    times = {name: stamp.ToNanoseconds() / 1e9 for name, stamp in stamps.items()}
    return {"uid": run.uid, "cluster": run.cluster, "node": run.node, "reason": reason} | times


async def _clusters(traffic):
    reply = await traffic.call("ListClusters", submit_pb2.ListClustersRequest(), _READ_SECONDS)
    return [
        {"name": c.name, "ready": c.ready, "runs": c.run_count, "reserved": c.reservation_count, "used": dict(c.used)}
        for c in reply.clusters
    ]


def _is_empty(cluster):
    return cluster["ready"] and not (cluster["runs"] or cluster["reserved"] or any(cluster["used"].values()))


def _nodes(file):
    return {
        row["name"]: {
            "cpu": int(row["cpu_milli"]),
            "memory": int(row["memory_mib"]) * 2**20,
            "nvidia.com/gpu": int(row["gpu"]),
            "pods": int(row["pods"]),
        }
        for row in csv.DictReader(file.read_text().splitlines())
    }
