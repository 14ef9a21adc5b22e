"""Start estimates on the KTH log, beside the starts that the jobs then get"""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from berth.replay.timed.inputs import read_inputs
from berth.replay.timed.intake import Intake
from berth.replay.timed.trial import TimedInputs, simulated_job, simulated_pool
from berth_core.simulation.forecast import Snapshot, forecast
from berth_core.simulation.simulation import Simulation
from berth_runtime.config.schema import Config
from tests.benchmarks.backfill import logs
from tests.benchmarks.backfill.timed_replay import write_nodes
from tests.benchmarks.figures import Figure, WrongResultError

RUNS = 1
SAMPLE = 1000
_ROUNDING_SECONDS = 1


class Waited(NamedTuple):
    seconds: float
    estimated: float | None


def run(folder: Path, yardstick: float, log_jobs: int | None = None) -> list[Figure]:
    log = logs.write_log(folder / "log.swf", logs.kth_jobs(log_jobs))
    inputs = read_inputs(write_nodes(folder / "nodes.json", {"node": logs.KTH_CPUS}), log, 1, gangs=False)
    exact = [job._replace(time_limit=math.ceil(job.run_time)) for job in inputs.history.jobs]
    cases = {"users' limits": inputs, "true run times": inputs._replace(history=inputs.history._replace(jobs=exact))}
    return [figure for case, each in cases.items() for figure in figures(case, sample_waits(each))]


def sample_waits(inputs: TimedInputs) -> list[Waited]:
    """Replay the log. Then forecast for some jobs that waited, each from the pool as it was just after its arrival."""
    config = Config()
    intake = Intake(config)
    jobs = [simulated_job(job_id, job, intake.read(job)) for job_id, job in enumerate(inputs.history.jobs, 1)]
    simulation, runs, holds_at = Simulation(*simulated_pool(inputs, config), jobs), [], {}
    for started in simulation.steps():
        holds_at[simulation.now] = simulation.holds
        if started:
            runs.append(started)
    if len(runs) != len(jobs):
        raise WrongResultError(f"only {len(runs):,} of {len(jobs):,} jobs started")
    late = sorted((each for each in runs if each.start > each.job.arrival), key=lambda each: each.job.id)
    waits = []
    for job, _, _, start, _ in random.Random(0).sample(late, min(SAMPLE, len(late))):
        now = job.arrival
        present = [each for each in runs if each.job.arrival <= now < each.end]
        # The forecast must not see the future.
        running = [each._replace(job=each.job._replace(run_time=math.inf)) for each in present if each.start <= now]
        waiting = [each.job._replace(run_time=math.inf) for each in present if each.start > now]
        snapshot = Snapshot(now, *simulated_pool(inputs, config), running, waiting, holds_at[now])
        estimate = forecast(snapshot, [job.id])[job.id].start
        waits.append(Waited(start - now, None if estimate is None else estimate - now))
    return waits


def figures(case: str, waits: Sequence[Waited]) -> list[Figure]:
    if not (known := [each for each in waits if each.estimated is not None]):
        raise WrongResultError(f"with {case}, none of {len(waits):,} waiting jobs got an estimate")
    waited, estimated = np.array(known).T
    error = abs(estimated - waited)
    return [
        Figure(f"with {case}: sampled", len(waits), "jobs"),
        Figure("  get an estimate", 100 * len(known) / len(waits), "%", decimals=1),
        Figure("  median wait", np.median(waited), "s"),
        Figure("  median error", np.median(error), "s"),
        Figure("  90th percentile", np.percentile(error, 90), "s"),
        Figure("  median error, relative to the wait", 100 * np.median(error / waited), "%"),
        Figure("  90th percentile", 100 * np.percentile(error / waited, 90), "%"),
        Figure("  start no later than estimated", 100 * np.mean(waited <= estimated + _ROUNDING_SECONDS), "%", 1),
    ]
