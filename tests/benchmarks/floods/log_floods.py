"""Floods of clients that open a log, and stop reading it."""

import time
from collections.abc import Callable

from berth_api.v1.job_pb2 import GroupSpec, JobSpec, JobTemplate
from berth_api.v1.submit_pb2 import ReadLogsRequest, SubmitJobsRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods import scene
from tests.benchmarks.floods.scene import Caller, Flood

MEMBERS, SWEEP_READERS, JOB_READERS = 64, 10, 400
MEMBER_LINES, JOB_LINES = 500_000, 2_000_000  # 3 MiB and 14 MiB.


def _output(lines: int) -> bytes:
    return "".join(f"{number}\n" for number in range(1, lines + 1)).encode()


def _start(caller: Caller, lines: int, members: int) -> str:
    """Start jobs that write and then wait, and return when all the output is there."""
    command = ["sh", "-c", f"seq {lines}; exec sleep 600"]
    job = JobSpec(template=JobTemplate(command=command, pool=scene.LOCAL_POOL, requests={"cpu": "100m"}))
    if members > 1:
        job.group.CopyFrom(GroupSpec(completions=members))
    with caller.channel() as channel:
        stub, missing = SubmitServiceStub(channel), len(_output(lines)) * members
        (job_id,) = stub.SubmitJobs(SubmitJobsRequest(jobs=[job]), **caller.options).ids
        for piece in stub.ReadLogs(ReadLogsRequest(id=job_id, follow=True), **caller.options):
            if (missing := missing - len(piece.data)) <= 0:
                break
    if missing:
        raise WrongResultError(f"the output of job {job_id} is wrong by {missing:,} bytes")
    return job_id


def _start_sweep(caller: Caller) -> str:
    return _start(caller, MEMBER_LINES, MEMBERS)


def _start_job(caller: Caller) -> str:
    return _start(caller, JOB_LINES, 1)


def _stall(caller: Caller, job_id: str, readers: int, going: Callable[[], bool]) -> list[Figure]:
    with caller.channel() as channel:
        stub = SubmitServiceStub(channel)
        streams = [stub.ReadLogs(ReadLogsRequest(id=job_id, follow=True), **caller.options) for _ in range(readers)]
        firsts = [next(stream) for stream in streams]
        while going():
            time.sleep(0.1)
        for stream in streams[1:]:
            stream.cancel()
        # The one that is left wakes, and must miss nothing.
        wanted, output = firsts[0].job_id, bytearray(firsts[0].data)
        expected = _output(JOB_LINES if wanted == job_id else MEMBER_LINES // 4)
        while len(output) < len(expected):
            if (piece := next(streams[0])).job_id == wanted:
                output += piece.data
        if not output.startswith(expected):
            raise WrongResultError(f"a reader that had stalled got the wrong output of job {wanted}")
    return []


def _stall_on_sweep(caller: Caller, job_id: str, going: Callable[[], bool]) -> list[Figure]:
    return _stall(caller, job_id, SWEEP_READERS, going)


def _stall_on_job(caller: Caller, job_id: str, going: Callable[[], bool]) -> list[Figure]:
    return _stall(caller, job_id, JOB_READERS, going)


SWEEP = Flood("stalled readers of a sweep's log", "sweep-reader", _stall_on_sweep, _start_sweep)
ONE_JOB = Flood("stalled readers of one log", "log-reader", _stall_on_job, _start_job)
