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
from contextlib import nullcontext
from pathlib import Path

# Restarting PostgreSQL forks, and gRPC's fork handlers can abort the child. gRPC reads this when it is imported.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("TEST_START", "warm")  # Hundreds of cold starts would take the CPU that the jobs need.

from tests.compatibility import builds
from tests.faults import books, checker, history, report
from tests.faults.load import side_pools
from tests.faults.load.traffic import Traffic
from tests.faults.rig import kubernetes
from tests.faults.rig.fleet import Fleet
from tests.faults.rig.nemesis import PREPARATIONS, SECONDS_APART, Nemesis
from tests.faults.rig.upgrade import Upgrade
from tests.support.postgres import Postgres

# Faults hold the queue up most of the time, so it has to catch up in bursts. Those fill the nodes and the quotas alike.
_JOBS_PER_SECOND_PER_NODE, _QUOTA_SCALE = 1.1, 1.6
_PROGRESS_SECONDS = 20


def run(folder, *, seed, faults, jobs, ledger, patience, upgrade):
    """Return the history, which is also saved in the folder."""
    release = builds.installed(builds.RELEASES[-1]).python if upgrade else None
    with Postgres(folder / "logs") if ledger == "postgresql" else nullcontext() as postgres:
        rate = jobs / (faults * SECONDS_APART)
        nodes = min(max(math.ceil(rate / _JOBS_PER_SECOND_PER_NODE / 3), 2), 50)
        fleet = Fleet(folder, postgres, nodes=nodes, whole=True, release=release)
        recorded = asyncio.run(_record(fleet, seed, faults, jobs, patience))
    (folder / "history.json").write_text(json.dumps({"seed": seed, "ledger": ledger} | recorded))
    return recorded


async def _record(fleet, seed, faults, jobs, patience):
    fleet.preparations += [side_pools.prepare, *PREPARATIONS]
    if fleet.postgres:
        fleet.preparations.append(kubernetes.prepare)
    async with fleet, Traffic(fleet, seed) as traffic:
        await traffic.set_limits(_QUOTA_SCALE)
        upgrade = Upgrade(fleet, traffic, seed)
        if fleet.release:
            await upgrade.start_witnesses()
        nemesis, readings = Nemesis(fleet, seed, faults, traffic), []
        reader = asyncio.create_task(books.keep_reading(fleet, readings))
        progress = asyncio.create_task(_show_progress(nemesis, traffic))
        load = asyncio.create_task(traffic.flow(jobs, nemesis.seconds_left))
        try:
            if fleet.release:
                await upgrade.run()
            await nemesis.run(lambda: traffic.sent < jobs and time.monotonic() < traffic.last_sent + patience)
            await asyncio.wait_for(load, patience)
        except TimeoutError:
            fleet.troubles.append(f"clients still waited {patience} s after the last fault")
        else:
            await history.wait_for_quiet(fleet, traffic, patience)
        finally:
            load.cancel()
            progress.cancel()
            reader.cancel()
        if traffic.sent < jobs:
            fleet.troubles.append(f"only {traffic.sent} of {jobs} jobs could be sent")
        recorded = await history.gather(fleet, traffic, upgrade.faults + nemesis.faults, readings) | nemesis.evidence
        recorded["upgraded"] = upgrade.times
        if fleet.kubernetes:
            await fleet.kubernetes.add_to(recorded)
        recorded["accounting"] = {"before retention": await history.accounting(traffic)}
        if not checker.check(recorded):  # Otherwise the ledger's jobs are evidence.
            await books.expire_jobs(fleet)
            recorded["accounting"]["after retention"] = await history.accounting(traffic)
        return recorded


async def _show_progress(nemesis, traffic):
    began = time.monotonic()
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        sent = f"{traffic.sent} jobs sent, {traffic.backlog} waiting"
        print(f"{time.monotonic() - began:4.0f} s: {len(nemesis.faults)} faults, {sent}", flush=True)


def _count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _stop_the_fleet(*_):
    """Only once: `timeout` signals twice, and a second interrupt would leave the clean-up hanging."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGINT)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--faults", type=_count, default=500, help="at least this many")
    parser.add_argument("--jobs", type=_count, default=50_000, help="at least this many")
    parser.add_argument("--ledger", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument(
        "--patience", type=_count, default=180, help="seconds to wait for progress after the last fault"
    )
    parser.add_argument("--no-upgrade", dest="upgrade", action="store_false", help="start on today's code")
    parser.add_argument("--folder", type=Path, help="a new folder for the logs and the history")
    options = parser.parse_args()
    if options.ledger == "postgresql" and (lack := kubernetes.missing()):
        parser.error(f"{lack}. With `--ledger sqlite`, a run has no Kubernetes cluster")
    if options.folder and options.folder.exists():
        parser.error(f"{options.folder} exists; name a new folder")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.
    signal.signal(signal.SIGTERM, _stop_the_fleet)
    folder = options.folder = Path(options.folder or tempfile.mkdtemp(prefix="berth-chaos-")).absolute()
    print(f"seed {options.seed} on {options.ledger}; the logs and history.json go to {folder}", flush=True)
    began = time.monotonic()
    recorded = run(**vars(options))
    report.show(report.count(recorded))
    print(f"violations after {time.monotonic() - began:.0f} s")
    return checker.judge(recorded)


if __name__ == "__main__":
    sys.exit(main())
