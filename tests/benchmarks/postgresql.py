"""Vela's testbed on a PostgreSQL ledger, and then on SQLite"""

import dataclasses
from pathlib import Path

from berth.replay.inputs import read_inputs
from tests.benchmarks.checked_replay import replay
from tests.benchmarks.database import new_ledger
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support import testbed

RATIO_TARGET = 0.6


def run(folder: Path, yardstick: float) -> list[Figure]:
    nodes, jobs = testbed.write_nodes(folder / "nodes.csv"), testbed.write_jobs(folder / "jobs.csv")
    plan = read_inputs(nodes, jobs, len(testbed.CLUSTERS), testbed.write_settings(folder / "settings.json"))
    with new_ledger(folder / "server") as url:
        shared = dataclasses.replace(plan, settings=plan.settings | {"ledger": url})
        postgresql, _ = replay(folder / "postgresql", shared, nodes, jobs)
    sqlite, _ = replay(folder / "sqlite", plan, nodes, jobs)
    if unplaced := postgresql.unplaced + sqlite.unplaced:
        raise WrongResultError(f"{unplaced:,} jobs were not placed, though all fit")
    ratio = postgresql.placements_per_second / sqlite.placements_per_second
    return [
        Figure("durable placements, PostgreSQL", postgresql.placements_per_second, "per s"),
        Figure("durable placements, SQLite", sqlite.placements_per_second, "per s"),
        Figure("PostgreSQL against SQLite", ratio, "times", decimals=2, at_least=RATIO_TARGET),
    ]
