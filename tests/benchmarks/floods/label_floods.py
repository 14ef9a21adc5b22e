"""Floods of waiting jobs or gangs that differ only in a label which no rule selects."""

import time
from collections.abc import Callable

from berth_api.v1.job_pb2 import JOB_STATE_QUEUED, GroupSpec, JobFilter
from berth_api.v1.submit_pb2 import CancelJobsRequest, SubmitJobsRequest
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods import scene
from tests.benchmarks.floods.scene import Caller, Flood

COUNT, GANG_SIZE = 1000, 3


def _wait(caller: Caller, gang_size: int, going: Callable[[], bool]) -> list[Figure]:
    """The end of each lone job frees room, which makes the queue try every key of these again."""
    jobs = [scene.job(scene.WAITING_CPUS, trial=f"{caller.user}-{number}") for number in range(COUNT)]
    for job in jobs if gang_size else ():
        job.group.CopyFrom(GroupSpec(gang=True, completions=gang_size))
    with caller.channel() as channel:
        stub, members = SubmitServiceStub(channel), COUNT * (gang_size or 1)
        ids = stub.SubmitJobs(SubmitJobsRequest(jobs=jobs), **caller.options).ids
        while going():
            time.sleep(0.1)
        still_waiting = CancelJobsRequest(filter=JobFilter(ids=ids, states=[JOB_STATE_QUEUED]))
        if (count := stub.CancelJobs(still_waiting, **caller.options).count) != members:
            raise WrongResultError(f"{count:,} of {members:,} labelled jobs were still waiting")
    return []


def _wait_as_jobs(caller: Caller, _: None, going: Callable[[], bool]) -> list[Figure]:
    return _wait(caller, 0, going)


def _wait_as_gangs(caller: Caller, _: None, going: Callable[[], bool]) -> list[Figure]:
    return _wait(caller, GANG_SIZE, going)


JOBS = Flood("jobs with a label each", "job-labeller", _wait_as_jobs)
GANGS = Flood("gangs with a label each", "gang-labeller", _wait_as_gangs)
