"""Simulated clusters for a test's mesh, and what their journals say really ran."""

import json
import socket

from tests.support.mesh import wait_until


def simulated(folder, name, nodes, **settings):
    """Return a cluster's entry. A node is a name, a capacity and, if it has any, labels."""
    entries = [dict(zip(("name", "capacity", "labels"), node, strict=False)) for node in nodes]
    for entry in entries:
        entry["capacity"] = {"memory": "64Gi"} | entry["capacity"]
    path = folder / f"{name}.json"
    path.write_text(json.dumps(entries))
    return {"name": name, "connector": "simulated", "nodes": str(path), **settings}


def journal(mesh, cluster, job_id=None):
    """Return the starts and ends, as pairs of event and node."""
    lines = (mesh.state_dir / "clusters" / cluster / "journal.jsonl").read_text().split("\n")[:-1]
    entries = [entry for entry in map(json.loads, lines) if entry["event"] in ("start", "end")]
    return [(entry["event"], entry["node"]) for entry in entries if job_id in (None, str(entry["job"]))]


def reach(client, job_id, state):
    """Wait until a job is in a state, and return it."""
    return wait_until(lambda: (job := client.get(job_id)).state == state and job)


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
