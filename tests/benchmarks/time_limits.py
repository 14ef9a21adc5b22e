"""Vela's testbed, and then the same with 1,000 different time limits among its jobs"""

from dataclasses import replace
from pathlib import Path

from berth.replay.inputs import read_inputs
from berth_api.v1.job_pb2 import JobTemplate
from tests.benchmarks.checked_replay import replay
from tests.benchmarks.figures import Figure
from tests.support import testbed

LIMITS = range(3600, 4600)


def run(folder: Path, yardstick: float) -> list[Figure]:
    nodes, jobs = testbed.write_nodes(folder / "nodes.csv"), testbed.write_jobs(folder / "jobs.csv")
    plan = read_inputs(nodes, jobs, len(testbed.CLUSTERS), testbed.write_settings(folder / "settings.json"))
    (template,) = plan.workload.templates.values()
    templates = {limit: JobTemplate(time_limit_seconds=limit) for limit in LIMITS}
    for each in templates.values():
        each.MergeFrom(template)
    shapes = [LIMITS[number % len(LIMITS)] for number in range(len(plan.workload))]
    workload = replace(plan.workload, shapes=shapes, templates=templates)
    usual, _ = replay(folder / "testbed", plan, nodes, jobs)
    limited, usage = replay(folder / "limited", replace(plan, workload=workload), nodes, jobs)
    return [
        Figure("durable placements, no limits", usual.placements_per_second, "per s"),
        Figure(f"durable placements, {len(LIMITS):,} limits", limited.placements_per_second, "per s"),
        Figure("against no limits", limited.placements_per_second / usual.placements_per_second, "times", decimals=2),
        *usage,
    ]
