"""Runs a fleet under load and faults, saves its history and judges it. See docs/design/chaos.md."""

import argparse
import asyncio
import json
import math
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

# Restarting PostgreSQL forks, and gRPC's fork handlers can abort the child. gRPC reads this when it is imported.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.faults import books, checker, history
from tests.faults.load.traffic import Traffic
from tests.faults.rig.fleet import Fleet
from tests.faults.rig.nemesis import SECONDS_APART, Nemesis
from tests.faults.rules import device_rules, pipeline_rules, sharing_rules
from tests.faults.rules.facts import Facts
from tests.support.postgres import Postgres

_JOBS_PER_SECOND_PER_NODE = 3  # Faults hold the queue up most of the time, and its bursts then fill the nodes.
_PROGRESS_SECONDS = 20


def run(folder, *, seed, faults, jobs, ledger, patience):
    """Return the history, which is also saved in the folder."""
    with Postgres(folder / "logs") if ledger == "postgresql" else nullcontext() as postgres:
        rate = jobs / (faults * SECONDS_APART)
        nodes = min(max(math.ceil(rate / _JOBS_PER_SECOND_PER_NODE / 3), 2), 50)
        recorded = asyncio.run(_record(Fleet(folder, postgres, nodes=nodes, whole=True), seed, faults, jobs, patience))
    (folder / "history.json").write_text(json.dumps({"seed": seed, "ledger": ledger} | recorded))
    return recorded


async def _record(fleet, seed, faults, jobs, patience):
    async with fleet, Traffic(fleet, seed) as traffic:
        await traffic.set_limits()
        nemesis, readings = Nemesis(fleet, seed, faults, traffic.mover), []
        reader = asyncio.create_task(books.keep_reading(fleet, readings))
        progress = asyncio.create_task(_show_progress(nemesis, traffic))
        load = asyncio.create_task(traffic.flow(jobs, nemesis.seconds_left))
        try:
            await nemesis.run()
            await asyncio.wait_for(load, patience)
        except TimeoutError:
            fleet.troubles.append(f"clients still waited {patience} s after the last fault")
        else:
            await history.wait_for_quiet(fleet, traffic, patience)
        finally:
            load.cancel()
            progress.cancel()
            reader.cancel()
        recorded = await history.gather(fleet, traffic, nemesis.faults, readings)
        recorded["accounting"] = {"before retention": await history.accounting(traffic)}
        if not checker.check(recorded):  # Otherwise the ledger's jobs are evidence.
            await books.expire_jobs(fleet)
            recorded["accounting"]["after retention"] = await history.accounting(traffic)
        return recorded


async def _show_progress(nemesis, traffic):
    began = time.monotonic()
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        print(f"{time.monotonic() - began:4.0f} s: {len(nemesis.faults)} faults, {traffic.sent} jobs sent", flush=True)


def _summarise(recorded):
    groups = {job["group"] for job in recorded["jobs"]}
    jobs = [job for job in recorded["jobs"] if job["id"] not in groups]
    healed = max((fault["healed"] for fault in recorded["faults"]), default=0)
    starts = Counter({"in all": 0, "before the last fault healed": 0, "that filled their node": 0})
    for _, start, used, capacity in checker.node_loads(recorded):
        starts["in all"] += 1
        starts["before the last fault healed"] += start["time"] < healed
        starts["that filled their node"] += any(used[resource] >= most for resource, most in capacity.items())
    for title, counts in {
        f"{len(recorded['faults'])} faults took effect": Counter(fault["kind"] for fault in recorded["faults"]),
        f"{len(jobs)} jobs": Counter(job["state"] for job in jobs),
        "runs in the ledger": Counter(run["reason"] for job in jobs for run in job["runs"]),
        "starts in the journals": starts,
        "sharing the fleet": sharing_rules.tally(Facts(recorded)),
        "starts of shares of a GPU": device_rules.tally(Facts(recorded)),
        "conditions of jobs and members": pipeline_rules.tally(Facts(recorded)),
        "faults that hit a worker": Counter(f["kind"] for f in recorded["faults"] if "worker" in f["target"]),
        "real runs on workers": Counter(e["reason"] for e in recorded["journals"]["hosts"] if e["event"] == "end"),
        "plans": Counter(plan["state"] for plan in recorded["plans"].values()),
        "moves": Counter(move["state"] for plan in recorded["plans"].values() for move in plan["moves"]),
        "failed calls": recorded["errors"],
    }.items():
        print(title, *(f"  {name:<30}{count:>7}" for name, count in sorted(counts.items())), sep="\n")


def _count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=_count, default=500)
    parser.add_argument("--jobs", type=_count, default=50_000, help="at least this many")
    parser.add_argument("--ledger", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument(
        "--patience", type=_count, default=180, help="seconds to wait for progress after the last fault"
    )
    parser.add_argument("--folder", type=Path, help="a new folder for the logs and the history")
    options = parser.parse_args()
    if options.folder and options.folder.exists():
        parser.error(f"{options.folder} exists; name a new folder")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that the fleet is stopped.
    folder = options.folder = Path(options.folder or tempfile.mkdtemp(prefix="berth-chaos-")).absolute()
    print(f"seed {options.seed} on {options.ledger}; the logs and history.json go to {folder}", flush=True)
    began = time.monotonic()
    recorded = run(**vars(options))
    _summarise(recorded)
    print(f"violations after {time.monotonic() - began:.0f} s")
    return checker.judge(recorded)


if __name__ == "__main__":
    sys.exit(main())
