"""The configuration of a chaos run: what the whole fleet shares, and each member's own file."""

import json
from urllib.parse import urlsplit

from tests.faults.load import host_work, mover

NODE = {"cpu": 16_000, "memory": 32 * 2**30, "nvidia.com/gpu": 4, "pods": 14}
_HEADER = "name,cpu_milli,memory_mib,gpu,pods\n"
_RELEASED_KEYS = {
    *("stateDir", "ledger", "agentTimeoutSeconds", "reservationSeconds"),
    *("tls", "ca", "cert", "key", "publicCert", "publicKey"),
    *("clusters", "name", "connector", "nodes", "pool", "workerListen", "leaseOfferExpirySecs", "kubeconfig"),
    *("pools", "keepRoomAfterSeconds", "preemption", "intervalSeconds"),
    *("safeDruThreshold", "minDruDiff", "maxPreemption"),
}


def shared(fleet):
    row = f"{NODE['cpu']},{NODE['memory'] // 2**20},{NODE['nvidia.com/gpu']},{NODE['pods']}"
    config = {
        "clusters": [_simulated(fleet, name, row, fleet.nodes_per_cluster) for name in fleet.clusters],
        "stateDir": str(fleet.state_dir),
        # Shorter than many faults, so that calls time out and reservations expire.
        "agentTimeoutSeconds": 1.5,
        "reservationSeconds": 2,
        "pools": [{"name": "default", "keepRoomAfterSeconds": 1, "preemption": {"intervalSeconds": 0.5}}],
    }
    if fleet.whole:
        listen = f"127.0.0.1:{fleet.copies_of('worker')[0].port}"
        hosts = {"name": host_work.CLUSTER, "connector": "hosts", "pool": host_work.POOL, "workerListen": listen}
        moves = _simulated(fleet, mover.CLUSTER, f"{1000 * mover.JOBS_PER_NODE},4096,1,9", mover.NODES)
        config["clusters"] += [hosts | {"leaseOfferExpirySecs": 5}, moves | {"pool": mover.POOL}]
        config["pools"] += [{"name": host_work.POOL}, {"name": mover.POOL}]
    return config


def write(fleet, member):
    if member.service == "worker":
        return  # Its command line says all.
    config = _own(fleet, member) | member.settings
    (fleet.folder / f"{member.name}.yaml").write_text(
        json.dumps(_released(fleet, config) if member.released else config)
    )


def in_the_release(fleet, member):
    """Say whether a fleet that starts on the release has this member from the start."""
    if member.service != "agent":
        return True
    (entry,) = (entry for entry in fleet.config["clusters"] if entry["name"] == member.name)
    return member.name not in fleet.joined and entry["connector"] in ("simulated", "hosts", "kubernetes")


def _released(fleet, config):
    """Leave out the clusters that come later, and the keys that the release would refuse."""

    def known(value):
        if isinstance(value, dict):
            return {key: known(each) for key, each in value.items() if key in _RELEASED_KEYS}
        return list(map(known, value)) if isinstance(value, list) else value

    agents = {
        name: at for name, at in config["services"]["agents"].items() if in_the_release(fleet, fleet.member(name))
    }
    clusters = [entry for entry in config["clusters"] if entry["name"] in agents]
    return known(config | {"clusters": clusters}) | {"services": config["services"] | {"agents": agents}}


def _simulated(fleet, name, row, nodes):
    fleet.node_file(name).write_text(_HEADER + "".join(f"node-{number},{row}\n" for number in range(nodes)))
    return {"name": name, "connector": "simulated", "nodes": str(fleet.node_file(name))}


def _tls(certs, service):
    """Each gets only what docs/operating/tls.md says that it should hold."""
    holder = "agent" if service == "agent" else "service"
    files = {"ca": "ca.crt", "cert": f"{holder}.crt", "key": f"{holder}.key"}
    if service == "submit":
        files |= {"publicCert": "public.crt", "publicKey": "public.key"}
    return {key: str(certs / name) for key, name in files.items()}


def _own(fleet, member):
    config = fleet.config
    if member.name in fleet.joined:
        own = {key: config[key] for key in ("stateDir", "reservationSeconds")}
        return own | {"clusters": [entry for entry in config["clusters"] if entry["name"] == member.name]}
    services = {service: [fleet.route(member, each) for each in fleet.copies_of(service)] for service in fleet.services}
    direct = [agent for agent in fleet.copies_of("agent") if agent.name not in fleet.joined]
    own = config | {
        "clusters": [entry for entry in config["clusters"] if entry["name"] not in fleet.joined],
        "services": services | {"agents": {agent.name: fleet.route(member, agent) for agent in direct}},
    }
    if fleet.certs:
        own["tls"] = _tls(fleet.certs, member.service)
    if member.to_database:
        url = urlsplit(fleet.ledger_url)
        user, at, _ = url.netloc.rpartition("@")
        own["ledger"] = url._replace(netloc=user + at + member.to_database.address).geturl()
    return own
