"""What the owner of a pool reports of it. Nothing here goes over the whole queue."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

from berth_core.model import GPU, WHOLE_GPU
from berth_core.queue.backoff import Outcome
from berth_core.queue.limits import COUNT, WHOLE_POOL, amount_of
from berth_ledger.jobs.reads import wait_times
from berth_ledger.sharing import usage
from berth_runtime.telemetry import metric_names as names
from berth_runtime.telemetry.metrics import Metrics, Reading, by_resource
from berth_submit.pool.queue_cache import QueueCache

_EARLIEST_JOBS = 100


class PoolMetrics:
    def __init__(self, queue_cache: QueueCache) -> None:
        self._queue_cache = queue_cache
        self._pool = queue_cache.pool.name
        self._longest_waiter = 0

    @contextlib.contextmanager
    def shown_in(self, metrics: Metrics) -> Iterator[None]:
        # A counter's first increase is lost to rate() unless a zero came before it.
        metrics.count(names.PREEMPTED, (self._pool,), 0)
        for outcome in Outcome:
            metrics.count(names.ATTEMPTS, (self._pool, outcome.name.lower()), 0)
        with metrics.reporting(self._from_memory), metrics.asking(self._from_ledger):
            yield

    def _from_memory(self) -> list[Reading]:
        pool, queue = (self._pool,), self._queue_cache.queue
        return [
            Reading(names.POOL_OWNED, pool, 1),
            Reading(names.POOL_ACTIVE, pool, self._queue_cache.active),
            Reading(names.QUEUED, pool, len(queue)),
            Reading(names.IN_FLIGHT, pool, queue.in_flight),
        ]

    async def _from_ledger(self) -> list[Reading]:
        ledger, pool = self._queue_cache.store.ledger, (self._pool,)
        # Jobs are listed in the order in which they joined, but gaining or losing a hold sends one to the back.
        earliest = itertools.islice(self._queue_cache.queue.ranking.waiting, _EARLIEST_JOBS)
        suspects = [*earliest, *self._queue_cache.holds, self._longest_waiter]
        seconds, self._longest_waiter = await ledger.read(wait_times.longest, suspects)
        by_pool = await ledger.read(usage.of_open_runs, [self._pool])
        used: Mapping[str, int] = by_pool[self._pool][WHOLE_POOL] if self._pool in by_pool else {}
        return [
            Reading(names.LONGEST_WAIT, pool, seconds),
            Reading(names.RUNNING, pool, used.get(COUNT, 0)),
            *by_resource(names.POOL_USED, self._pool, {**used, GPU: amount_of(used, GPU) / WHOLE_GPU}),
        ]
