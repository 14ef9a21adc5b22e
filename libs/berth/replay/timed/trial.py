"""One configuration's turn in a timed replay."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from berth.replay.fleet import deal
from berth.replay.timed.caveats import about_pod_slots, about_refusals, about_settings, about_unplaced
from berth.replay.timed.figures import Figures, Groups, Run, measure
from berth.replay.timed.history import History, LoggedJob
from berth.replay.timed.intake import Accepted, Intake
from berth_connectors.simulated.devices import Devices, Numbers
from berth_core.errors import InputError
from berth_core.model import NO_SLOT, Node
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.past_usage import PastUsage
from berth_core.simulation.model import Cluster, Job, Scheduler
from berth_core.simulation.model import Run as Started
from berth_core.simulation.simulation import Simulation
from berth_runtime.config.schema import Config
from berth_runtime.simulated_pool import cluster_of, scheduler_of


class TimedInputs(NamedTuple):
    nodes: list[Node]
    cluster_count: int
    history: History
    shared_gpus: bool = False


class TimedTrial(NamedTuple):
    name: str
    runs: list[Run]  # In order of arrival.
    unplaced: int
    refused: int
    timed_out: int
    figures: Figures
    seconds: float
    warnings: list[str]


def run_trial(
    name: str, inputs: TimedInputs, config: Config, seed: int = 0, progressed: Callable[[int], None] = lambda _: None
) -> TimedTrial:
    began = time.perf_counter()
    logged = dict(enumerate(inputs.history.jobs, 1))
    intake = Intake(config)
    accepted: dict[int, Accepted] = {}
    refusals = []
    for job_id, job in logged.items():
        try:
            accepted[job_id] = intake.read(job)
        except InputError as error:
            refusals.append((job.name, str(error)))
    jobs = [simulated_job(job_id, logged[job_id], each) for job_id, each in accepted.items()]
    simulation = Simulation(*simulated_pool(inputs, config), jobs, seed=seed)
    started = {}
    for run in simulation.starts():
        started[run.job.id] = run
        progressed(len(started))
    devices = _number_devices(started, accepted) if inputs.shared_gpus else {}
    runs = [
        Run(
            logged[job_id],
            run.start,
            run.end,
            [(run.cluster, node) for node in run.nodes],
            dict(accepted[job_id].template.shape.requests),
            devices.get(job_id, ()),
        )
        for job_id, run in sorted(started.items())
    ]
    unplaced = [logged[job.id] for job in jobs if job.id not in started]
    warnings = [
        *about_settings(config),
        *intake.warnings,
        *about_refusals(refusals),
        *about_unplaced(unplaced, inputs.nodes),
        *about_pod_slots(runs, inputs.nodes),
    ]
    return TimedTrial(
        name,
        runs,
        unplaced=len(unplaced),
        refused=len(refusals),
        timed_out=sum(run.job.run_time < logged[job_id].run_time for job_id, run in started.items()),
        figures=measure(runs, Groups(inputs.history.jobs), inputs.nodes),
        seconds=time.perf_counter() - began,
        warnings=warnings,
    )


def _number_devices(started: Mapping[int, Started], accepted: Mapping[int, Accepted]) -> dict[int, list[Numbers]]:
    """Turn the runs' slots into device numbers, as a simulated cluster would."""
    devices = Devices()
    numbers: dict[int, list[Numbers]] = {}
    events = [
        (when, starts, job_id) for job_id, run in started.items() for starts, when in enumerate((run.end, run.start))
    ]
    for _, starts, job_id in sorted(events, key=lambda event: event[:2]):
        run, shape = started[job_id], accepted[job_id].template.shape
        places = list(zip(run.nodes, run.gpu_slots or [NO_SLOT] * len(run.nodes), strict=True))
        if starts:
            numbers[job_id] = [devices.take(node, shape, slot) for node, slot in places]
        elif any(numbers.get(job_id, ())):
            for (node, slot), taken in zip(places, numbers[job_id], strict=True):
                devices.give_back(node, slot, taken)
    return numbers


def simulated_job(job_id: int, job: LoggedJob, accepted: Accepted) -> Job:
    template, time_limit = accepted
    key = SchedulingKey((template.shape.encode(),), (0,) * job.members, gang=job.members > 1)
    return Job(job_id, job.user, key, job.arrival, min(job.run_time, time_limit), template.priority)


def simulated_pool(inputs: TimedInputs, config: Config) -> tuple[list[Cluster], Scheduler]:
    pool = next(pool for pool in config.all_pools if pool.name == config.default_pool_name)
    dealt = deal(inputs.nodes, inputs.cluster_count)
    clusters = [cluster_of(config, pool, name, nodes, pool.name) for name, nodes in dealt.items()]
    past = PastUsage(pool.usage_half_life_seconds) if pool.usage_half_life_seconds else None
    return clusters, scheduler_of(config, pool, Policy(dru_mode=pool.dru_mode), past)
