"""A small pool in which a job waits for a whole node, while short jobs borrow the room that is held for it."""

import itertools
import random
import time

from berth_api.v1 import job_pb2, submit_pb2
from tests.faults import books
from tests.faults.load.workload import GIB, order
from tests.faults.rules.facts import FINAL

POOL = "lending"
SETTINGS = {"name": POOL, "keepRoomAfterSeconds": 0.3}
NODES_PER_CLUSTER, NODE = 1, {"cpu_milli": 32_000, "memory_mib": 65536, "gpu": 0, "pods": 40}
_USER = "team-a"
_BLOCKER_LIMIT = 600
_SHORT_LIMITS, _LONG_LIMITS = [120, 300], [0, 3000, 7200]
_BORROWERS = 36
_PATIENCE_SECONDS = 15  # For each step. A fault may have closed the node.


async def run(traffic, fleet, seed, going):
    plan = random.Random(f"{seed}/lending")
    for wave in itertools.count():
        await _lend(traffic, fleet, plan, f"b{wave}", plan.choice(fleet.clusters))
        if not going():
            return


async def _lend(traffic, fleet, plan, name, cluster):
    """Note a loan only for the time in which the hold surely stood, both in the ledger and at the agent."""
    node = f"{POOL}-{cluster}-0"

    def pinned(suffix, cpu=1000, **script):
        pin = order(f"{name}-{suffix}", size={"cpu": cpu, "memory": GIB}, pool=POOL, **script)
        pin.message.template.node_selector = f"kubernetes.io/hostname={node}"
        return pin

    async def send(suffix, orders):
        return await traffic.submit(f"{name}-{suffix}", orders, user=_USER)

    ids = (blocker,) = await send("a", [pinned("blocker", time_limit=_BLOCKER_LIMIT)])
    await traffic.watch(ids, lambda jobs: jobs[0].state == job_pb2.JOB_STATE_RUNNING, _PATIENCE_SECONDS)
    (holder,) = await send("b", [pinned("holder", cpu=NODE["cpu_milli"], priority=90, seconds=0.05)])
    ids = [*ids, holder]
    if hold := await await_hold(traffic, fleet, holder, cluster, node):
        since = time.time()
        long = [pinned(f"long{limit}", seconds=0.05, time_limit=limit) for limit in _LONG_LIMITS]
        short = [
            pinned(f"j{n}", seconds=plan.choice([0.05, 0.3]), time_limit=plan.choice(_SHORT_LIMITS), **shape)
            for n, shape in enumerate([{"members": 2, "gang": True}, *[{}] * _BORROWERS])
        ]
        ids += await send("c", long + short)
        await traffic.watch(ids[-len(short) :], _all_ended, _PATIENCE_SECONDS)
        until = time.time()
        if await books.lending_hold(fleet, holder) == hold:
            traffic.loans.append({"holder": holder, "cluster": cluster, "node": node, "since": since, "until": until})
    await traffic.cancel([blocker])
    await traffic.read_until_final(ids)


async def await_hold(traffic, fleet, holder, cluster, node):
    request = submit_pb2.ListNodesRequest(cluster=cluster, node=node)
    async for _ in traffic.polls(_PATIENCE_SECONDS):
        hold = await books.lending_hold(fleet, holder)
        if hold and any(each.room_held for each in (await traffic.call("ListNodes", request)).nodes):
            return hold
    return None


def _all_ended(jobs):
    return all(job_pb2.JobState.Name(job.state).removeprefix("JOB_STATE_").lower() in FINAL for job in jobs)
