"""Faults of the Kubernetes API server, which only runs on PostgreSQL have."""

from tests.faults.rig.nemesis.network import harm
from tests.faults.rig.nemesis.turn import Kind


def _lacks_kubernetes(postgres):
    return "" if postgres else "the Kubernetes cluster of a run on PostgreSQL"


async def _cut(turn):
    relay = turn.fleet.kubernetes.agent.to_api_server
    if not (relay.links and turn.is_free(relay)):
        return None
    return await harm(turn.dice.choice(["reset", "black-hole", "drop-replies"]), turn, [relay]) and relay.name


async def _restart(turn):
    kubernetes = turn.fleet.kubernetes
    if not (kubernetes.agent.to_api_server.links and turn.is_free(kubernetes)):
        return None
    with turn.using(kubernetes):
        await kubernetes.restart_api_server()
    return "API server"


KINDS = {
    "cut-api-server": Kind(3, _cut, _lacks_kubernetes),
    "api-server-restart": Kind(1, _restart, _lacks_kubernetes),
}
