"""The relays of a fleet: one for each caller and callee, so that a fault can part any two."""

from contextlib import ExitStack, contextmanager

from tests.faults.load import host_work


class Front:
    """All the relays through which a member is called or dials out. It is impaired as one relay is."""

    def __init__(self, name):
        self.name = name
        self.relays = []
        self.address = None  # Of a Submit, for clients. Of a member that dials out, what it dials.

    @property
    def links(self):
        return {link for relay in self.relays for link in relay.links}

    @property
    def harmed(self):
        return sum(relay.harmed for relay in self.relays)

    def reset(self):
        for relay in self.relays:
            relay.reset()

    @contextmanager
    def impaired(self, mode):
        with ExitStack() as stack:
            for relay in self.relays:
                stack.enter_context(relay.impaired(mode))
            yield


async def connect(fleet):
    """Fill `fleet.relays`, and each member's front."""

    async def add(caller, callee, port):
        relay = fleet.relays[caller, callee] = await fleet.relay(f"{caller.name} to {callee.name}", port)
        callee.front.relays.append(relay)
        return relay

    submits = fleet.copies_of("submit")
    for submit in submits:
        submit.front.relays.append(relay := await fleet.relay(f"clients to {submit.name}", submit.port))
        submit.front.address = relay.address
    dialling = [each for each in fleet.members if each.service == "worker" or each.name in fleet.joined]
    listening = [each for each in fleet.members if each not in dialling]
    for caller in listening:
        for callee in listening:
            await add(caller, callee, callee.port)
    for caller in dialling:
        if caller.service == "worker":  # Its port is its agent's port for workers.
            relays = [await add(caller, fleet.member(host_work.CLUSTER), caller.port)]
        else:
            first = fleet.joined.index(caller.name) % len(submits)  # So that each Submit has tunnels.
            relays = [await add(caller, submit, submit.port) for submit in submits[first:] + submits[:first]]
        caller.front.relays += relays
        caller.front.address = ",".join(relay.address for relay in relays)


def peers(fleet, member):
    """Return the relays between a member and each other one to which it has a connection now."""
    found = {}
    for (caller, callee), relay in fleet.relays.items():
        if (caller is member) != (callee is member):
            found.setdefault(callee if caller is member else caller, []).append(relay)
    return {peer: relays for peer, relays in found.items() if any(relay.links for relay in relays)}
