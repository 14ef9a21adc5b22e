"""The clients whose jobs have an image, and so can be pods. They ask only for what the release has too."""

import asyncio
import itertools
import random

from tests.faults.load.workload import GIB, order
from tests.faults.rig.kubelets import FAILING_RANK
from tests.faults.rig.kubernetes import NODE_SELECTOR

# Accounting is by user, and can be judged closely only for pods that end by themselves.
FINISHER, STOPPER = "builds", "notebooks"
_SIZES = [{"cpu": 500, "memory": GIB}, {"cpu": 1000, "memory": GIB}, {"cpu": 1500, "memory": 3 * GIB}]
_WAVE_SECONDS = 2.5  # At least. A wave of each client makes about twelve pods in all.
_LAST_WAVE_SECONDS = 3


async def run(traffic, seed, seconds_left):
    """Only endless jobs are stopped: one that ends as it is stopped could be either."""

    async def client(user, draw):
        plan = random.Random(f"{seed}/pods/{user}")
        for wave in itertools.count():
            pace = asyncio.create_task(asyncio.sleep(_WAVE_SECONDS))
            orders, doomed = draw(plan, f"{user}{wave}")
            ids = await traffic.submit(f"{user}{wave}", orders, user=user)
            if doomed:
                await asyncio.sleep(plan.choice([0.05, 1.5, 3]) if wave else 0)
                if not wave:  # These run on through whatever comes first, such as the upgrade.
                    await until_upgraded(traffic)
                await traffic.cancel([ids[position] for position in doomed])
            await traffic.read_until_final(ids)
            await pace
            if seconds_left() < _LAST_WAVE_SECONDS:
                return

    await asyncio.gather(client(FINISHER, _finishing), client(STOPPER, _stopped))


def _finishing(plan, name):
    """The last job may go to any cluster, and its retries to another."""
    orders = [_order(plan, f"{name}-j{number}", seconds=plan.choice([0.05, 0.5, 1.5])) for number in range(3)]
    orders.append(_order(plan, f"{name}-gang", members=plan.choice([2, 3]), gang=True, seconds=0.5))
    orders.append(_order(plan, f"{name}-flop", seconds=0.2, exit_code=1, retries=plan.choice([0, 1])))
    orders.append(_order(plan, f"{name}-roamer", selector="", seconds=0.2, exit_code=1, retries=1))
    return orders, []


def _stopped(plan, name):
    endless = _order(plan, f"{name}-j", stop_seconds=plan.choice([0, 0.5]))
    if plan.random() < 0.4:
        return [endless, _order(plan, f"{name}-gang", members=2, gang=True)], [0, 1]
    gang = _order(plan, f"{name}-gang", members=2, gang=True, seconds=0.3, exit_code=1, retries=plan.choice([0, 1]))
    gang.message.template.annotations[FAILING_RANK] = plan.choice("01")
    return [endless, gang], [0]


def _order(plan, name, selector=NODE_SELECTOR, **script):
    made = order(name, size=plan.choice(_SIZES), **script)
    made.message.template.image = "localhost/work:1"
    made.message.template.node_selector = selector
    return made
