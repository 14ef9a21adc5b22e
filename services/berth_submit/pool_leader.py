"""All that the holder of a pool's lease does for the pool."""

import asyncio

from berth_runtime.plugin_loader import Plugins
from berth_runtime.service import Service
from berth_runtime.tasks import keep_running, until_first_ends
from berth_submit.pool.dispatcher import Dispatcher
from berth_submit.pool.dry_run_client import DryRunClient
from berth_submit.pool.feasibility import FeasibilityChecker
from berth_submit.pool.metrics import PoolMetrics
from berth_submit.pool.narrator import Narrator
from berth_submit.pool.preemptor import Preemptor
from berth_submit.pool.queue_cache import QueueCache
from berth_submit.pool.starvation import StarvationGuard
from berth_submit.pool.waits import Waits
from berth_submit.store import Store


async def own_pool(service: Service, store: Store, plugins: Plugins, name: str, fence: int) -> None:
    pool = next(pool for pool in service.config.all_pools if pool.name == name)
    queue_cache = QueueCache(store, plugins.sort(), pool, fence)
    waits = Waits(service.tracer, queue_cache)
    await queue_cache.load()
    dry_run = DryRunClient(service, plugins, name)
    feasibility = FeasibilityChecker(queue_cache.queue, dry_run)
    keeper, turn = StarvationGuard(queue_cache, dry_run, feasibility), asyncio.Lock()  # One at a time plans holds.
    work = [
        queue_cache.follow(),
        Dispatcher(service, queue_cache, waits).run(),
        keep_running(f"judging the jobs of pool {name}", lambda: feasibility.run(queue_cache.changed)),
        keep_running(f"keeping room in pool {name}", lambda: keeper.run(turn)),
    ]
    if service.tracer.enabled:
        work.append(keep_running(f"tracing in pool {name}", Narrator(service.tracer, store, name, waits).run))
    if half_life := pool.usage_half_life_seconds:
        work.append(keep_running(f"reading past usage in pool {name}", lambda: queue_cache.follow_past(half_life)))
    if pool.preemption:
        preemptor = Preemptor(queue_cache, dry_run, pool.preemption, service.metrics)
        work.append(keep_running(f"preemption in pool {name}", lambda: preemptor.run(turn)))
    if service.config.autoscaling:
        from berth_submit.autoscaling.scaler import Scaler

        scaler = Scaler(service, service.config.autoscaling, queue_cache)
        work.append(keep_running(f"autoscaling in pool {name}", scaler.run))
    with PoolMetrics(queue_cache).shown_in(service.metrics):
        await until_first_ends(*work)
