"""The chaos run's mix of jobs as a backlog, with no faults, drained by the latest release and by today's code"""

import asyncio
import contextlib
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from berth_api.v1 import sharing_pb2
from berth_api.v1.submit_pb2 import ListClustersRequest
from tests.benchmarks.database import new_server
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.benchmarks.process_usage import cpu_seconds
from tests.compatibility import builds
from tests.faults import books, checker, history
from tests.faults.load import workload
from tests.faults.load.traffic import Traffic
from tests.faults.rig import configuration
from tests.faults.rig.fleet import Fleet
from tests.faults.rig.member import Member
from tests.support.mesh import BERTH
from tests.support.postgres import Postgres

JOBS, SEED = 5000, 1
# The largest fleet of a chaos run. Quotas go by its size, and those of the usual 18 allow only 600 starts a second.
NODES_PER_CLUSTER = 50
SPEED_UP_TARGET = 10
_TIMED_SHARE = 0.8  # Of the starts. The last are mostly retries, which wait for seconds by design.
_PATIENCE_SECONDS = 30
_MEAN_RUN_SECONDS = 0.45  # Of the mix's runs.


class Drain(NamedTuple):
    starts_per_second: float
    cpu_seconds_per_start: float


class _CalmFleet(Fleet):
    """The chaos run's fleet under one version of Berth, without the relays and traps through which faults come."""

    def __init__(self, folder: Path, postgres: Postgres, build: builds.Build) -> None:
        super().__init__(folder, postgres, nodes=NODES_PER_CLUSTER)
        self._berth = [build.python, *BERTH[1:]]
        self.env = {name: value for name, value in self.env.items() if name not in self.traps.env}
        self.preparations.append(_CalmFleet._prepare)

    def route(self, caller: Member, callee: Member) -> str:
        return f"127.0.0.1:{callee.port}"

    async def _prepare(self, _: contextlib.AsyncExitStack) -> None:
        # Each build has its own format.
        self.ledger_url = await asyncio.to_thread(self.postgres.new_database, migrated=False)
        for member in self.members:
            member.berth, member.settings = self._berth, {"ledger": self.ledger_url}
        configuration.write(self, self.members[0])
        command = [*self._berth, "migrate", "--config", self.folder / f"{self.members[0].name}.yaml"]
        await asyncio.to_thread(subprocess.run, command, env=self.env, check=True, capture_output=True)

    def cpu_seconds(self) -> float:
        return sum(cpu_seconds(member.process.pid) for member in self.members)


def run(folder: Path, yardstick: float) -> list[Figure]:
    try:
        release = builds.installed(builds.RELEASES[-1])
    except pytest.skip.Exception as reason:
        raise UnavailableError(str(reason)) from None
    with new_server(folder / "server") as postgres:
        before = drain(folder / "release", postgres, release)
        today = drain(folder / "today", postgres, builds.TODAY)
    speed_up = today.starts_per_second / before.starts_per_second
    return [
        Figure("starts, the release", before.starts_per_second, "per s"),
        Figure("starts, today", today.starts_per_second, "per s"),
        Figure("starts that the pool's quota allows", _pool_quota() / _MEAN_RUN_SECONDS, "per s"),
        Figure("starts", speed_up, "times the release's", decimals=1, at_least=SPEED_UP_TARGET),
        Figure("services' CPU for each start, the release", 1000 * before.cpu_seconds_per_start, "ms", decimals=2),
        Figure("services' CPU for each start, today", 1000 * today.cpu_seconds_per_start, "ms", decimals=2),
    ]


def drain(folder: Path, postgres: Postgres, build: builds.Build) -> Drain:
    folder.mkdir()
    recorded, cpu = asyncio.run(_record(_CalmFleet(folder, postgres, build)))
    violations = checker.check(recorded)
    violations.pop("proves-nothing", None)  # It asks for a preemption, which this backlog need not cause.
    violations.pop("wrong-gpus", None)  # The release's journals name no devices.
    if violations:
        raise WrongResultError(f"in {folder.name}: " + "; ".join(f"{k}: {v[0]}" for k, v in violations.items()))
    times = sorted(
        each["time"] for lines in recorded["journals"].values() for each in lines if each["event"] == "start"
    )
    timed = times[_pool_quota() : int(_TIMED_SHARE * len(times))]  # The first fill an empty pool at once.
    return Drain(len(timed) / (timed[-1] - timed[0]), cpu / len(times))


def _pool_quota() -> int:
    return int(workload.quotas(3 * NODES_PER_CLUSTER)[""]["count"])


async def _record(fleet: _CalmFleet) -> tuple[dict[str, Any], float]:
    """Return the history, and the services' CPU time from the pool's start on."""
    async with fleet, Traffic(fleet, SEED) as traffic:
        await traffic.set_limits()
        await _set_state(traffic, sharing_pb2.POOL_STATE_PAUSED)
        await _queue_backlog(traffic)
        while not all(each.ready for each in (await traffic.call("ListClusters", ListClustersRequest())).clusters):
            await asyncio.sleep(0.1)
        readings: list[Any] = []
        reader = asyncio.create_task(books.keep_reading(fleet, readings))
        try:
            cpu = fleet.cpu_seconds()
            await _set_state(traffic, sharing_pb2.POOL_STATE_ACTIVE)
            await history.wait_for_quiet(fleet, traffic, _PATIENCE_SECONDS)
            cpu = fleet.cpu_seconds() - cpu
        finally:
            reader.cancel()
        return await history.gather(fleet, traffic, readings=readings), cpu


async def _queue_backlog(traffic: Traffic) -> None:
    """The jobs that the mix cancels are cancelled while they wait, as they are behind any backlog."""
    plan, doomed_ids = random.Random(f"{SEED}/jobs"), []
    while traffic.sent < JOBS:
        request_id = f"r{len(traffic.submits)}"
        user, orders, doomed = workload.draw_request(
            plan, request_id, workload.PLAIN_SIZES
        )  # The release has no shares.
        ids: Sequence[str] = await traffic.submit(request_id, orders, user=user)
        doomed_ids += [ids[position] for position in doomed]
        traffic.sent += sum(order.entry["members"] or 1 for order in orders)
    await traffic.cancel(doomed_ids)


async def _set_state(traffic: Traffic, state: sharing_pb2.PoolState.ValueType) -> None:
    await traffic.call("SetPoolState", sharing_pb2.SetPoolStateRequest(pool="default", state=state))
