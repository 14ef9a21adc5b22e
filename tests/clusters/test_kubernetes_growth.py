"""Jobs that wait for a cluster to grow, under the real kube-scheduler. The test plays the autoscaler."""

import json

import pytest

from berth import JobSpec
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach, simulated

GROUPS = [
    {"name": "big", "cpu": 8, "memory": "64Gi", "labels": {"size": "big"}, "max": 1},
    {"name": "gpu", "cpu": 8, "memory": "64Gi", "labels": {"size": "gpu"}, "taints": ["gpu:NoSchedule"], "max": 1},
]


@pytest.fixture(scope="module")
def mesh(tmp_path_factory, control_plane):
    control_plane.start_scheduler()
    folder = tmp_path_factory.mktemp("mesh")
    common = {"connector": "kubernetes", "kubeconfig": control_plane.kubeconfig, "namespace": "default"}
    # Two views of one API server. No node ever comes for the second.
    lab = common | {"name": "lab", "labels": {"for": "growth"}, "workerGroups": GROUPS}
    dry = common | {"name": "dry", "labels": {"for": "waiting"}, "schedulingDeadlineSeconds": 2}
    dry["workerGroups"] = [{"name": "none", "cpu": 32, "memory": "64Gi", "labels": {"size": "none"}, "max": 3}]
    spare = simulated(folder, "spare", [("s", {"cpu": 16})], labels={"for": "waiting", "has": "room"})
    with Mesh(folder, {"clusters": [lab, dry, spare]}) as mesh:
        wait_until(lambda: [each.ready for each in mesh.client().clusters()] == [True] * 3)
        # That is Submit's view. To the Sampler, a cluster that it has not yet reached has no room.
        probe = JobSpec(["true"], cluster_selector="has=room", annotations={"simulated.berth/duration": "0"})
        reach(mesh.client(), mesh.client().submit(probe), "succeeded")
        yield mesh


def submit(client, cpu, purpose):
    annotations = {"simulated.berth/duration": "600"}
    spec = JobSpec(
        ["true"], image="box", requests={"cpu": cpu}, cluster_selector=f"for={purpose}", annotations=annotations
    )
    return client.submit(spec)


def pod_of(api, job_id):
    pods = [pod for pod in api.get(PODS)["items"] if pod["metadata"]["annotations"]["run.berth/job-id"] == job_id]
    return pods[0] if pods else None


def is_unschedulable(pod):
    """What a cluster autoscaler looks for."""
    conditions = {(each["type"], each["status"], each.get("reason")) for each in pod["status"].get("conditions", ())}
    return "nodeName" not in pod["spec"] and ("PodScheduled", "False", "Unschedulable") in conditions


def test_a_real_node_comes_first_and_a_withdrawn_job_runs_elsewhere(mesh, control_plane):
    client, api = mesh.client(), control_plane.api
    first = submit(client, 16, "waiting")
    assert [run.cluster for run in reach(client, first, "running").runs] == ["spare"]
    assert not api.get(PODS)["items"]

    second = submit(client, 16, "waiting")
    wait_until(lambda: (job := client.get(second)).runs and job.state == "queued")
    assert not api.get(PODS)["items"]
    assert "no node came for it in 2 s" in mesh.cli("why", second).stdout
    smaller = submit(client, 12, "waiting")
    assert "no room" in mesh.cli("why", smaller).stdout
    assert not client.get(smaller).runs
    client.cancel([smaller, first])

    runs = reach(client, second, "running").runs
    assert [(run.cluster, run.end_reason) for run in runs] == [("dry", "not_bound"), ("spare", None)]
    assert 'waited for the cluster "dry" to grow' in mesh.cli("why", second).stdout
    client.cancel([second])


def test_a_job_is_bound_to_the_node_that_comes(mesh, control_plane):
    client, api = mesh.client(), control_plane.api
    # The cluster's scheduler would be glad to use either of these.
    api.post(NODES, ready_node("other-pool", {"cpu": "8"}, {"berth/pool": "other"}))
    api.post(NODES, ready_node("closed", {"cpu": "8"}))
    wait_until(lambda: len(client.nodes().nodes) == 5)
    mesh.cli("nodes", "cordon", "closed", "--cluster", "lab")
    wait_until(lambda: any(node.cordoned for node in client.nodes().nodes))

    first = submit(client, 5, "growth")
    reach(client, first, "placed")
    wait_until(lambda: is_unschedulable(pod_of(api, first)))
    affinity = json.dumps(pod_of(api, first)["spec"]["affinity"])
    assert '"kubernetes.io/hostname", "operator": "NotIn", "values": ["closed"]' in affinity
    assert "matchFields" not in affinity
    assert 'waits for the cluster "lab" to add one' in mesh.cli("why", first).stdout
    assert "waiting for the cluster to add a node" in mesh.cli("get", first).stdout
    assert {node.name for node in client.nodes().nodes} == {"other-pool", "closed", "s"}
    lab = next(each for each in client.clusters() if each.name == "lab")
    assert (lab.capacity["cpu"], lab.used["cpu"]) == (16_000, 5000)

    mesh.kill("agent-lab")
    second, third = submit(client, 5, "growth"), submit(client, 3, "growth")
    reach(client, third, "placed")
    assert not client.get(second).runs  # One group is spoken for, and it does not tolerate the other.

    api.post(NODES, ready_node("fresh", {"cpu": "8"}, {"size": "big"}))
    for job_id in (first, third):
        wait_until(lambda job_id=job_id: client.get(job_id).node == "fresh")
        assert pod_of(api, job_id)["spec"]["nodeName"] == "fresh"
        assert len(client.get(job_id).runs) == 1
    assert not client.get(second).runs
    used = {(node.cluster, node.name): node.used.get("cpu") for node in client.nodes().nodes}
    assert used["lab", "fresh"] == 8000

    client.cancel([first, second, third])
    wait_until(lambda: all(pod["metadata"].get("deletionTimestamp") for pod in api.get(PODS)["items"]))
    api.delete(PODS, gracePeriodSeconds=0)
