"""The clients whose jobs have an image, and so can be pods. They ask only for what the release has too."""

import asyncio
import itertools
import random
from functools import partial

from berth_api.v1 import job_pb2
from tests.faults.load.workload import GIB, order
from tests.faults.rig.kubelets import FAILING_RANK
from tests.faults.rig.kubernetes import NODE_SELECTOR

# Accounting is by user, and can be judged closely only for pods that end by themselves.
FINISHER, STOPPER = "builds", "notebooks"
_SIZES = [{"cpu": 500, "memory": GIB}, {"cpu": 1000, "memory": GIB}, {"cpu": 1500, "memory": 3 * GIB}]
_START_SECONDS = 120
_WAVE_SECONDS = 2.5  # At least. A wave of each client makes about twelve pods in all.


def clients(traffic, fleet, seed, seconds_left):
    """Return their coroutines. Only endless jobs are stopped: one that ends as it is stopped could be either."""

    async def client(user, draw):
        plan = random.Random(f"{seed}/pods/{user}")
        for wave in itertools.count():
            pace = asyncio.create_task(asyncio.sleep(_WAVE_SECONDS))
            orders, doomed = draw(plan, f"{user}{wave}")
            ids = await traffic.submit(f"{user}{wave}", orders, user=user)
            if doomed:
                await asyncio.sleep(plan.choice([0.05, 1.5, 3]))
                await traffic.cancel([ids[position] for position in doomed])
            await traffic.read_until_final(ids)
            await pace
            if not seconds_left():
                return

    async def outlast_the_upgrade():
        small = {"size": _SIZES[0], "priority": 90}
        orders = [_order("lasting-j", **small), _order("lasting-gang", members=2, gang=True, **small)]
        ids = await traffic.submit("lasting", orders, user=STOPPER)
        await traffic.watch(ids[:1], lambda jobs: jobs[0].state == job_pb2.JOB_STATE_RUNNING, _START_SECONDS)
        await fleet.upgraded.wait()
        await asyncio.sleep(_WAVE_SECONDS)
        await traffic.cancel(ids)
        await traffic.read_until_final(ids)

    return outlast_the_upgrade(), client(FINISHER, _finishing), client(STOPPER, _stopped)


def _finishing(plan, name):
    """The last job may go to any cluster, and its retries to another."""
    size = partial(plan.choice, _SIZES)
    orders = [_order(f"{name}-j{number}", size=size(), seconds=plan.choice([0.05, 0.5, 1.5])) for number in range(3)]
    orders.append(_order(f"{name}-gang", size=size(), members=plan.choice([2, 3]), gang=True, seconds=0.5))
    orders.append(_order(f"{name}-flop", size=size(), seconds=0.2, exit_code=1, retries=plan.choice([0, 1])))
    orders.append(_order(f"{name}-roamer", size=size(), selector="", seconds=0.2, exit_code=1, retries=1))
    return orders, []


def _stopped(plan, name):
    size = partial(plan.choice, _SIZES)
    endless = _order(f"{name}-j", size=size(), stop_seconds=plan.choice([0, 0.5]))
    if plan.random() < 0.4:
        return [endless, _order(f"{name}-gang", size=size(), members=2, gang=True)], [0, 1]
    gang = _order(
        f"{name}-gang", size=size(), members=2, gang=True, seconds=0.3, exit_code=1, retries=plan.choice([0, 1])
    )
    gang.message.template.annotations[FAILING_RANK] = plan.choice("01")
    return [endless, gang], [0]


def _order(name, selector=NODE_SELECTOR, **script):
    made = order(name, **script)
    made.message.template.image = "localhost/work:1"
    made.message.template.node_selector = selector
    return made
