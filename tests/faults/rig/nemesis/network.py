"""Faults of the relays."""

import asyncio
from contextlib import ExitStack
from functools import partial

from tests.faults.rig.nemesis.turn import Kind


async def _impair(how, turn, among=None):
    choices = []
    for member in among or turn.fleet.members:
        choices.append([member.front])
        if member.to_database:
            choices += [[member.to_database], [member.front, member.to_database]]
    choices = [relays for relays in choices if all(relay.links for relay in relays) and turn.is_free(*relays)]
    if not choices:
        return None
    relays = turn.dice.choice(choices)
    before = sum(relay.harmed for relay in relays)
    with turn.using(*relays), ExitStack() as stack:
        for relay in relays:
            if how == "reset":
                relay.reset()
            else:
                stack.enter_context(relay.impaired(how))
        if how != "reset":
            await asyncio.sleep(turn.seconds)
    return sum(relay.harmed for relay in relays) > before and " and ".join(relay.name for relay in relays)


async def _cut_worker(turn):
    how = turn.dice.choice(["reset", "black-hole", "drop-replies"])
    return await _impair(how, turn, turn.fleet.copies_of("worker"))


KINDS = {
    "reset": Kind(10, partial(_impair, "reset")),
    "black-hole": Kind(8, partial(_impair, "black-hole")),
    "delay": Kind(8, partial(_impair, "delay")),
    "drop-replies": Kind(9, partial(_impair, "drop-replies")),
    "cut-worker": Kind(3, _cut_worker),
}
