"""A pool's queue does not wait for a wall clock that is wrong."""

import asyncio
import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

from berth_api.v1 import attempt_pb2
from berth_core.model import EndReason, Phase
from berth_core.plugins.priority_sort import PrioritySort
from berth_core.syntax.selected_labels import NO_LABEL
from berth_ledger.events.feed import EventFeed
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.config.schema import Pool
from berth_runtime.rpc.discovery import Members
from berth_submit.pool import dispatcher
from berth_submit.pool.queue_cache import QueueCache
from berth_submit.store import Store

HOURS = 7200


def attempts(books, monkeypatch, offsets):
    """Return the jobs of one attempt for each offset of Submit's clock. Each attempt is told to back off."""

    def set_clock(offset):
        wrong = SimpleNamespace(time=lambda: time.time() + offset, monotonic=time.monotonic)
        monkeypatch.setattr(dispatcher, "time", wrong)

    async def scenario():
        store = Store(books.ledger, EventFeed(books.ledger), TemplateCache())
        cache, sent, found = QueueCache(store, PrioritySort({}), Pool(name="main"), 1), asyncio.Queue(), []
        cache.report_labels(NO_LABEL)
        await cache.load()
        service = MagicMock(discovery=SimpleNamespace(samplers=Members(), decisions=Members()))
        feeder = dispatcher.Dispatcher(service, cache, MagicMock())
        feeder._samplers = SimpleNamespace(connected=AsyncMock(), send=lambda batch, _: sent.put(batch))
        sending = asyncio.create_task(feeder._send_batches())
        for offset in offsets:
            set_clock(offset)
            batch = await asyncio.wait_for(sent.get(), 30)
            found += batch.job_ids
            kind = attempt_pb2.OUTCOME_KIND_BACK_OFF
            feeder._settle(attempt_pb2.Outcome(batch_id=batch.id, kind=kind, job_ids=batch.job_ids))
        sending.cancel()
        return found

    return books.run(scenario())


def test_jobs_that_backed_off_are_tried_again_after_the_clock_jumps_back(books, monkeypatch):
    (job,) = books.submit()
    assert attempts(books, monkeypatch, [HOURS, 0]) == [job, job]


def test_a_retry_does_not_wait_for_a_clock_that_is_behind_the_ledgers(books, monkeypatch):
    (job,) = books.submit(retries=1)
    books.record(job, "u")
    books.report(job, "u", Phase.ENDED, EndReason.FAILED, 1)
    assert attempts(books, monkeypatch, [-HOURS]) == [job]
