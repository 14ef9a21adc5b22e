"""Where jobs go, and in which order."""

import json

import pytest

from berth import JobSpec, Manifest
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import journal, reach, simulated

GPU = "nvidia.com/gpu"


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    nodes = [
        ("broken", {"cpu": 64}, {"case": "refusal", "best": "yes", "simulated.berth/refuses": "device-is-broken"}),
        ("healthy", {"cpu": 4}, {"case": "refusal"}),
        ("eight", {"cpu": 4, GPU: 8}, {"case": "sidecar"}),
        ("sixteen", {"cpu": 4, GPU: 16}, {"case": "sidecar"}),
        ("cheap", {"cpu": 4}, {"berth/pool": "spot"}),
        *((f"web-{number}", {"cpu": 64}, {"case": "ports"}) for number in range(3)),
    ]
    config = {
        "clusters": [simulated(folder, "sim", nodes)],
        "pools": [{"name": "main"}, {"name": "spot"}],
        "defaultPool": "main",
    }
    with Mesh(folder, config) as mesh:
        yield mesh


def submit_pods(client, case, container, count=1, labels=None, **spec):
    spec |= {"nodeSelector": {"case": case}, "containers": [{"name": "main", "image": "box", **container}]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod", "labels": labels or {}}, "spec": spec}
    return client.submit_files(Manifest(json.dumps({"apiVersion": "v1", "kind": "List", "items": [pod] * count}))).ids


def test_a_node_that_refuses_launches_costs_no_retry_and_is_passed_over(mesh):
    """The broken node scores best, and the job allows no retry."""
    client = mesh.client()
    liking = {"weight": 100, "preference": {"matchExpressions": [{"key": "best", "operator": "Exists"}]}}
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [liking]}}
    job = reach(client, *submit_pods(client, "refusal", {}, affinity=affinity), "running")
    refused, started = job.runs
    assert (refused.node, refused.end_reason, refused.message) == ("broken", "refused", "device-is-broken")
    assert started.node == "healthy"
    later = reach(client, *submit_pods(client, "refusal", {}, affinity=affinity), "running")
    assert [run.node for run in later.runs] == ["healthy"]


@pytest.mark.parametrize(("policy", "gpus"), [({"restartPolicy": "Always"}, 16), ({}, 8)])
def test_a_sidecar_counts_beside_the_main_container(mesh, policy, gpus):
    """An init container with `restartPolicy: Always` keeps running, so its request is added."""
    client = mesh.client()
    resources = {"resources": {"limits": {GPU: 8}}}
    init = [{"name": "side", "image": "box", **resources, **policy}]
    job = reach(client, *submit_pods(client, "sidecar", resources, initContainers=init), "running")
    assert job.requests[GPU] == gpus
    assert job.node == "sixteen" or gpus == 8
    assert client.clusters()[0].used[GPU] == gpus


def test_a_pool_keeps_to_its_nodes_and_freed_room_goes_by_priority_and_then_age(mesh):
    client = mesh.client()

    def submit(priority):
        return client.submit(JobSpec(["work"], requests={"cpu": 4}, pool="spot", priority=priority))

    running = reach(client, submit(1), "running").id
    low, older, newer = submit(10), submit(90), submit(90)
    wait_until(lambda: client.explain(newer).place == 2)
    assert client.explain(low).summary == (
        'no room on 8 nodes: 7 are not in the pool "spot", 1 has too little CPU free; '
        'it is number 3 of 3 in the pool "spot"'
    )
    for expected in (older, newer, low):
        client.cancel(running)
        running = reach(client, expected, "running").id
    assert journal(mesh, "sim")[-7:] == [("start", "cheap"), ("end", "cheap")] * 3 + [("start", "cheap")]


def test_jobs_of_one_batch_do_not_share_a_host_port(mesh):
    client = mesh.client()
    conflicts = client.clusters()[0].conflict_count
    *placed, waiting = submit_pods(client, "ports", {"ports": [{"containerPort": 80, "hostPort": 80}]}, count=4)
    assert {reach(client, job_id, "running").node for job_id in placed} == {"web-0", "web-1", "web-2"}
    assert client.explain(waiting).reason == "no_room"
    assert client.clusters()[0].conflict_count == conflicts


def test_rules_between_pods_hold_within_a_batch_and_a_follower_starts_when_its_leader_does(mesh):
    client = mesh.client()

    def submit(app, count, **affinity):
        term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "leader"}}}
        rules = {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]} for kind in affinity}
        return submit_pods(client, "ports", {}, count, labels={"app": app}, affinity=rules)

    (follower,) = submit("follower", 1, podAffinity=True)
    assert "3 are not near the pods that its affinity requires" in client.explain(follower).summary
    conflicts = client.clusters()[0].conflict_count
    *leaders, extra = submit("leader", 4, podAntiAffinity=True)
    assert {reach(client, job_id, "running").node for job_id in leaders} == {"web-0", "web-1", "web-2"}
    assert reach(client, follower, "running").node.startswith("web-")
    assert "3 are near a pod that its anti-affinity rules out" in client.explain(extra).summary
    assert client.clusters()[0].conflict_count == conflicts
