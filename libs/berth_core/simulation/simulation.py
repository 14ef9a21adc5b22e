"""Jobs arrive, run and end on a simulated clock, and the scheduler's own code places them."""

import math
from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush

from berth_core.framework.interface import QueuedJob
from berth_core.model import decode_shape
from berth_core.queue.backoff import Outcome
from berth_core.queue.in_flight_window import BATCH_JOBS, Window
from berth_core.queue.job_queue import Batch, JobQueue
from berth_core.simulation.fleet import Fleet
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler


class Simulation:
    """One pool's queue over some clusters. Equal arguments give equal runs.

    Scheduling and starting take no time, and every cluster is asked for every job. No run fails or is preempted, and
    no node comes or goes.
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
        self._queue = JobQueue()
        self._queue.set_policy(scheduler.policy)
        self._window = Window()
        self._window.note_fleet(sum(len(cluster.nodes) for cluster in clusters) or 1)
        self._ends: list[tuple[float, int, Run]] = []
        self._holds: dict[int, HeldRoom] = {}
        self._origin = self.now - 1  # The queue takes a time of 0 for none.
        for run in running:
            self._fleet.add(run)
            self._enqueue(run.job._replace(not_before=-math.inf))
            self._note_start(run)
        self._admit()
        self._set_holds({room.job_id: room for room in holds if room.job_id in self.waiting})

    def add(self, job: Job) -> None:
        """Expect one more job, which arrives after `now`."""
        insort(self._arrivals, job, key=lambda each: (-each.arrival, -each.id))

    def starts(self) -> Iterator[Run]:
        """Yield each run as it starts, until nothing more can happen."""
        return filter(None, self.steps())

    def steps(self) -> Iterator[Run | None]:
        """Like `starts`, with None after each small piece of work, so that a caller can pause or give up."""
        while self.waiting or self._arrivals:
            while self._ends and self._ends[0][0] <= self.now:
                run = heappop(self._ends)[2]
                self._fleet.remove(run)
                self._queue.remove([run.job.id])
                self._queue.backoff.note_room()
            self._admit()
            yield from self._dispatch()
            yield None
            delays = (time + self._origin for time in self._queue.not_before.values())
            following = min(
                self._ends[0][0] if self._ends else math.inf,
                self._arrivals[-1].arrival if self._arrivals else math.inf,
                min(delays, default=math.inf),
            )
            if following == math.inf:
                return
            self.now = following

    def _admit(self) -> None:
        while self._arrivals and self._arrivals[-1].arrival <= self.now:
            self._enqueue(self._arrivals.pop())

    def _enqueue(self, job: Job) -> None:
        self.waiting[job.id] = job
        queued = QueuedJob(job.id, job.priority, job.user, decode_shape(job.key.shapes[0]))
        not_before = job.not_before - self._origin if job.not_before > self.now else 0.0
        self._queue.add(job.id, job.user, self._scheduler.sort.sort_key(queued), job.key, not_before)

    def _note_start(self, run: Run) -> None:
        job_id = run.job.id
        del self.waiting[job_id]
        self._queue.start([job_id])
        if run.end < math.inf:
            heappush(self._ends, (run.end, job_id, run))
        if job_id in self._holds:
            self._set_holds({holder: room for holder, room in self._holds.items() if holder != job_id})

    def _set_holds(self, holds: dict[int, HeldRoom]) -> None:
        before, self._holds = self._holds, holds
        self._fleet.set_holds([(self.waiting[holder], room) for holder, room in holds.items()])
        for holder in before.keys() ^ holds.keys():
            self._queue.set_has_hold(holder, holder in holds)
        self._queue.backoff.note_room()

    def _dispatch(self) -> Iterator[Run | None]:
        queue, clock = self._queue, self.now - self._origin + 1e-6
        while True:
            batches = queue.take(clock, BATCH_JOBS, self._window.batch_shapes)
            for batch in batches:
                yield from self._attempt(batch, clock)
                yield None
            if not batches:
                if (due := queue.backoff.next_due()) is None:
                    return
                clock = max(clock, due)

    def _attempt(self, batch: Batch, clock: float) -> list[Run]:
        roomy = self._fleet.with_room([demand.key for demand in batch.demands], self.now)
        jobs = [
            self.waiting[each] for each, index in zip(batch.job_ids, batch.demand_indexes, strict=True) if roomy[index]
        ]
        runs = self._fleet.attempt(jobs, self.now, held=bool(batch.demands[0].key.holder)) if jobs else []
        started = {run.job.id for run in runs}
        crowded = {job.id for job in jobs if job.id not in started} if runs else set()
        outcomes: dict[Outcome, list[int]] = {Outcome.NO_ROOM: [], Outcome.CROWDED: [], Outcome.LEFT_QUEUE: []}
        for job_id in batch.job_ids:
            outcome = (
                Outcome.LEFT_QUEUE if job_id in started else Outcome.CROWDED if job_id in crowded else Outcome.NO_ROOM
            )
            outcomes[outcome].append(job_id)
        for outcome, job_ids in outcomes.items():
            if job_ids:
                self._queue.settle(job_ids, outcome, batch.capacity_generation, clock)
        for run in runs:
            self._note_start(run)
        return runs
