"""Feeds one pool's queue to the Samplers, keeping a bounded window of attempts in flight.

The queue's times are monotonic, so that a wall clock which is wrong or jumps holds no job back.
"""

import functools
import itertools
import operator
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from berth_api.v1 import attempt_pb2, sampler_pb2
from berth_api.v1.sampler_pb2 import ScheduleRequest, ScheduleResponse
from berth_api.v1.sampler_pb2_grpc import SamplerServiceStub
from berth_core.queue.backoff import Outcome
from berth_core.queue.in_flight_window import Window, follow_at
from berth_core.queue.job_queue import Batch
from berth_core.syntax.selected_labels import SelectedLabels
from berth_runtime.proto_codec import read_selected
from berth_runtime.rpc.batch_streams import Fanout
from berth_runtime.service import Service
from berth_runtime.tasks import until_first_ends, wait_for_event
from berth_runtime.telemetry.metric_names import ATTEMPTS, PHASE
from berth_runtime.telemetry.tracing import JobSpans
from berth_submit.pool.batch_writer import write_jobs
from berth_submit.pool.queue_cache import QueueCache
from berth_submit.pool.setbacks import Setbacks, Stall, furthest
from berth_submit.pool.waits import Waits

_ACTIVE_SECONDS = 1.0  # A batch that is stuck on a slow cluster soon stops holding back the next.


@dataclass(slots=True)
class _Flight:
    owed: int
    capacity_generation: int
    sent_at: float
    traced_at: float  # The same moment by the wall clock.
    spans: JobSpans
    job_ids: list[int]  # As the queue knows them.
    gang_of: dict[int, int]  # By member.
    mixed: bool  # It has gangs, which older services take for single jobs.
    active: bool = True
    stall: Stall | None = None  # The furthest step that it has been late at.
    members_owed: Counter[int] = field(default_factory=Counter)  # By gang.
    far: set[int] = field(default_factory=set)  # The jobs that are owed and wait for a far cluster.

    def units(self, job_ids: Sequence[int]) -> list[int]:
        """Return the jobs with each gang in the place of its members."""
        return list(dict.fromkeys(map(self.gang_of.get, job_ids, job_ids))) if self.gang_of else list(job_ids)

    def finish(self, job_ids: list[int]) -> list[int]:
        """Note outcomes, and return the single jobs among them and the gangs that are owed no more."""
        self.owed -= len(job_ids)
        if self.far:
            self.far.difference_update(job_ids)
        if not self.gang_of:
            return job_ids
        self.members_owed.subtract(Counter(filter(None, map(self.gang_of.get, job_ids))))
        return [unit for unit in self.units(job_ids) if not self.members_owed.get(unit)]


class Dispatcher:
    def __init__(self, service: Service, queue_cache: QueueCache, waits: Waits) -> None:
        self._waits = waits
        self._metrics = service.metrics
        self._queue_cache = queue_cache
        self._pool = queue_cache.pool.name
        self._queue = queue_cache.queue
        self._changed = queue_cache.changed
        self._decisions = service.discovery.decisions
        self._window = Window()
        self._sequence = itertools.count()
        self._flights: dict[int, _Flight] = {}
        self._setbacks = Setbacks()
        self._labels: dict[str, SelectedLabels] = {}  # By the address of the Sampler that named them.
        self._samplers: Fanout[ScheduleRequest, ScheduleResponse] = Fanout(
            "Sampler",
            service.channels,
            service.discovery.samplers,
            lambda channel: SamplerServiceStub(channel).Schedule,
            self._hear,
            on_lost=self._settle,
            on_late=self._settle,
            greeting=ScheduleRequest(pool=self._pool),
        )

    async def run(self) -> None:
        await until_first_ends(self._samplers.run(), self._send_batches())

    async def _send_batches(self) -> None:
        while True:
            await self._samplers.connected()
            now = time.monotonic()
            for flight in self._flights.values():
                if flight.active and flight.sent_at + _ACTIVE_SECONDS <= now:
                    flight.active = False
                    self._queue.note_stalled(flight.job_ids)
            active = [flight for flight in self._flights.values() if flight.active and flight.owed > len(flight.far)]
            far = sum(len(flight.far) for flight in self._flights.values())
            ahead = sum(flight.owed for flight in self._flights.values())
            # A gang is one in the queue, but as much work as its members.
            waiting = (
                (len(self._queue) - self._queue.in_flight) * ahead // self._queue.in_flight
                if ahead
                else len(self._queue)
            )
            rivals = len(self._decisions.now) > 1
            sizes = [each.owed - len(each.far) for each in active]
            room = self._window.next_batch(sizes, ahead, waiting, rivals=rivals, far=far)
            due = active[0].sent_at + _ACTIVE_SECONDS if active else None
            if due and (follow_time := follow_at(active[-1].sent_at, waiting)) > now:
                due = min(due, follow_time)
            elif room and self._queue_cache.active:
                if batches := self._queue.take(now, room, self._window.batch_shapes):
                    # All are written before any is sent, since a gang may be cancelled during a wait.
                    for request in [self._write(batch, ahead, now) for batch in batches]:
                        await self._samplers.send(request.batch, request)
                    continue
                due = min((each for each in (due, self._queue.next_due()) if each is not None), default=None)
            await wait_for_event(self._changed, None if due is None else max(due - now, 0.001))

    def _write(self, batch: Batch, jobs_ahead: int, now: float) -> ScheduleRequest:
        request = ScheduleRequest()
        message = request.batch
        message.id, message.pool, message.fence = random.getrandbits(63), self._pool, self._queue_cache.fence
        message.jobs_ahead, message.sequence = jobs_ahead, next(self._sequence) % 2**32
        self._window.note_batch()
        gang_of = write_jobs(batch, self._queue_cache.job_ids, message)
        traced, members_of = self._queue_cache.traceparents, self._queue_cache.job_ids
        units = {members_of(each)[0]: each for each in batch.job_ids if each in traced} if traced else {}
        size, wall = len(message.job_ids), time.time()
        spans = self._waits.start_attempts(units, size, wall)
        message.traceparents.update(spans.traceparents)
        flight = _Flight(size, batch.capacity_generation, now, wall, spans, batch.job_ids, gang_of, bool(message.gangs))
        flight.members_owed.update(gang_of.values())
        self._flights[message.id] = flight
        return request

    def _hear(self, response: ScheduleResponse, sampler: str) -> None:
        if response.HasField("headroom"):
            self._window.headroom = response.headroom
            self._changed.set()
        if response.fleet_nodes:
            self._window.note_fleet(response.fleet_nodes)
        if response.HasField("selected_labels"):
            self._note_labels(sampler, read_selected(response.selected_labels))
        if response.room_changed:
            self._queue_cache.note_room()
        for detour in response.detours:
            flight = self._flights[detour.batch_id]
            flight.far.update(detour.job_ids)
            self._queue.note_far(flight.units(detour.job_ids))
            self._changed.set()
        for outcome in response.outcomes:
            self._settle(outcome)
        if response.standings_wanted:
            self._samplers.broadcast(ScheduleRequest(standings=map(self._position, response.standings_wanted)))

    def _note_labels(self, sampler: str, selected: SelectedLabels) -> None:
        """A label counts if any Sampler says so, since each speaks only for the clusters that it has heard from."""
        self._labels = {each: told for each, told in self._labels.items() if self._samplers.reaches(each)}
        self._labels[sampler] = selected
        self._queue_cache.report_labels(functools.reduce(operator.or_, self._labels.values()))

    def _position(self, job_id: int) -> sampler_pb2.Standing:
        message = sampler_pb2.Standing(job_id=job_id)
        if position := self._queue.ranking.position(job_id):
            message.place, message.waiting, message.dru = position.place, position.waiting, position.dru
            message.past_dru = position.past_dru
            if excess := position.excess:
                message.excess.pool_wide, message.excess.resource = excess.pool_wide, excess.resource
                for name in ("asked", "used", "ahead", "limit"):
                    setattr(message.excess, name, min(getattr(excess, name), 2**63 - 1))
            self._add_setback(message)
        return message

    def _add_setback(self, standing: sampler_pb2.Standing) -> None:
        now, flights = time.monotonic(), self._flights.values()
        of_key = self._setbacks.by_key.get(self._queue.ranking.waiting[standing.job_id].claim.key_queue)
        own = furthest([of_key, *(each.stall for each in flights if standing.job_id in each.job_ids)], now)
        if stall := own or furthest((each.stall for each in flights), now):
            standing.setback.CopyFrom(stall.setback)
            standing.setback_seconds, standing.own_setback = now - stall.since, own is not None

    def _note_setback(self, message: attempt_pb2.Outcome, flight: _Flight) -> None:
        stall = Stall(flight.sent_at, message.setback) if message.HasField("setback") else None
        if not message.job_ids:
            if stall and (flight.stall is None or stall.setback.step >= flight.stall.setback.step):
                flight.stall = stall
            return
        if stall is None and message.kind == attempt_pb2.OUTCOME_KIND_BACK_OFF:
            stall = flight.stall
        if stall or self._setbacks.by_key:
            key_queues = self._queue.keys_in_flight(flight.units(message.job_ids))
            if stall:
                self._setbacks.note_failure(key_queues, stall)
            else:
                self._setbacks.clear(key_queues)

    def _settle(self, message: attempt_pb2.Outcome) -> None:
        flight, outcome, job_ids = self._flights[message.batch_id], Outcome(message.kind), message.job_ids[:]
        self._note_setback(message, flight)
        if not job_ids:
            return
        self._metrics.count(ATTEMPTS, (self._pool, outcome.name.lower()), len(job_ids))
        ended, now = flight.finish(job_ids), time.monotonic()
        if flight.mixed and not message.knows_gangs:
            self._queue.settle(filter(flight.members_owed.__contains__, ended), Outcome.BACK_OFF, 0, now)
            ended = [unit for unit in ended if unit not in flight.members_owed]
        setback = message.HasField("setback") or flight.stall is not None
        self._queue.settle(ended, outcome, flight.capacity_generation, now, setback=setback)
        if outcome is Outcome.CONFLICT:
            self._window.note_conflict()
        if flight.spans:
            self._waits.end_attempts(flight.spans, message, flight.gang_of, flight.traced_at)
        if not flight.owed:
            del self._flights[message.batch_id]
            self._metrics.observe(PHASE, ("attempt",), [now - flight.sent_at])
        self._changed.set()
