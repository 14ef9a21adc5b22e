"""Deals faults from a seed, several at a time, and counts those that took effect."""

import asyncio
import random
import time
from collections import defaultdict, deque

from tests.faults.rig.nemesis import api_server, clocks, database, disks, network, operators, processes, steps
from tests.faults.rig.nemesis.turn import LONG_SECONDS, SECONDS_APART, Turn

KINDS = {
    **network.KINDS,
    **processes.KINDS,
    **steps.KINDS,
    **database.KINDS,
    **api_server.KINDS,
    **clocks.KINDS,
    **disks.KINDS,
    **operators.KINDS,
}
PREPARATIONS = clocks.prepare, disks.prepare, database.prepare  # What a fleet needs for them.
_AT_ONCE = 5


def deck(postgres):
    return {name: kind.copies for name, kind in KINDS.items() if not kind.lacks(postgres)}


class Nemesis:
    def __init__(self, fleet, seed, count, traffic):
        self.faults = []
        self.evidence = defaultdict(list)
        self._fleet = fleet
        self._count = count
        self._traffic = traffic
        self._random = random.Random(f"{seed}/faults")
        self._busy = set()
        self._over = False
        # Every kind comes once before any comes twice, so that a short run has them all.
        kinds = deck(fleet.postgres)
        self._cards = cards = [kind for kind, copies in kinds.items() for _ in range(copies)]
        plan = self._random.sample(list(kinds), len(kinds))
        while len(plan) < count:
            plan += self._random.sample(cards, len(cards))
        self._plan = deque(plan[:count])

    def seconds_left(self):
        return 0 if self._over else max(self._count - len(self.faults), 1) * SECONDS_APART

    async def run(self, wants_more=lambda: False):
        """Return once every fault is dealt and healed. One that hit nothing is dealt again.

        Further faults follow the planned ones for as long as `wants_more` says so.
        """
        for name, kind in KINDS.items():
            if lack := kind.lacks(self._fleet.postgres):
                print(f"{name} is left out of the deck: it needs {lack}", flush=True)
        under_way = set()
        async with asyncio.TaskGroup() as group:
            for _ in range(20 * self._count + 200):
                if not self._plan and wants_more():
                    self._plan.append(self._random.choice(self._cards))
                    self._count += 1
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
        seconds = LONG_SECONDS if dice.random() < 0.08 else dice.uniform(0.3, 2.5)
        turn = Turn(self._fleet, self._traffic, dice, seconds, self._busy, self.evidence)
        if target := await KINDS[kind].deal(turn):
            self.faults.append({"kind": kind, "target": target, "began": began, "healed": time.time()} | turn.notes)
        else:
            self._plan.insert(min(3, len(self._plan)), kind)
