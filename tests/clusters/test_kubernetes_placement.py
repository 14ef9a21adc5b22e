"""Volumes, nominated nodes and node autoscalers, under the real kube-scheduler."""

import json

import pytest

from berth import GroupSpec, JobSpec
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes_agent import RBAC, agent_kubeconfig
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach

VOLUMES = "/api/v1/persistentvolumes"
ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
KARPENTER, AUTOSCALER = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"


@pytest.fixture(scope="module")
def api(control_plane):
    control_plane.start_scheduler()
    # Berth packs, so left to itself it takes the small nodes before the one that reaches the volume.
    for name, cpu in {"a": "2", "b": "2", "c": "2", "near": "8"}.items():
        control_plane.api.post(NODES, ready_node(name, {"cpu": cpu}, {"present": "yes"}))
    return control_plane.api


@pytest.fixture(scope="module")
def mesh(tmp_path_factory, control_plane, api):
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": agent_kubeconfig(control_plane)}
    lab["workerGroups"] = [{"name": "big", "cpu": 32, "memory": "64Gi", "labels": {"size": "big"}, "max": 3}]
    with Mesh(tmp_path_factory.mktemp("mesh"), {"clusters": [lab | {"schedulingDeadlineSeconds": 3}]}) as mesh:
        wait_until(lambda: len(mesh.client().nodes().nodes) == 4)
        yield mesh


@pytest.fixture
def client(mesh, api):
    client = mesh.client()
    yield client
    unfinished = ["queued", "committing", "placed", "running"]
    client.cancel([job.id for job in client.list(states=unfinished)])
    wait_until(lambda: not api.delete(PODS, gracePeriodSeconds=0)["items"] and not list(client.list(states=unfinished)))


def pod(name, cpu, **spec):
    container = {"name": "main", "image": "box", "resources": {"requests": {"cpu": str(cpu)}}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": [container], **spec}}


def bind_volume(api, claim, node):
    """Do what the controller of volumes would."""
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
    volume = common | {"capacity": {"storage": "1Gi"}, "local": {"path": "/data"}}
    volume |= {"claimRef": {"namespace": "default", "name": claim}}
    volume |= {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
    api.post(VOLUMES, {"metadata": {"name": claim}, "spec": volume})
    api.patch(f"{VOLUMES}/{claim}/status", {"status": {"phase": "Bound"}})
    metadata = {"name": claim, "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    spec = common | {"volumeName": claim, "resources": {"requests": {"storage": "1Gi"}}}
    api.post("/api/v1/namespaces/default/persistentvolumeclaims", {"metadata": metadata, "spec": spec})


def submit_with_claim(mesh, tmp_path, claim, cpu):
    manifest = pod(
        "reader",
        cpu,
        nodeSelector={"present": "yes"},
        volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
    )
    (tmp_path / "pod.json").write_text(json.dumps(manifest))
    mesh.cli("submit", str(tmp_path / "pod.json"))
    return str(max(int(job.id) for job in mesh.client().list()))


def bound_nodes(api):
    return [each["spec"]["nodeName"] for each in api.get(PODS)["items"] if "nodeName" in each["spec"]]


def test_room_for_which_the_clusters_scheduler_has_preempted_counts_as_taken(api, client):
    def used():
        return next(node.used.get("cpu", 0) for node in client.nodes().nodes if node.name == "near")

    api.post("/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "high"}, "value": 1000})
    api.post(PODS, pod("victim", 3, nodeName="near"))
    wait_until(lambda: used() == 3000)
    api.post(PODS, pod("urgent", 6, priorityClassName="high"))
    wait_until(lambda: api.get(f"{PODS}/urgent")["status"].get("nominatedNodeName") == "near")
    wait_until(lambda: used() == 9000)

    job_id = client.submit(
        JobSpec(["true"], image="box", requests={"cpu": 4}, node_selector="kubernetes.io/hostname=near")
    )
    wait_until(lambda: client.explain(job_id).reason == "no_room")
    api.delete(f"{PODS}/urgent")
    assert reach(client, job_id, "placed").node == "near"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ["true", "false"]),
        ({"movable": True}, [None, None]),
        ({"annotations": {"berth/at-most-once": "true"}}, ["true", "false"]),
        ({"annotations": {KARPENTER: "30m"}}, ["30m", "false"]),
    ],
)
def test_node_autoscalers_are_told_to_spare_a_job_that_is_not_movable(api, client, fields, expected):
    reach(client, client.submit(JobSpec(["true"], image="box", **fields)), "placed")
    (created,) = api.get(PODS)["items"]
    assert [created["metadata"]["annotations"].get(key) for key in (KARPENTER, AUTOSCALER)] == expected


def test_a_job_goes_straight_to_the_one_node_that_reaches_its_volume(mesh, api, client, tmp_path):
    bind_volume(api, "data", "near")
    api.post(PODS, pod("filler", 8, nodeName="near"))
    wait_until(lambda: any(node.used.get("cpu") for node in client.nodes().nodes))
    job_id = submit_with_claim(mesh, tmp_path, "data", 2)
    wait_until(lambda: 'cannot reach the volume of the claim "data"' in mesh.cli("why", job_id).stdout)
    api.delete(f"{PODS}/filler", gracePeriodSeconds=0)
    wait_until(lambda: bound_nodes(api) == ["near"])
    assert {run.node for run in client.get(job_id).runs} == {"near"}


def test_an_estimate_counts_foreign_pods_and_is_withheld_where_a_node_may_come(api, client):
    def job(cpu, **fields):
        return client.submit(JobSpec(["true"], image="box", requests={"cpu": cpu}, node_selector="present", **fields))

    api.post(PODS, pod("theirs", 2, nodeName="near"))
    wait_until(lambda: any(node.used.get("cpu") for node in client.nodes().nodes))
    placed = reach(client, job(6, time_limit_seconds=570), "placed")
    gang, too_large, single = job(3, group=GroupSpec(2, gang=True)), job(4, group=GroupSpec(2, gang=True)), job(7)
    start = wait_until(lambda: client.explain(gang).estimated_start_time)
    assert (start - placed.submit_time).total_seconds() >= 600
    wait_until(lambda: "the open nodes could not hold it" in client.explain(too_large).estimate_note)
    wait_until(lambda: 'may add a node for it to the cluster "lab"' in client.explain(single).estimate_note)


def test_an_agent_that_may_not_read_volumes_tries_no_node_twice(mesh, api, client, tmp_path):
    bind_volume(api, "unseen", "near")
    rules = [
        rule for rule in api.get(f"{ROLES}/berth-agent-view")["rules"] if rule["resources"] != ["persistentvolumes"]
    ]
    api.patch(f"{ROLES}/berth-agent-view", {"rules": rules})
    mesh.kill("agent-lab")
    job_id = submit_with_claim(mesh, tmp_path, "unseen", 2)
    wait_until(lambda: bound_nodes(api) == ["near"], timeout=90, interval=0.2)
    tried = [run.node for run in client.get(job_id).runs]
    assert len(tried) == len(set(tried))
    assert "may not list persistentvolumes" in mesh.cli("doctor", check=False).stdout


def test_under_karpenter_a_cordoned_node_is_named_by_a_label_that_it_accepts(mesh, control_plane, api, client):
    def keys_of_a_waiting_pod(cpu):
        job_id = client.submit(JobSpec(["true"], image="box", requests={"cpu": cpu}))
        wait_until(lambda: client.get(job_id).runs)
        (waiting,) = wait_until(
            lambda: [
                each
                for each in api.get(PODS)["items"]
                if each["metadata"]["annotations"]["run.berth/job-id"] == job_id
                and [one.get("reason") for one in each["status"].get("conditions", ())] == ["Unschedulable"]
            ]
        )
        (required,) = waiting["spec"]["affinity"]["nodeAffinity"].values()
        assert not any("matchFields" in term for term in required["nodeSelectorTerms"])
        client.cancel([job_id])
        return {each["key"] for term in required["nodeSelectorTerms"] for each in term["matchExpressions"]}

    api.post(NODES, ready_node("closed", {"cpu": "32"}, {"karpenter.sh/nodepool": "default"}))
    wait_until(lambda: len(client.nodes().nodes) == 5)
    mesh.cli("nodes", "cordon", "closed", "--cluster", "lab")
    wait_until(lambda: any(node.cordoned for node in client.nodes().nodes))
    assert keys_of_a_waiting_pod(16) == {"berth/pool", "kubernetes.io/hostname"}
    assert "karpenter.yaml" in mesh.cli("doctor", check=False).stdout
    control_plane.kubectl("apply", "-f", RBAC.with_name("karpenter.yaml"))
    assert keys_of_a_waiting_pod(17) == {"berth/pool", "run.berth/node-id"}
