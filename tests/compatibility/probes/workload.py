"""Jobs for the clusters of `deployment.py`."""

import berth
from tests.compatibility.probes.command_line import berth_text
from tests.support.mesh import wait_until


def job_on(site, name, script="true", **settings):
    return berth.JobSpec(["sh", "-c", script], name=name, cluster_selector=f"site={site}", **settings)


def start_movable(client, node, **settings):
    """Start a simulated job on this very node, free to go to any other, and return its id."""
    others = [each.name for each in client.nodes(cluster="what-if").nodes if each.name != node and not each.cordoned]
    for other in others:
        berth_text("nodes", "cordon", f"what-if/{other}")
    job_id = client.submit(job_on("what-if", f"on-{node}", movable=True, requests={"cpu": 1}, **settings))
    reach(client, job_id, "running")
    for other in others:
        berth_text("nodes", "uncordon", f"what-if/{other}")
    return job_id


def reach(client, job_id, state):
    wait_until(lambda: client.get(job_id).state == state)


def worker_has_joined(client):
    return any(node.capacity.get("cpu") for node in client.nodes(cluster="metal").nodes)


def output_of(client, job_id):
    return b"".join(chunk.data for chunk in client.logs(job_id)).decode()
