"""Jobs arrive, run and end on a simulated clock, and the scheduler's own code places them."""

import math
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from heapq import heappop, heappush

from berth_core.framework.interface import QueuedJob
from berth_core.model import decode_shape
from berth_core.queue.backoff import KeyQueue
from berth_core.queue.in_flight_window import BATCH_JOBS, Window
from berth_core.queue.job_queue import Batch, JobQueue
from berth_core.queue.past_usage import PastUsage
from berth_core.simulation.fleet import Fleet
from berth_core.simulation.holds import Holds
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler

_PAST_ANY_PAUSE = 3600.0


class Simulation:
    """One pool's queue over some clusters. Equal arguments give equal runs.

    Scheduling and starting take no time, and every cluster is asked for every job. No run fails or is preempted, no
    node comes or goes, and a cluster has all the capacity of its nodes.
    """

    def __init__(
        self,
        clusters: Sequence[Cluster],
        scheduler: Scheduler,
        jobs: Iterable[Job],
        *,
        now: float = -math.inf,
        running: Iterable[Run] = (),
        holds: Iterable[HeldRoom] = (),
        seed: int = 0,
    ) -> None:
        """Begin at `now`, or else with the first arrival. `running` and `holds` are the state at that time."""
        self._arrivals = sorted(jobs, key=lambda job: (job.arrival, job.id), reverse=True)
        self.now = now if now > -math.inf or not self._arrivals else self._arrivals[-1].arrival
        self.waiting: dict[int, Job] = {}  # Once the simulation has ended, these never start.
        self._scheduler = scheduler
        self._fleet = Fleet(clusters, scheduler, seed)
        self._room_counter = 0
        self._queue = JobQueue()
        self._queue.set_policy(scheduler.policy)
        self._window = Window()
        self._window.note_fleet(self._fleet.node_count or 1)
        self._ends: list[tuple[float, int, Run]] = []
        self._delays: list[tuple[float, int]] = []
        self._clock = 0.0  # The queue's, which only ends its pauses.
        held: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for run in running:
            self._fleet.add(run)
            self._enqueue(run.job._replace(not_before=-math.inf))
            self._note_start(run)
            held[run.job.user].update(self._queue.ranking.running[run.job.id].claim.amounts)
        self._past: PastUsage | None = None
        if past := scheduler.past_usage:
            self._past = PastUsage(past.half_life, past.records)
            for user in sorted({*past.records, *held}):
                self._past.set_held(user, held[user], self.now)
        self._admit()
        self._holds = Holds(self._queue, self._fleet, self.waiting, scheduler.keep_room_after_seconds, holds)
        self._steps = self._run()

    @property
    def holds(self) -> list[HeldRoom]:
        return list(self._holds.rooms.values())

    def add(self, job: Job) -> None:
        """Expect one more job, which arrives after `now`."""
        insort(self._arrivals, job, key=lambda each: (-each.arrival, -each.id))

    def close(self) -> None:
        """End it, and empty the queue. Their parts refer to each other, and services seldom collect such garbage."""
        self._steps.close()
        self._queue.remove([*self._queue.ranking.waiting, *self._queue.ranking.running])

    def starts(self) -> Iterator[Run]:
        """Yield each run as it starts, until nothing more can happen."""
        return filter(None, self.steps())

    def steps(self) -> Iterator[Run | None]:
        """Like `starts`, with None after each small piece of work, so that a caller can pause or give up."""
        return self._steps

    def _run(self) -> Generator[Run | None, None, None]:
        self._holds.note_change(self.now)
        while self.waiting or self._arrivals:
            if self._next_event() <= self.now:
                self._end_runs()
                self._admit()
                self._holds.note_change(self.now)
            if self._past and self.waiting:
                self._queue.set_policy(self._scheduler.policy._replace(past_usage=self._past.means(self.now)))
            yield from self._dispatch()
            if self._holds.next_look <= self.now:
                self._holds.look(self.now)
                yield from self._dispatch()
            yield None
            if (following := min(self._next_event(), self._holds.next_look)) == math.inf:
                return
            self.now = following

    def _next_event(self) -> float:
        return min(
            self._ends[0][0] if self._ends else math.inf,
            self._arrivals[-1].arrival if self._arrivals else math.inf,
            self._delays[0][0] if self._delays else math.inf,
        )

    def _admit(self) -> None:
        while self._arrivals and self._arrivals[-1].arrival <= self.now:
            self._enqueue(self._arrivals.pop())
        while self._delays and self._delays[0][0] <= self.now:
            job = self.waiting[heappop(self._delays)[1]]
            self._enqueue(job)
            if job.id in self._holds.rooms:
                self._queue.set_has_hold(job.id, True)

    def _enqueue(self, job: Job) -> None:
        self.waiting[job.id] = job
        queued = QueuedJob(job.id, job.priority, job.user, decode_shape(job.key.shapes[0]))
        if delayed := job.not_before > self.now:
            heappush(self._delays, (job.not_before, job.id))
        self._queue.add(job.id, job.user, self._scheduler.sort.sort_key(queued), job.key, math.inf if delayed else 0.0)

    def _note_start(self, run: Run) -> None:
        del self.waiting[run.job.id]
        self._queue.start([run.job.id])
        if run.end < math.inf:
            heappush(self._ends, (run.end, run.job.id, run))

    def _end_runs(self) -> None:
        while self._ends and self._ends[0][0] <= self.now:
            run = heappop(self._ends)[2]
            self._fleet.remove(run)
            self._note_usage(run.job, -1)
            self._queue.remove([run.job.id])

    def _note_usage(self, job: Job, sign: int) -> None:
        if self._past:
            self._past.add(job.user, self._queue.ranking.running[job.id].claim.amounts, self.now, sign)

    def _kept_back(self) -> list[KeyQueue]:
        """Return the keys that might keep a job from its quota although they can never start."""
        queue = self._queue
        kept_back = [*queue.over_quota.values(), *filter(None, [queue.over_pool_quota])]
        return [*kept_back, *queue.backoff.parked] if kept_back else []

    def _dispatch(self) -> Iterator[Run | None]:
        """Try jobs until all are parked. The queue's pauses take no simulated time."""
        queue = self._queue
        while True:
            if self._room_counter != self._fleet.room_counter:
                self._room_counter = self._fleet.room_counter
                queue.backoff.note_room()
            self._clock += _PAST_ANY_PAUSE
            batches = queue.take(self._clock, BATCH_JOBS, self._window.batch_shapes)
            for batch in batches:
                yield from self._attempt(batch)
                yield None
            if batches or queue.next_due() not in (None, math.inf):
                continue
            if not self._fleet.judge(queue, self._kept_back(), self.now):
                return

    def _attempt(self, batch: Batch) -> list[Run]:
        runs, outcomes = self._fleet.schedule(batch, self.waiting, self.now)
        for kind in sorted(set(outcomes.values()), reverse=True):  # Decision answers before Commit does.
            job_ids = [job_id for job_id, outcome in outcomes.items() if outcome is kind]
            self._queue.settle(job_ids, kind, batch.capacity_generation, self._clock)
        for run in runs:
            self._note_start(run)
            self._note_usage(run.job, 1)
        if runs:
            self._holds.note_change(self.now)
        return runs
