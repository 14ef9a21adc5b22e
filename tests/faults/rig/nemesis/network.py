"""Faults of the relays."""

import asyncio
from contextlib import ExitStack
from functools import partial

from tests.faults.rig import links
from tests.faults.rig.nemesis.turn import Kind


async def _impair(how, turn, among=None):
    choices = []
    for member in among or turn.fleet.members:
        front = member.front
        choices += [(front.name, front.relays)] * bool(front.links)
        if (store := member.to_database or member.to_api_server) and store.links:
            choices.append((store.name, [store]))
            choices += [(f"{front.name} and {store.name}", [*front.relays, store])] * bool(front.links)
    choices = [(name, relays) for name, relays in choices if turn.is_free(*relays)]
    if not choices:
        return None
    name, relays = turn.dice.choice(choices)
    return await harm(how, turn, relays) and name


async def harm(how, turn, relays):
    before = sum(relay.harmed for relay in relays)
    with turn.using(*relays), ExitStack() as stack:
        for relay in relays:
            if how == "reset":
                relay.reset()
            else:
                stack.enter_context(relay.impaired(how))
        if how != "reset":
            await asyncio.sleep(turn.seconds)
    return sum(relay.harmed for relay in relays) > before


async def _partition(turn):
    """Nothing passes, either way, between a member and some of its peers. It keeps at least one."""
    if not (member := turn.pick(turn.fleet.members)):
        return None
    peers = {peer.name: relays for peer, relays in links.peers(turn.fleet, member).items() if turn.is_free(*relays)}
    if len(peers) < 2:
        return None
    lost = sorted(turn.dice.sample(list(peers), turn.dice.randrange(1, len(peers))))
    relays = [relay for name in lost for relay in peers[name]]
    return await harm("black-hole", turn, relays) and f"{member.name} from {', '.join(lost)}"


async def _cut_worker(turn):
    how = turn.dice.choice(["reset", "black-hole", "drop-replies"])
    return await _impair(how, turn, turn.fleet.copies_of("worker"))


KINDS = {
    "reset": Kind(10, partial(_impair, "reset")),
    "black-hole": Kind(8, partial(_impair, "black-hole")),
    "delay": Kind(8, partial(_impair, "delay")),
    "drop-replies": Kind(9, partial(_impair, "drop-replies")),
    "partition": Kind(10, _partition),
    "cut-worker": Kind(3, _cut_worker),
}
