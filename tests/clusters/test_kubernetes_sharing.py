"""Gangs, preemption and pools from a client to a real kubelet, with no more rights than Berth's own manifest grants."""

import json

import pytest

import berth
from tests.support.doctor import Report
from tests.support.gang_jobs import log_of, members_of, submit_gang
from tests.support.kubernetes_agent import agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until
from tests.support.users import client_with, make_token

MEMBER = """
if [ $BERTH_RANK = 0 ]; then
  nc -ll -p $MASTER_PORT -e sh -c 'read rank; echo welcome $rank; touch /tmp/heard-$rank' &
  until [ -e /tmp/heard-1 -a -e /tmp/heard-2 ]; do sleep 0.1; done
  echo heard all of $BERTH_GANG_SIZE
else
  until echo $BERTH_RANK | nc ${BERTH_GANG_ADDRESS%:*} ${BERTH_GANG_ADDRESS#*:} 2>/dev/null; do sleep 0.1; done
fi
"""
POLITE = "trap 'sleep 1; echo saved; exit 0' TERM; echo working; sleep 300 & wait"


@pytest.fixture(scope="module")
def mesh(real_cluster, tmp_path_factory):
    kubeconfig = agent_kubeconfig(real_cluster)
    make_namespace(real_cluster, "sharing")
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": kubeconfig, "namespace": "sharing"}
    pools = [{"name": "main", "preemption": {"intervalSeconds": 0.5}}, {"name": "spare"}]
    config = {"clusters": [lab], "pools": pools, "defaultPool": "main"}
    with Mesh(tmp_path_factory.mktemp("mesh"), config) as mesh:
        yield mesh
        mesh.cancel_all()


def container(script, millicores=10):
    resources = {"requests": {"cpu": f"{millicores}m"}}
    return {"name": "main", "image": "localhost/box:1", "command": ["sh", "-c", script], "resources": resources}


def submit_pod(client, main):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lone"}, "spec": {"containers": [main]}}
    return client.submit_files(berth.Manifest(json.dumps(pod))).ids[0]


def the_node(client):
    return wait_until(lambda: client.nodes().nodes)[0]


def test_a_gang_connects_to_its_rank_0(mesh):
    client = mesh.client()
    gang = submit_gang(client, 3, container(MEMBER))
    assert client.wait(gang, timeout=90).state == "succeeded"
    logs = [log_of(client, job.id) for job in members_of(client, gang)]
    assert logs == ["heard all of 3\n", "welcome 1\n", "welcome 2\n"]


def test_a_preempted_gang_gets_its_grace_period_and_runs_again_at_no_cost(mesh):
    client = mesh.client()
    third = the_node(client).capacity["cpu"] // 3
    mesh.cli("share", "set", "hog", "cpu=100m", "--reason", "a small team")
    with client_with(mesh, make_token(mesh, "hog")) as hog:
        gang = submit_gang(hog, 2, container(POLITE, third))

    def all_work(times):
        return [log_of(client, job.id).count("working") for job in members_of(client, gang)] == [times] * 2

    wait_until(lambda: all_work(1), interval=0.2)
    urgent = client.wait(submit_pod(client, container("true", 2 * third)), timeout=90)
    assert urgent.state == "succeeded"
    wait_until(lambda: all_work(2), interval=0.2)
    for job in members_of(client, gang):
        assert [(run.end_reason, run.exit_code) for run in job.runs] == [("preempted", 0), (None, None)]
        assert log_of(client, job.id).split() == ["working", "saved", "working"]
    client.cancel(gang)
    assert client.wait(gang, timeout=60).state == "cancelled"


def test_a_node_changes_pool_with_its_label(mesh, real_cluster):
    client, path = mesh.client(), f"/api/v1/nodes/{real_cluster.node}"
    assert the_node(client).pool == "main"
    job_id = client.submit(
        berth.JobSpec(image="localhost/box:1", command=["true"], pool="spare", requests={"cpu": "10m"})
    )
    wait_until(lambda: client.explain(job_id).reason)
    assert client.get(job_id).state == "queued"
    real_cluster.api.patch(path, {"metadata": {"labels": {"berth/pool": "spare"}}})
    try:
        assert (client.wait(job_id, timeout=60).state, the_node(client).pool) == ("succeeded", "spare")
    finally:
        real_cluster.api.patch(path, {"metadata": {"labels": {"berth/pool": None}}})


def test_doctor_names_the_rights_that_the_agent_lacks(mesh, real_cluster):
    assert Report.of_command(mesh).one("ok", "rights", "agent lab")
    path = "/apis/rbac.authorization.k8s.io/v1/namespaces/sharing/rolebindings"
    binding = real_cluster.api.get(f"{path}/berth-agent-jobs")
    real_cluster.api.delete(f"{path}/berth-agent-jobs")
    try:
        (lacking,) = wait_until(lambda: Report.of_command(mesh).all("fault", "rights"))
    finally:
        real_cluster.api.post(path, binding | {"metadata": {"name": "berth-agent-jobs"}})
    assert "may not create pods, get pods, delete pods" in lacking
    assert 'in namespace "sharing"' in lacking
