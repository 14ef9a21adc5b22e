"""Owns one pool's queue: mirrors it from the ledger, and keeps a bounded window of attempts in flight."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass

from berth_api.v1 import attempt_pb2
from berth_api.v1.sampler_pb2 import ScheduleRequest, ScheduleResponse
from berth_api.v1.sampler_pb2_grpc import SamplerServiceStub
from berth_core.job_queue import Batch, JobQueue, Outcome
from berth_core.model import JobState, decode_shape
from berth_core.plugin_api import QueuedJob, Sort
from berth_core.window import Window
from berth_ledger import events, queries
from berth_ledger.templates import StoredTemplate
from berth_runtime.service import Service
from berth_runtime.streams import Fanout
from berth_runtime.tasks import until_first_ends, wait_for_event
from berth_runtime.tracing import JobSpans
from berth_submit.store import Store

_BATCH_SHAPES = 256
_ACTIVE_SECONDS = 1.0  # A batch that is stuck on a slow cluster soon stops holding back the next.
_LOAD_PAGE = 20_000


@dataclass(slots=True)
class _Flight:
    owed: int
    news: int
    sent_at: float
    spans: JobSpans
    job_ids: list[int]
    active: bool = True


class Dispatcher:
    def __init__(self, service: Service, store: Store, sort: Sort, pool: str, fence: int) -> None:
        self._tracer = service.tracer
        self._store = store
        self._sort = sort
        self._pool = pool
        self._fence = fence
        self._decisions = service.roster.decisions
        self._queue = JobQueue()
        self._window = Window()
        self._sequence = itertools.count()
        self._traceparents: dict[int, str] = {}
        self._flights: dict[int, _Flight] = {}
        self._changed = asyncio.Event()
        self._samplers: Fanout[ScheduleRequest, ScheduleResponse] = Fanout(
            "Sampler",
            service.channels,
            service.roster.samplers,
            lambda channel: SamplerServiceStub(channel).Schedule,
            self._hear,
            self._settle,
            greeting=ScheduleRequest(pool=pool),
        )

    async def run(self) -> None:
        ledger = self._store.ledger
        cursor = await ledger.read(events.latest)
        last = 0
        while True:
            queued, templates = await ledger.read(
                queries.queued_after, self._store.templates, self._pool, last, _LOAD_PAGE
            )
            self._add(queued, templates)
            if len(queued.ids) < _LOAD_PAGE:
                break
            last = queued.ids[-1]
        await until_first_ends(self._follow_ledger(cursor), self._samplers.run(), self._send_batches())

    async def _follow_ledger(self, cursor: int) -> None:
        while True:
            arrived: list[int] = []
            for event in await self._store.feed.after(cursor):
                cursor = event.id
                if event.kind in (JobState.QUEUED, events.RELEASED):
                    arrived += event.job_ids
                elif event.kind in (JobState.CANCELLED, JobState.FAILED):
                    self._queue.remove(event.job_ids)
                    for job_id in self._traceparents.keys() & event.job_ids:
                        del self._traceparents[job_id]
                if len(arrived) >= _LOAD_PAGE:
                    break
            if arrived:
                self._add(
                    *await self._store.ledger.read(queries.queued_among, self._store.templates, self._pool, arrived)
                )

    def _add(self, queued: queries.Queued, templates: dict[int, StoredTemplate]) -> None:
        kinds = {key: (each.priority, each.shape, decode_shape(each.shape)) for key, each in templates.items()}
        add, sort_key = self._queue.add, self._sort.sort_key
        for job_id, owner, template_id, not_before in zip(
            queued.ids, queued.owners, queued.template_ids, queued.not_before, strict=True
        ):
            priority, encoded, shape = kinds[template_id]
            add(job_id, sort_key(QueuedJob(job_id, priority, owner, shape)), encoded, not_before)
        if any(queued.traceparents):
            self._traceparents |= {
                i: parent for i, parent in zip(queued.ids, queued.traceparents, strict=True) if parent
            }
        self._changed.set()

    async def _send_batches(self) -> None:
        while True:
            await self._samplers.connected()
            now = time.time()
            for flight in self._flights.values():
                if flight.active and flight.sent_at + _ACTIVE_SECONDS <= now:
                    flight.active = False
                    self._queue.note_stalled(flight.job_ids)
            active = [flight for flight in self._flights.values() if flight.active]
            ahead = self._queue.in_flight
            rivals = len(self._decisions.now) > 1
            room = self._window.next_batch(
                [each.owed for each in active], ahead, len(self._queue) - ahead, rivals=rivals
            )
            due = active[0].sent_at + _ACTIVE_SECONDS if active else None
            if room:
                batch = self._queue.take(now, room, _BATCH_SHAPES)
                if batch.job_ids:
                    await self._send(batch, ahead, now)
                    continue
                due = min(filter(None, (due, self._queue.next_due())), default=None)
            await wait_for_event(self._changed, None if due is None else max(due - now, 0.001))

    async def _send(self, batch: Batch, jobs_ahead: int, now: float) -> None:
        traced = self._traceparents
        parents = {job_id: traced[job_id] for job_id in batch.job_ids if job_id in traced} if traced else {}
        spans = self._tracer.start(
            "attempt", parents, {"berth.pool": self._pool, "berth.batch_size": len(batch.job_ids)}
        )
        for job_id in parents:
            spans.set(job_id, {"berth.job.id": str(job_id)})
        request = ScheduleRequest()
        message = request.batch
        message.id, message.pool, message.fence = random.getrandbits(63), self._pool, self._fence
        message.jobs_ahead, message.sequence = jobs_ahead, next(self._sequence) % 2**32
        self._window.note_batch()
        message.job_ids.extend(batch.job_ids)
        message.demand_indexes.extend(batch.shape_indexes)
        message.traceparents.update(spans.traceparents)
        for shape, count, wide in batch.demands:
            message.demands.add(shape=shape, count=count, wide=wide)
        self._flights[message.id] = _Flight(len(batch.job_ids), batch.news, now, spans, batch.job_ids)
        await self._samplers.send(message, request)

    def _hear(self, response: ScheduleResponse) -> None:
        if response.HasField("headroom"):
            self._window.headroom = response.headroom
            self._changed.set()
        if response.room_changed:
            self._queue.note_room()
            self._changed.set()
        for outcome in response.outcomes:
            self._settle(outcome)

    def _settle(self, message: attempt_pb2.Outcome) -> None:
        flight, outcome, job_ids = self._flights[message.batch_id], Outcome(message.kind), message.job_ids[:]
        self._queue.settle(job_ids, outcome, flight.news, time.time())
        if outcome is Outcome.CONFLICT:
            self._window.note_conflict()
        flight.spans.end({"berth.outcome": outcome.name.lower()}, job_ids)
        for job_id in flight.spans.traceparents.keys() & job_ids:
            if job_id not in self._queue:
                self._traceparents.pop(job_id, None)
        flight.owed -= len(job_ids)
        if not flight.owed:
            del self._flights[message.batch_id]
        self._changed.set()
