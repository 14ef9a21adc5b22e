"""With 300,000 jobs queued, the time that a lone job takes while other users flood Submit"""

import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS, PrivateMesh, private_mesh
from berth_api.v1.job_pb2 import JobFilter
from berth_api.v1.submit_pb2 import CancelJobsRequest, SubmitJobsRequest
from berth_api.v1.token_pb2 import CreateTokenRequest
from berth_api.v1.token_pb2_grpc import TokenServiceStub
from berth_submit.intake.validation import MAX_JOBS
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods import file_floods, label_floods, ledger_floods, log_floods, scene
from tests.benchmarks.floods.flooder import Flooder
from tests.benchmarks.floods.scene import Caller, Flood
from tests.benchmarks.process_usage import peak_mib

RUNS = 1
# All at once, they start in this order. Those that take work to set up come first, since the others would slow that.
FLOODS = [
    label_floods.JOBS,
    label_floods.GANGS,
    log_floods.SWEEP,
    log_floods.ONE_JOB,
    ledger_floods.CANCELS,
    ledger_floods.USAGE,
    ledger_floods.LISTS,
    file_floods.ABANDONED_FILES,
    file_floods.OVERSIZED,
]
SECONDS_EACH, FEWEST_JOBS = 4.0, 10
REST_SECONDS = 0.05
TARGET_RATIO, TARGET_MIB = 10, 500


class _LoneJobs:
    """Times one user's jobs, one at a time. Each is then cancelled, since room that frees up wakes parked jobs."""

    def __init__(self, mesh: PrivateMesh, watch: PlacementWatch, caller: Caller) -> None:
        self._mesh, self._watch, self._caller = mesh, watch, caller
        self.ids: list[str] = []

    def time_some(self) -> list[float]:
        times, until = list[float](), time.perf_counter() + SECONDS_EACH
        while len(times) < FEWEST_JOBS or time.perf_counter() < until:
            times.append(self.time_one())
        return times

    def time_one(self) -> float:
        time.sleep(REST_SECONDS)
        began, placed = time.perf_counter(), len(self._watch.placed)
        (job_id,) = self._mesh.api.SubmitJobs(SubmitJobsRequest(jobs=[scene.job(1)]), **self._caller.options).ids
        self.ids.append(job_id)
        while job_id not in self._watch.placed:
            placed = self._watch.wait_for_more(placed, 1)
            if time.perf_counter() - began > CALL_SECONDS:
                raise WrongResultError(f"job {job_id} was not placed within {CALL_SECONDS} s")
        seconds = time.perf_counter() - began
        self._mesh.api.CancelJobs(CancelJobsRequest(filter=JobFilter(ids=[job_id])), **self._caller.options)
        return seconds


def run(folder: Path, yardstick: float) -> list[Figure]:
    folder /= "state"
    with _mesh(folder) as mesh, PlacementWatch(mesh) as watch, contextlib.ExitStack() as stack:
        pids = json.loads((folder / "pids.json").read_text())
        callers = {user: _caller(mesh, user) for user in {"lone", *(flood.user for flood in FLOODS)}}
        stack.callback(_end_real_jobs, mesh)
        fillers = plain_fleet.submit(mesh, [SubmitJobsRequest(jobs=[scene.job(scene.FILLER_CPUS)] * scene.NODES)], "f")
        plain_fleet.await_placements(watch, scene.NODES)
        waiting = SubmitJobsRequest(jobs=[scene.job(scene.WAITING_CPUS)] * MAX_JOBS)
        plain_fleet.submit(mesh, [waiting] * (scene.QUEUED // MAX_JOBS), scene.QUEUE_OWNER)
        ready = [(each, callers[each.user], _prepare(mesh, each, callers[each.user])) for each in FLOODS]
        lone = _LoneJobs(mesh, watch, callers["lone"])
        lone.time_one()  # The queue takes jobs in order, so it now has all the others.
        idle = statistics.median(lone.time_some())
        figures = [Figure("submit to placed, idle", idle * 1000, "ms", decimals=1)]
        for each in ready:
            figures += _during(each[0].name, [each], lone, idle)
        figures += _during("all at once", ready, lone, idle)
        peak = max(peak_mib(pid) for name, pid in pids.items() if name.startswith("submit"))
        if json.loads((folder / "pids.json").read_text()) != pids:
            raise WrongResultError("a service died and was restarted")
    plain_fleet.check_starts(folder, fillers + lone.ids)
    return [*figures, Figure("peak memory, Submit", peak, "MiB", under=TARGET_MIB)]


def _prepare(mesh: PrivateMesh, flood: Flood, caller: Caller) -> Any:
    if flood.other_user:
        return _caller(mesh, flood.other_user)
    return flood.prepare and flood.prepare(caller)


def _during(name: str, floods: Sequence[tuple[Flood, Caller, Any]], lone: _LoneJobs, idle: float) -> list[Figure]:
    with contextlib.ExitStack() as stack:
        flooders = [stack.enter_context(contextlib.closing(Flooder(*each))) for each in floods]
        for flooder in flooders:
            flooder.start()
        times = lone.time_some()
        for flooder in flooders:
            flooder.stop()
        theirs = [figure for flooder in flooders for figure in flooder.figures()]
    return [
        Figure(f"during {name}, median", statistics.median(times) / idle, "times", decimals=1, at_most=TARGET_RATIO),
        Figure("  slowest", max(times) / idle, "times", decimals=1),
        *(dataclasses.replace(figure, name=f"  {figure.name}") for figure in theirs),
    ]


def _mesh(folder: Path) -> contextlib.AbstractContextManager[PrivateMesh]:
    folder.mkdir(mode=0o700)
    capacity = {"cpu": str(scene.NODE_CPUS), "memory": "512Gi", "pods": "110"}
    nodes = folder / "nodes.json"
    nodes.write_text(json.dumps([{"name": f"node-{number}", "capacity": capacity} for number in range(scene.NODES)]))
    local = {"containerEngine": "none", "capacity": {"cpu": "64"}, "nodeLabels": {"berth/pool": scene.LOCAL_POOL}}
    clusters = [
        {"name": "sim", "connector": "simulated", "nodes": nodes},
        {"name": "local", "connector": "local", **local},
    ]
    pools = [{"name": scene.SIMULATED_POOL}, {"name": scene.LOCAL_POOL}]
    return private_mesh({"clusters": clusters, "pools": pools, "defaultPool": scene.SIMULATED_POOL}, folder)


def _caller(mesh: PrivateMesh, user: str) -> Caller:
    address = mesh.state.address.read_text().strip()
    with grpc.insecure_channel(address) as channel:
        request = CreateTokenRequest(user=user, name="floods")
        made = TokenServiceStub(channel).CreateToken(request, metadata=mesh.credential, timeout=CALL_SECONDS)
    return Caller(user, address, made.secret)


def _end_real_jobs(mesh: PrivateMesh) -> None:
    """Real processes would outlive the mesh."""
    real, deadline = JobFilter(pool=scene.LOCAL_POOL), time.monotonic() + CALL_SECONDS
    options = {"metadata": mesh.credential, "timeout": CALL_SECONDS}
    while mesh.api.CancelJobs(CancelJobsRequest(filter=real), **options).count and time.monotonic() < deadline:
        time.sleep(0.2)
