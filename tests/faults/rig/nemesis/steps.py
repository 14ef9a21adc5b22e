"""Faults that strike at a step of the commit protocol."""

import asyncio
from functools import partial

from tests.faults.rig.fleet import until
from tests.faults.rig.nemesis.turn import LONG_SECONDS, SECONDS_APART, START_SECONDS, Kind

STEPS = [
    f"{side}-{step}"
    for step in ("submit", "create", "record", "start", "apply_reports")
    for side in ("before", "after")
]


async def _crash(step, turn):
    if not turn.is_free(step):
        return None
    traps = turn.fleet.traps
    with turn.using(step):
        traps.kill_at(step)
        await until(lambda: traps.reached(step), 5)
        if traps.disarm(step):
            return None
        await until(lambda: traps.reached(step), LONG_SECONDS)
        await asyncio.sleep(SECONDS_APART)
        # Crashes that come faster than restarts would leave nothing to test.
        await until(lambda: sum(not member.serving for member in turn.fleet.members) < 2, START_SECONDS)
    return step


async def _stall(turn):
    step = turn.dice.choice(STEPS)
    if not turn.is_free(step):
        return None
    with turn.using(step), turn.fleet.traps.holding(step):
        await asyncio.sleep(min(turn.seconds, 2.5))
        return turn.fleet.traps.reached(step) and step


KINDS = {"stall": Kind(4, _stall)} | {f"crash-{step}": Kind(1, partial(_crash, step)) for step in STEPS}
