"""Deals faults from a seed, several at a time, and counts those that took effect."""

import asyncio
import random
import signal
import time
from collections import deque
from contextlib import ExitStack, contextmanager

import psutil

from tests.faults.rig.fleet import until

STEPS = [
    f"{side}-{step}"
    for step in ("submit", "create", "record", "start", "apply_reports")
    for side in ("before", "after")
]
# How many of each are in a deck. Starting a process costs over a second of CPU, so those kinds are the rarer.
_CHEAP = {"reset": 10, "black-hole": 8, "delay": 8, "drop-replies": 9, "pause": 8, "stall": 4, "cut-worker": 3}
_COSTLY = {"kill": 3, "kill-worker": 2, "kill-rebalancers": 1, "drain": 2, "database-restart": 1, "wrong-ledger": 1} | {
    f"crash-{step}": 1 for step in STEPS
}
SECONDS_APART = 0.65
_AT_ONCE = 5
_LONG_SECONDS = 6.5  # Outlasts a lease.
_DRAIN_SECONDS = 45
_START_SECONDS = 60


def deck(postgres):
    return {kind: count for kind, count in (_CHEAP | _COSTLY).items() if postgres or kind != "database-restart"}


class Nemesis:
    def __init__(self, fleet, seed, count, mover):
        self.faults = []
        self._fleet = fleet
        self._count = count
        self._mover = mover
        self._random = random.Random(f"{seed}/faults")
        self._busy = set()
        self._over = False
        # Every kind comes once before any comes twice, so that a short run has them all.
        kinds = deck(fleet.postgres)
        cards = [kind for kind, copies in kinds.items() for _ in range(copies)]
        plan = self._random.sample(list(kinds), len(kinds))
        while len(plan) < count:
            plan += self._random.sample(cards, len(cards))
        self._plan = deque(plan[:count])

    def seconds_left(self):
        return 0 if self._over else max(self._count - len(self.faults), 1) * SECONDS_APART

    async def run(self):
        """Return once every fault is dealt and healed. One that hit nothing is dealt again."""
        under_way = set()
        async with asyncio.TaskGroup() as group:
            for _ in range(20 * self._count + 200):
                if len(self.faults) == self._count:
                    break
                if self._plan and len(under_way) < _AT_ONCE:
                    task = group.create_task(self._deal(self._plan.popleft(), random.Random(self._random.random())))
                    under_way.add(task)
                    task.add_done_callback(under_way.discard)
                await asyncio.sleep(SECONDS_APART)
        self._over = True
        if self._plan:
            self._fleet.troubles.append(f"these faults never took effect: {sorted(set(self._plan))}")

    async def _deal(self, kind, dice):
        began = time.time()
        seconds = _LONG_SECONDS if dice.random() < 0.08 else dice.uniform(0.3, 2.5)
        if kind.startswith("crash-"):
            target = await self._crash(kind.removeprefix("crash-"))
        elif kind == "stall":
            target = await self._stall(dice.choice(STEPS), seconds)
        elif kind == "database-restart":
            target = await self._restart_database(dice)
        elif kind == "wrong-ledger":
            target = await self._use_wrong_ledger(seconds)
        elif kind == "kill-worker":
            target = await self._signal("kill", dice, seconds, self._fleet.copies_of("worker"))
        elif kind == "kill-rebalancers":
            target = await self._kill_rebalancers()
        elif kind == "cut-worker":
            how = dice.choice(["reset", "black-hole", "drop-replies"])
            target = await self._impair(how, dice, seconds, self._fleet.copies_of("worker"))
        elif kind in ("pause", "kill", "drain"):
            target = await self._signal(kind, dice, seconds, self._fleet.members)
        else:
            target = await self._impair(kind, dice, seconds, self._fleet.members)
        if target:
            self.faults.append({"kind": kind, "target": target, "began": began, "healed": time.time()})
        else:
            self._plan.insert(min(3, len(self._plan)), kind)

    @contextmanager
    def _using(self, *things):
        self._busy.update(things)
        try:
            yield
        finally:
            self._busy.difference_update(things)

    async def _impair(self, kind, dice, seconds, among):
        choices = []
        for member in among:
            choices.append([member.front])
            if member.to_database:
                choices += [[member.to_database], [member.front, member.to_database]]
        choices = [relays for relays in choices if all(relay.links and relay not in self._busy for relay in relays)]
        if not choices:
            return None
        relays = dice.choice(choices)
        before = sum(relay.harmed for relay in relays)
        with self._using(*relays), ExitStack() as stack:
            for relay in relays:
                if kind == "reset":
                    relay.reset()
                else:
                    stack.enter_context(relay.impaired(kind))
            if kind != "reset":
                await asyncio.sleep(seconds)
        return sum(relay.harmed for relay in relays) > before and " and ".join(relay.name for relay in relays)

    async def _signal(self, kind, dice, seconds, among):
        members = [member for member in among if member.serving and member not in self._busy]
        if not members:
            return None
        member = dice.choice(members)
        process = member.process
        with self._using(member):
            if kind == "pause":
                return await _pause(process, seconds) and member.name
            member.draining = kind == "drain"
            process.send_signal(signal.SIGTERM if member.draining else signal.SIGKILL)
            if not await until(lambda: process.poll() is not None, _DRAIN_SECONDS):
                self._fleet.troubles.append(f"{member.name} still ran {_DRAIN_SECONDS} s after SIGTERM")
                process.kill()
            await until(lambda: member.serving, _START_SECONDS)
        # A trap may have killed it in mid-drain.
        return (kind == "kill" or process.returncode == 0) and member.name

    async def _kill_rebalancers(self):
        """Every copy goes, so that the one which runs the plan surely does."""
        members = self._fleet.copies_of("rebalancer")
        if not self._busy.isdisjoint(members):
            return None
        with self._using(*members):
            if not await until(lambda: self._mover.in_mid_plan and all(each.serving for each in members), 5):
                return None
            processes = [member.process for member in members]
            for process in processes:
                process.kill()
            await until(lambda: all(process.poll() is not None for process in processes), _DRAIN_SECONDS)
            await until(lambda: all(member.serving for member in members), _START_SECONDS)
        return "every rebalancer"

    async def _use_wrong_ledger(self, seconds):
        """Every Commit goes, since Commit gives the agents their orders. Submit stays, or it would store jobs there."""
        members = self._fleet.copies_of("commit")
        if not self._busy.isdisjoint(members):
            return None

        def refusals():
            return sum(self._fleet.log(member).count("holds runs of another ledger") for member in members)

        async def restart(config_name):
            processes = [member.process for member in members]
            for member in members:
                member.config_name = config_name or member.name
                member.process.kill()
            await until(lambda: all(process.poll() is not None for process in processes), _DRAIN_SECONDS)
            await until(lambda: all(member.serving for member in members), _START_SECONDS)

        with self._using(*members):
            before = refusals()
            try:
                await restart(self._fleet.configure_wrong_ledger())
                refused = await until(lambda: refusals() > before, _LONG_SECONDS)
                await asyncio.sleep(seconds)
            finally:
                await restart(None)
        return refused and "every commit"

    async def _crash(self, step):
        if step in self._busy:
            return None
        traps = self._fleet.traps
        with self._using(step):
            traps.kill_at(step)
            await until(lambda: traps.reached(step), 5)
            if traps.disarm(step):
                return None
            await until(lambda: traps.reached(step), _LONG_SECONDS)
            await asyncio.sleep(SECONDS_APART)
            # Crashes that come faster than restarts would leave nothing to test.
            await until(lambda: sum(not member.serving for member in self._fleet.members) < 2, _START_SECONDS)
        return step

    async def _stall(self, step, seconds):
        if step in self._busy:
            return None
        with self._using(step), self._fleet.traps.holding(step):
            await asyncio.sleep(min(seconds, 2.5))
            return self._fleet.traps.reached(step) and step

    async def _restart_database(self, dice):
        if "database" in self._busy:
            return None
        mode = dice.choice(["immediate", "immediate", "fast"])
        with self._using("database"):
            await asyncio.to_thread(self._fleet.postgres.restart, mode=mode)
        return f"database, {mode}"


async def _pause(process, seconds):
    process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
        return process.poll() is None and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    finally:
        process.send_signal(signal.SIGCONT)
