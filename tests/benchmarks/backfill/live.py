"""A busy stretch of the KTH log through the real services, with time compressed, beside its timed replay"""

import json
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from berth.replay.private_mesh import private_mesh
from berth_api.v1.job_pb2 import Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_runtime.config.schema import Pool
from tests.benchmarks import plain_fleet
from tests.benchmarks.backfill import easy, logs
from tests.benchmarks.backfill.checker import Run, Waits, checked_waits, waits
from tests.benchmarks.backfill.logs import KTH_CPUS, Job
from tests.benchmarks.backfill.timed_replay import replay, write_nodes
from tests.benchmarks.figures import Figure, UnavailableError

RUNS = 1
JOBS = 300
SECONDS = 150  # What the compressed stretch takes under EASY.
TARGET_PERCENT = 20
_NODES = {"node": KTH_CPUS}


def run(folder: Path, yardstick: float, log_jobs: int | None = None, stretch: int = 1) -> list[Figure]:
    stretches = busiest_first(logs.kth_jobs(), log_jobs or JOBS)
    if stretch > len(stretches):
        raise UnavailableError(f"the log has only {len(stretches)} such stretches")
    factor, jobs = compress(stretches[stretch - 1])
    log = logs.write_log(folder / "log.swf", jobs)
    patience = Pool(name="default").keep_room_after_seconds / factor
    cases = {"compressed": {"pools": [{"name": "default", "keepRoomAfterSeconds": patience}]}, "left as it is": {}}
    with ThreadPoolExecutor() as threads:  # The meshes mostly wait.
        lives = list(threads.map(lambda case: play(folder / f"live, {case}", jobs, cases[case]), cases))
    figures = [Figure("first job", int(jobs[0].name), "of the log"), Figure("time compressed", factor, "times")]
    for (case, settings), live in zip(cases.items(), lives, strict=True):
        replayed, _ = replay(folder / f"replay, {case}", log, KTH_CPUS, settings=settings)
        difference = 100 * abs(live.mean / replayed.mean - 1)
        delays = [real for real, ideal in zip(live.each, replayed.each, strict=True) if ideal < 0.001]
        figures += [
            Figure(f"mean wait, keepRoomAfterSeconds {case}", live.mean, "s", decimals=2),
            Figure("  in the timed replay", replayed.mean, "s", decimals=2),
            Figure("  they differ by", difference, "%", decimals=1, at_most=TARGET_PERCENT),
            Figure("  median wait of jobs that the replay starts at once", 1000 * statistics.median(delays), "ms"),
            Figure("  longest wait", live.longest, "s", decimals=1),
            Figure("  in the timed replay", replayed.longest, "s", decimals=1),
        ]
    return figures


def busiest_first(jobs: Sequence[Job], count: int) -> list[Sequence[Job]]:
    """Cut the log into stretches, and rank them by the mean length of the queue under EASY."""
    stretches = [jobs[first : first + count] for first in range(0, len(jobs) - count + 1, count)]
    return sorted(stretches, key=lambda stretch: -_mean_queue_length(stretch))


def _mean_queue_length(jobs: Sequence[Job]) -> float:
    starts = easy.schedule(jobs, KTH_CPUS)
    return waits(jobs, starts).mean * len(jobs) / _span(jobs, starts)


def _span(jobs: Sequence[Job], starts: Mapping[str, float]) -> float:
    return max(starts[job.name] + job.seconds for job in jobs) - jobs[0].arrival


def compress(jobs: Sequence[Job]) -> tuple[float, list[Job]]:
    """Return the factor, and the jobs with times in milliseconds and limits rounded up to whole seconds."""
    factor, zero = _span(jobs, easy.schedule(jobs, KTH_CPUS)) / SECONDS, jobs[0].arrival
    return factor, [
        job._replace(
            arrival=round((job.arrival - zero) / factor, 3),
            seconds=max(round(job.seconds / factor, 3), 0.001),
            limit=math.ceil(job.limit / factor),
        )
        for job in jobs
    ]


def play(folder: Path, jobs: Sequence[Job], settings: Mapping[str, object]) -> Waits:
    """Submit each job at its time. Its wait counts from then, even if the submission is late."""
    folder.mkdir(mode=0o700)
    cluster = {"name": "site", "connector": "simulated", "nodes": write_nodes(folder / "nodes.json", _NODES)}
    with private_mesh({"clusters": [cluster], **settings}, folder) as mesh:
        zero = time.time()  # The journal's clock.
        for job in jobs:
            time.sleep(max(zero + job.arrival - time.time(), 0))
            plain_fleet.submit(mesh, [_request(job)], f"user-{job.user}")
        while len(runs := _ended_runs(folder, zero)) < len(jobs) and time.time() < zero + 3 * SECONDS:
            time.sleep(1)
    return checked_waits(jobs, runs, _NODES)


def _request(job: Job) -> SubmitJobsRequest:
    """A file, since only a Pod can say that it has no grace."""
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": job.name, "annotations": {"simulated.berth/duration": str(job.seconds)}},
        "spec": {
            "activeDeadlineSeconds": job.limit,
            "terminationGracePeriodSeconds": 0,
            "restartPolicy": "Never",
            "containers": [{"name": "main", "command": ["work"], "resources": {"requests": {"cpu": str(job.cpus)}}}],
        },
    }
    return SubmitJobsRequest(manifests=[Manifest(filename="job.json", content=json.dumps(pod).encode())])


def _ended_runs(folder: Path, zero: float) -> list[Run]:
    lines = [json.loads(line) for line in (folder / "clusters/site/journal.jsonl").read_text().split("\n")[:-1]]
    ends = {line["uid"]: line["time"] for line in lines if line["event"] == "end"}
    return [
        Run(line["name"], line["node"], line["time"] - zero, ends[line["uid"]] - zero)
        for line in lines
        if line["event"] == "start" and line["uid"] in ends
    ]
