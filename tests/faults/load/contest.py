"""A small pool in which one user's endless jobs and gangs take all the room, and another keeps evicting them."""

import asyncio
import itertools
import random

from berth_api.v1 import job_pb2, sharing_pb2
from tests.faults.load.workload import GIB, GPU, SHARE, order

POOL = "contested"
SETTINGS = {"name": POOL, "preemption": {"intervalSeconds": 0.5}}
NODES_PER_CLUSTER, NODE = 2, {"cpu_milli": 8000, "memory_mib": 16384, "gpu": 4, "pods": 14}
_SQUATTER, _CLAIMANT = "batch", "vision"
_SMALL = {"cpu": 1000, "memory": GIB}
_CLAIMS = [
    {"size": {"cpu": 4000, "memory": GIB}},
    {"size": {"cpu": 6000, "memory": GIB}},
    {"size": {"cpu": 3000, "memory": GIB, GPU: 3}},
    {"size": {"cpu": 3000, "memory": GIB}, "members": 2, "gang": True},
]
_WAVES_PER_ROUND = 8
_SETTLING_SECONDS = 4  # At most.


async def run(traffic, fleet, seed, going):
    subject = sharing_pb2.Subject(user=_SQUATTER, pool=POOL)  # Each of its jobs is far over this share.
    share = sharing_pb2.SetLimitRequest(kind=sharing_pb2.LIMIT_KIND_SHARE, subject=subject, amounts={"cpu": "50m"})
    await traffic.call("SetLimit", share)
    plan, preempted = random.Random(f"{seed}/contest"), False
    for number in itertools.count():
        gangs, singles = _squatters(plan, f"s{number}", len(fleet.clusters))
        ids = await traffic.submit(f"s{number}", gangs + singles, user=_SQUATTER)
        for wave in range(_WAVES_PER_ROUND):
            jobs = await traffic.watch(ids, _nearly_all_run, _SETTLING_SECONDS)
            preempted |= any(run.end_reason == job_pb2.END_REASON_PREEMPTED for job in jobs for run in job.runs)
            if is_over := not going() and (preempted or number > 0):  # A short run needs a preemption too.
                break
            name = f"c{number}-{wave}"
            claims = [order(f"{name}-j{n}", seconds=0.2, pool=POOL, **plan.choice(_CLAIMS)) for n in range(5)]
            await traffic.read_until_final(await traffic.submit(name, claims, user=_CLAIMANT))
            await asyncio.sleep(0.5)
        await traffic.cancel(ids)
        await traffic.read_until_final(ids)
        if is_over:
            return


def _squatters(plan, name, clusters):
    """They fill every CPU. Some gangs come last in their user's order, and so are the first victims."""
    slots = clusters * NODES_PER_CLUSTER * NODE["cpu_milli"] // _SMALL["cpu"]
    sizes = [_SMALL, _SMALL, _SMALL | {GPU: 1}, _SMALL | {SHARE: 400}]
    gang = {"size": _SMALL, "members": 2, "gang": True, "pool": POOL}
    gangs = [order(f"{name}-g{n}", priority=plan.choice([5, 10]), **gang) for n in range(slots // 8)]
    singles = [
        order(f"{name}-j{n}", size=plan.choice(sizes), priority=10, stop_seconds=plan.choice([0, 0, 0.3]), pool=POOL)
        for n in range(slots - 2 * len(gangs))
    ]
    return gangs, singles


def _nearly_all_run(jobs):
    return sum(job.state == job_pb2.JOB_STATE_RUNNING for job in jobs) >= 0.8 * len(jobs)
