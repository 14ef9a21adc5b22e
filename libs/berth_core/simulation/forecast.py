"""When a pool's waiting jobs would start, if every run lasted to its time limit and no other job arrived."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence, Set
from contextlib import closing
from enum import Enum, auto
from typing import NamedTuple

from berth_core.simulation.fleet import Fleet
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler
from berth_core.simulation.simulation import Simulation
from berth_core.syntax.steps import Steps, finish

_MOMENT = 1.0  # A run that is past its limit is taken to end within this many seconds.


class Sweep(NamedTuple):
    """A group whose parallelism keeps members out of the queue."""

    parallelism: int
    under_way: Sequence[int]  # Those that run or wait.
    following: Sequence[Job]  # In the order in which they are let in.


class Snapshot(NamedTuple):
    """A pool at one moment. The jobs' run times are not read."""

    now: float
    clusters: Sequence[Cluster]
    scheduler: Scheduler
    running: Sequence[Run]
    waiting: Sequence[Job]
    holds: Sequence[HeldRoom] = ()
    sweeps: Sequence[Sweep] = ()
    stopping: Mapping[int, float] = {}  # The runs that have been told to stop, each with its grace.
    last_known: Set[int] = frozenset()  # The jobs after these were left out, so their start ends what is known.


class Cause(Enum):
    """Why a job has no start."""

    NO_NODE = auto()  # The open nodes would not hold it even without any run.
    RUNS = auto()  # Runs with no limit have its room.
    JOBS_AHEAD = auto()  # Jobs with no limit would get its room first.
    KEPT_BACK = auto()  # There would be room, but a quota or another job's hold would keep it out for ever.
    PARALLELISM = auto()  # The members before it would never end.
    TOO_FAR = auto()  # It is past what the snapshot has of the queue.


class Estimate(NamedTuple):
    start: float | None
    cause: Cause | None = None
    in_the_way: Sequence[Job] = ()  # Some of those with no limit: its own user's, if they alone keep it out.


def forecast(snapshot: Snapshot, job_ids: Iterable[int]) -> dict[int, Estimate]:
    """Look as far ahead as these jobs need."""
    ahead = Forecast(snapshot)
    return {job_id: finish(ahead.estimate(job_id)) for job_id in job_ids}


class Forecast:
    """Runs the simulation only as far as the questions so far have needed."""

    def __init__(self, snapshot: Snapshot, paced: Callable[[Iterable[Run]], Iterable[Run]] = iter) -> None:
        """`paced` may rest between the runs while they are taken in, which is one long step."""
        self.known: dict[int, Estimate] = {}
        self.jobs = {job.id: job for job in snapshot.waiting}
        self.jobs.update((job.id, job) for sweep in snapshot.sweeps for job in sweep.following)
        self._snapshot = snapshot
        self._paced = paced
        self._steps = self._simulate()
        self._cut_short = False
        self._let_in = {job.id for job in snapshot.waiting}
        self._endless: list[Run] = []
        self._fleet: Fleet | None = None  # For finding causes. Between questions it has the endless runs.

    def estimate(self, job_id: int) -> Steps[Estimate]:
        """Finish or drop one question before asking the next."""
        while job_id in self.jobs and job_id not in self.known and next(self._steps, False):
            yield
        if job_id not in self.jobs or (self._cut_short and job_id not in self.known):
            return Estimate(None, Cause.TOO_FAR)
        if job_id not in self.known:
            self.known[job_id] = yield from self._find_cause(self.jobs[job_id])
        return self.known[job_id]

    def close(self) -> None:
        """Let go of the simulation. No question may follow."""
        self._steps.close()

    def _simulate(self) -> Generator[bool, None, None]:
        snapshot, now = self._snapshot, self._snapshot.now
        running = []
        for run in snapshot.running:
            end = min(run.start + run.job.key.seconds(), now + snapshot.stopping.get(run.job.id, math.inf))
            running.append(run._replace(job=run.job._replace(run_time=max(end, now + _MOMENT) - run.start)))
            yield True
        led = _leading_since(snapshot)
        waiting = [
            job._replace(run_time=job.key.seconds(), arrival=min(max(job.arrival, led.get(job.user, -math.inf)), now))
            for job in snapshot.waiting
        ]
        simulation = Simulation(
            snapshot.clusters, snapshot.scheduler, waiting, now=now, running=self._paced(running), holds=snapshot.holds
        )
        successors: dict[int, deque[Job | None]] = {}
        for sweep in snapshot.sweeps:
            surplus = len(sweep.under_way) - sweep.parallelism  # These ends let nobody in.
            shared = deque([*[None] * surplus, *sweep.following])
            successors |= dict.fromkeys(sweep.under_way, shared)

        def note(run: Run) -> None:
            if run.end == math.inf:
                self._endless.append(run)
            elif (line := successors.get(run.job.id)) and (job := line.popleft()):
                successors[job.id] = line
                self._let_in.add(job.id)
                simulation.add(job._replace(arrival=run.end, run_time=job.key.seconds()))

        for run in sorted(running, key=lambda run: run.end):
            note(run)
        with closing(simulation):
            for started in simulation.steps():
                if started:
                    self.known[started.job.id] = Estimate(started.start)
                    if started.job.id in snapshot.last_known:
                        self._cut_short = True
                        return
                    note(started)
                yield True

    def _find_cause(self, job: Job) -> Steps[Estimate]:
        """Try the job beside the runs that never end, and then beside ever fewer of them."""
        if job.id not in self._let_in:
            return Estimate(None, Cause.PARALLELISM)
        fleet, self._fleet = self._fleet, None  # A question that is dropped leaves it half changed.
        if fleet is None:
            fleet = Fleet(self._snapshot.clusters, self._snapshot.scheduler, 0)
            for run in self._endless:
                fleet.add(run)
                yield
        own = [run for run in self._endless if run.job.user == job.user]
        others = [run for run in self._endless if run.job.user != job.user]
        gone: list[Run] = []
        placed: list[Run] = []
        for leaving in ([], own, others):
            for run in leaving:
                fleet.remove(run)
                yield
            gone += leaving
            if placed := fleet.place(job, self._snapshot.now):
                fleet.remove(placed[0])
                break
        for run in gone:
            fleet.add(run)
            yield
        self._fleet = fleet
        if not placed or not gone:
            return Estimate(None, Cause.KEPT_BACK if placed else Cause.NO_NODE)
        cluster, nodes = placed[0].cluster, set(placed[0].nodes)
        there = [run.job for run in gone if run.cluster == cluster and not nodes.isdisjoint(run.nodes)]
        under_way = [each for each in there if each.id not in self.jobs]
        return Estimate(None, Cause.JOBS_AHEAD if there and not under_way else Cause.RUNS, under_way or there)


def _leading_since(snapshot: Snapshot) -> dict[str, float]:
    """The wait for a hold counts from when a job first led its user's: no sooner than an older one of theirs started.

    Only the owner of the pool knows the exact time.
    """
    oldest = {job.user: job.id for job in sorted(snapshot.waiting, key=lambda job: -job.id)}
    older = [run for run in snapshot.running if run.job.id < oldest.get(run.job.user, 0)]
    return {run.job.user: run.start for run in sorted(older, key=lambda run: run.start)}
