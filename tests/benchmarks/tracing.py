"""100,000 jobs are placed with tracing off, and with it on at its default rate, sent to an OTLP receiver"""

import os
import statistics
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from berth.replay.placement_watch import PlacementWatch
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support.otlp import Receiver, Span

JOBS = 100_000
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
SERVICES = {f"berth-{name}" for name in ("submit", "sampler", "decision", "commit", "agent")}
TARGET_PERCENT = 10


def run(folder: Path, yardstick: float) -> list[Figure]:
    rates: dict[bool, list[float]] = {False: [], True: []}
    with Receiver() as receiver:
        for turn, traced in enumerate((False, True, True, False)):  # In this order, a steady drift favours neither.
            env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
            if traced:
                env[ENDPOINT] = receiver.env[ENDPOINT]
            with mock.patch.dict(os.environ, env, clear=True):
                rates[traced].append(_placement_rate(folder / f"turn-{turn}"))
    off, on = map(statistics.mean, rates.values())
    return [
        Figure("placements, tracing off", off, "per s"),
        Figure("placements, tracing on", on, "per s"),
        Figure("  slower by", 100 * (1 - on / off), "%", decimals=1, under=TARGET_PERCENT),
        Figure("jobs traced in a turn", _count_whole_traces(receiver.spans) / len(rates[True]), "jobs"),
        Figure("spans received in a turn", len(receiver.spans) / len(rates[True]), "spans"),
    ]


def _placement_rate(folder: Path) -> float:
    requests = plain_fleet.mixed_jobs(JOBS)
    with (
        plain_fleet.mesh_of(folder, {"main": JOBS // plain_fleet.JOBS_PER_NODE}) as mesh,
        PlacementWatch(mesh) as watch,
    ):
        started_at = time.perf_counter()
        ids = plain_fleet.submit(mesh, requests, "timed")
        seconds = plain_fleet.await_placements(watch, JOBS) - started_at
    plain_fleet.check_starts(folder, ids)
    return JOBS / seconds


def _count_whole_traces(spans: list[Span]) -> int:
    services = defaultdict(set)
    for span in spans:
        services[span.trace_id].add(span.service)
    whole = sum(seen == SERVICES for seen in services.values())
    if not whole or whole < len(services):
        raise WrongResultError(f"{whole} of {len(services)} traces have spans of all five services")
    return whole
