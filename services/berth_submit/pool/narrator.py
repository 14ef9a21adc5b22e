"""Adds the waits and runs of a pool's traced jobs to their traces, as the ledger has them.

The ledger also keeps how far each trace has been told, so the pool's next owner goes on from there.
"""

import asyncio
import itertools
from collections.abc import Iterable

from berth_ledger.events import event_log
from berth_ledger.jobs import traces
from berth_runtime.telemetry.tracing import Tracer
from berth_submit.pool.story import tell
from berth_submit.pool.waits import Waits
from berth_submit.store import Store

_PAUSE_SECONDS = 0.25
_PAGE = 200


class Narrator:
    def __init__(self, tracer: Tracer, store: Store, pool: str, waits: Waits) -> None:
        self._tracer = tracer
        self._store = store
        self._pool = pool
        self._waits = waits
        self._open: set[int] = set()  # In any pool, since a job can change pools.

    async def run(self) -> None:
        ledger, feed, last = self._store.ledger, self._store.feed, 0
        cursor = await ledger.read(event_log.latest)
        changed: set[int] = set()
        is_new = True
        while True:
            while is_new and (found := await ledger.read(traces.after, last, 10 * _PAGE)):
                last, is_new = found[-1], len(found) == 10 * _PAGE
                self._open.update(found)
                changed.update(found)
            # A job that is retried after its end has no row any more.
            arrivals, self._waits.arrivals = self._waits.arrivals, {}
            changed |= arrivals.keys() - self._open
            ids = iter(sorted(changed))
            while page := list(itertools.islice(ids, _PAGE)):
                await self._tell(page, arrivals)
            self._waits.look()
            await asyncio.sleep(_PAUSE_SECONDS)
            changed, is_new = set(), False
            while cursor < feed.latest:
                for event in await feed.after(cursor):
                    cursor, is_new = event.id, True
                    changed |= self._open.intersection(event.job_ids)

    async def _tell(self, ids: Iterable[int], arrivals: dict[int, float]) -> None:
        jobs = await self._store.ledger.read(traces.load, set(ids))
        told: dict[int, traces.Progress | None] = dict.fromkeys(set(ids) - {job.id for job in jobs})
        for job in jobs:
            before = job.progress
            if before is None:
                since = arrivals.get(job.id) or (arrivals.get(job.group_id or 0) if job.in_gang else None)
                if since is None or (job.finished_at or since) < since:
                    self._open.discard(job.id)
                    continue
                ended = sum((run.ended_at or since) < since for run in job.runs.values())
                job = job._replace(progress=traces.Progress(2 * ended, since))
            if job.pool != self._pool:
                self._waits.forget(job.id, float("inf"))
                if not job.may_go_on:
                    self._open.discard(job.id)
            elif (progress := tell(self._tracer, job, self._waits)) != before:
                told[job.id] = progress
            await asyncio.sleep(0)
        if told:
            await asyncio.to_thread(self._tracer.flush)  # First, so that a crash repeats spans and loses none.
            await self._store.ledger.write(traces.store, told)
            self._open.difference_update(told)
            self._open.update(job_id for job_id, progress in told.items() if progress)
