"""Upgrades a loaded fleet from the release to today's code, by the steps in docs/operating/operations.md."""

import asyncio
import json
import random
import signal
import subprocess
import time
from contextlib import asynccontextmanager

from berth_api.v1 import job_pb2, submit_pb2
from tests.faults import history
from tests.faults.load import host_work, workload
from tests.faults.rig import configuration
from tests.faults.rig.member import until
from tests.faults.rig.nemesis.dealer import KINDS
from tests.faults.rig.nemesis.turn import DRAIN_SECONDS, SECONDS_APART, Turn
from tests.faults.rules.device_rules import GPU

# These need nothing that the release lacks. They come one at a time.
_FAULTS = ("reset", "black-hole", "delay", "drop-replies", "partition", "cut-worker", "pause", "kill")
_USERS_OF_THE_LEDGER = ("submit", "commit", "rebalancer")
_STEP_SECONDS = 120
_WITNESS = "witness"  # A user whose jobs run from before the first step until after the last.
_QUEUED = submit_pb2.ListJobsRequest(filter=job_pb2.JobFilter(states=[job_pb2.JOB_STATE_QUEUED]), page_size=1)


class Upgrade:
    def __init__(self, fleet, traffic, seed):
        self.faults = []
        self.times = {}  # By member: when the last process of the release had ended.
        self._fleet = fleet
        self._traffic = traffic
        self._dice = random.Random(f"{seed}/upgrade")
        self._busy = set()
        self._witnesses = []

    async def start_witnesses(self):
        """Call it before the load begins, while there is room."""
        fleet, traffic = self._fleet, self._traffic
        size = {"cpu": 500, "memory": workload.GIB, GPU: 1}
        orders = [workload.order("witness-0", size=size), host_work.endless("witness-1", fleet.host_journal)]
        self._witnesses = await traffic.submit(_WITNESS, orders, user=_WITNESS)
        await self._await_starts(0)

    async def run(self):
        fleet = self._fleet
        async with self._faults():
            await self._serve_a_while()
            await self._await_queued_job()
            await self._migrate()
            for member in fleet.members:
                if member.released and member.service in fleet.services:
                    await self._replace(member)
            latecomers = [member for member in fleet.members if not member.may_run.is_set()]
            await self._start(latecomers)
            for service in ("agent", "worker"):
                await self._serve_a_while()
                for member in fleet.copies_of(service):
                    if member.released:
                        await self._replace(member)
            await self._serve_a_while()
        await self._traffic.cancel(self._witnesses)
        fleet.upgraded.set()

    async def _migrate(self):
        fleet = self._fleet
        members = [member for member in fleet.members if member.service in _USERS_OF_THE_LEDGER]
        async with self._stopped(members):
            if fleet.ledger_url:
                dump = ["pg_dump", "--format", "custom", "--file", fleet.folder / "ledger.dump", fleet.ledger_url]
                await asyncio.to_thread(subprocess.run, dump, check=True, timeout=_STEP_SECONDS)
                await fleet.migrate()
            else:  # The services migrate it.
                backup = ["backup", fleet.folder / "ledger.backup", "--state-dir", fleet.state_dir]
                await fleet.berth(*backup, released=True)

    async def _replace(self, member):
        async with self._stopped([member]):
            pass
        if member.service == "worker":
            return  # `berth services` does not list them.
        fleet = self._fleet
        addresses = {fleet.route(submit, member) for submit in fleet.copies_of("submit")}
        async for _ in self._traffic.polls(_STEP_SECONDS):
            listed = json.loads(await fleet.berth("services", "-o", "json"))
            if any(each["address"] in addresses and each["version"] for each in listed):
                return
        raise RuntimeError(f"`berth services` does not show {member.name} as serving: {listed}")

    @asynccontextmanager
    async def _stopped(self, members):
        """Drain them, and at the end start them on today's code."""
        await _expect(lambda: self._busy.isdisjoint(members) and all(each.serving for each in members), "no fault")
        self._busy.update(members)
        for member in members:
            member.may_run.clear()
            member.draining = True
            member.process.send_signal(signal.SIGTERM)
        if not await until(lambda: all(each.process.poll() is not None for each in members), DRAIN_SECONDS):
            raise RuntimeError(f"one of {[each.name for each in members]} still ran {DRAIN_SECONDS} s after SIGTERM")
        for member in members:
            self.times[member.name], member.released = time.time(), False
            configuration.write(self._fleet, member)
        yield
        await self._start(members)
        self._busy.difference_update(members)

    async def _start(self, members):
        for member in members:
            member.may_run.set()
        await _expect(lambda: all(each.serving for each in members), f"{[each.name for each in members]} to serve")

    async def _serve_a_while(self):
        """Until this mix of versions has had a fault, and has started runs in the clusters of the release."""
        began, faults = time.time(), len(self.faults)
        await _expect(lambda: len(self.faults) > faults, "a fault")
        await self._await_starts(began)

    async def _await_starts(self, since):
        fleet = self._fleet

        def started(journal):
            return any(entry["event"] == "start" and entry["time"] > since for entry in journal)

        async for _ in self._traffic.polls(_STEP_SECONDS):
            on_hosts = map(json.loads, fleet.host_journal.read_text().split("\n")[:-1])
            if started(on_hosts) and started(history.journal(fleet, fleet.clusters[0])):
                return
        raise RuntimeError(f"{fleet.clusters[0]} or the workers start nothing, with {list(self.times)} upgraded")

    async def _await_queued_job(self):
        async for _ in self._traffic.polls(_STEP_SECONDS):
            if (await self._traffic.call("ListJobs", _QUEUED)).jobs:
                return
        raise RuntimeError("no job is ever queued on the release")

    @asynccontextmanager
    async def _faults(self):
        over = asyncio.Event()

        async def deal():
            while not over.is_set():
                kind, began = self._dice.choice(_FAULTS), time.time()
                turn = Turn(self._fleet, None, self._dice, self._dice.uniform(0.3, 1.5), self._busy)
                if target := await KINDS[kind].deal(turn):
                    self.faults.append({"kind": kind, "target": target, "began": began, "healed": time.time()})
                await asyncio.sleep(SECONDS_APART if target else 0.05)

        async with asyncio.TaskGroup() as group:
            group.create_task(deal())
            yield
            over.set()


async def _expect(condition, what):
    if not await until(condition, _STEP_SECONDS):
        raise RuntimeError(f"the upgrade waited {_STEP_SECONDS} s for {what}")
