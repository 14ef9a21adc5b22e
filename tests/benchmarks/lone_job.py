"""One job at a time on Vela's testbed, with the mesh otherwise idle"""

import statistics
import time
from pathlib import Path

from berth.replay.inputs import read_inputs
from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support import testbed

JOBS = 100
REST_SECONDS = 0.05  # Lets the mesh finish with one job before the next.
TARGET_CALLS = 100


def run(folder: Path, yardstick: float) -> list[Figure]:
    nodes, jobs = testbed.write_nodes(folder / "nodes.csv"), testbed.write_jobs(folder / "jobs.csv", JOBS)
    plan = read_inputs(nodes, jobs, len(testbed.CLUSTERS), testbed.write_settings(folder / "settings.json"))
    specs = [spec for request in plan.workload.requests() for spec in request.jobs]
    state_dir = folder / "state"
    state_dir.mkdir(mode=0o700)
    times = []
    with plan.mesh(state_dir) as mesh, PlacementWatch(mesh) as watch:
        for placed, spec in enumerate(specs):
            time.sleep(REST_SECONDS)
            started_at = time.perf_counter()
            mesh.api.SubmitJobs(SubmitJobsRequest(jobs=[spec]), metadata=mesh.credential, timeout=CALL_SECONDS)
            if watch.wait_for_more(placed, CALL_SECONDS) == placed:
                raise WrongResultError(f"{spec.name} was not placed within {CALL_SECONDS} s")
            times.append(watch.last_placed_at - started_at)
    median = statistics.median(times)
    return [
        Figure("submit to placed, median", median * 1000, "ms", decimals=1),
        Figure("against the yardstick", median * yardstick, "calls", under=TARGET_CALLS),
    ]
