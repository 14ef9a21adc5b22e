"""The fault that makes one process's wall clock jump. tests/support/injected/wrong_clock.py is its other half."""

import asyncio
import time

from tests.faults.rig.nemesis.turn import Kind
from tests.support.injected.wrong_clock import Clock

_NOTICE_SECONDS = 0.05  # A jump is written before its time, so that no stamp is ever read in two ways.
_LONGEST_SKEW = 6 * 3600


async def prepare(fleet, _stack):
    (fleet.folder / "clocks").mkdir()
    fleet.env["TEST_CLOCKS"] = str(fleet.folder / "clocks")


async def _skew(turn):
    fleet, dice = turn.fleet, turn.dice
    members = [member for member in fleet.members if member.serving and turn.is_free((member, "clock"))]
    if not (members and fleet.upgraded.is_set()):
        return None
    member = dice.choice(members)
    clock = Clock(fleet.folder / "clocks" / member.name)
    offset = dice.choice([-1, 1]) * round(_LONGEST_SKEW ** dice.uniform(0.1, 1), 3)
    before = clock.wrong_readings

    async def jump(to):
        clock.jump(when := time.time() + _NOTICE_SECONDS, to)
        turn.evidence["jumps"].append({"member": member.name, "time": when, "offset": to})
        await asyncio.sleep(_NOTICE_SECONDS)

    with turn.using((member, "clock")):  # Other faults may hit it meanwhile, and a restart keeps the wrong clock.
        await jump(offset)
        await asyncio.sleep(turn.seconds)
        await jump(0)
    turn.notes["offset"] = offset
    return clock.wrong_readings > before and member.name


KINDS = {"skew-clock": Kind(8, _skew)}
