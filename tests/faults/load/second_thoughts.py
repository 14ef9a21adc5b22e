"""A user who holds jobs, changes their priority, releases them, and retries one that has failed."""

import asyncio
import itertools
import random
import time

from berth_api.v1 import job_pb2, submit_pb2
from tests.faults.load.workload import order

_USER = "vision"


async def run(traffic, seed, going):
    plan = random.Random(f"{seed}/changes")
    for wave in itertools.count():
        await _change(traffic, plan, f"t{wave}")
        if not going():
            return


async def _change(traffic, plan, name):
    """A job is held only as it is submitted, since a late repeat of a call to hold it could undo its release."""
    flop = order(f"{name}-flop", seconds=0.05, exit_code=1, priority=90)
    held = [order(f"{name}-j{number}", seconds=0.1, priority=10) for number in range(3)]
    for each in held:
        each.message.hold = True
    flop_id, *ids = await traffic.submit(name, [flop, *held], user=_USER)
    queued = job_pb2.JobFilter(ids=ids, states=[job_pb2.JOB_STATE_QUEUED])
    update = job_pb2.JobUpdate(priority=plan.choice([60, 95]))
    await traffic.call("ChangeJobs", submit_pb2.ChangeJobsRequest(filter=queued, update=update))
    await asyncio.sleep(plan.choice([0.3, 1.5]))
    for each in held:
        each.entry["released"] = time.time()
    await traffic.call("ChangeJobs", submit_pb2.ChangeJobsRequest(filter=queued, hold=False))
    (job,) = await traffic.watch([flop_id], lambda jobs: jobs[0].state == job_pb2.JOB_STATE_FAILED, 20)
    if job.state == job_pb2.JOB_STATE_FAILED:
        flop.entry.update(retries=1, retried=True)  # It may run once more, however often the call is repeated.
        for _ in range(plan.choice([1, 2])):
            await traffic.call("RetryJob", submit_pb2.RetryJobRequest(id=flop_id, request_id=f"{name}-again"))
    await traffic.read_until_final([flop_id, *ids])
