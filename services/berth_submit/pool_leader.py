"""All that the holder of a pool's lease does for the pool."""

import asyncio

from berth_runtime.plugin_loader import Plugins
from berth_runtime.service import Service
from berth_runtime.tasks import keep_running, until_first_ends
from berth_submit.pool.dispatcher import Dispatcher
from berth_submit.pool.dry_run_client import RoomFinder
from berth_submit.pool.feasibility import Outlook
from berth_submit.pool.metrics import PoolMetrics
from berth_submit.pool.preemptor import Preemptor
from berth_submit.pool.queue_cache import QueueMirror
from berth_submit.pool.starvation import RoomKeeper
from berth_submit.store import Store


async def own_pool(service: Service, store: Store, plugins: Plugins, name: str, fence: int) -> None:
    pool = next(pool for pool in service.config.all_pools if pool.name == name)
    mirror = QueueMirror(store, plugins.sort(), pool, fence)
    await mirror.load()
    finder = RoomFinder(service, plugins, name)
    outlook = Outlook(mirror.queue, finder)
    keeper, turn = RoomKeeper(mirror, finder, outlook), asyncio.Lock()  # One at a time plans holds.
    work = [
        mirror.follow(),
        Dispatcher(service, mirror).run(),
        keep_running(f"judging the jobs of pool {name}", lambda: outlook.run(mirror.changed)),
        keep_running(f"keeping room in pool {name}", lambda: keeper.run(turn)),
    ]
    if pool.preemption:
        preemptor = Preemptor(mirror, finder, pool.preemption, service.metrics)
        work.append(keep_running(f"preemption in pool {name}", lambda: preemptor.run(turn)))
    if service.config.autoscaling:
        from berth_submit.autoscaling.scaler import Scaler

        scaler = Scaler(service, service.config.autoscaling, mirror)
        work.append(keep_running(f"autoscaling in pool {name}", scaler.run))
    with PoolMetrics(mirror).shown_in(service.metrics):
        await until_first_ends(*work)
