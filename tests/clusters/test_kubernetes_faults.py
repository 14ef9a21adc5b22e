"""Faults between an agent and a real API server, judged by the pods that the server held."""

import sys
import time
from contextlib import contextmanager, suppress

import pytest

from berth import JobSpec
from tests.support.kubernetes.api import ApiError
from tests.support.kubernetes.binding_watch import BindingWatch
from tests.support.kubernetes.fault_proxy import FaultProxy
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach

IMAGE = "localhost/box:1"
STEPS = ["creation", "binding"]
UNFINISHED = ["queued", "committing", "placed", "running"]


def mesh_config(kubeconfig):
    cluster = {"name": "lab", "connector": "kubernetes", "kubeconfig": kubeconfig, "namespace": "default"}
    return {"clusters": [cluster], "reservationSeconds": 2, "agentTimeoutSeconds": 1}


@pytest.fixture(scope="module")
def proxy(control_plane):
    with FaultProxy(control_plane) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory, control_plane, proxy):
    kubeconfig = control_plane.kubeconfig_for(control_plane.token, port=proxy.port)
    with Mesh(tmp_path_factory.mktemp("mesh"), mesh_config(kubeconfig)) as mesh:
        yield mesh


@pytest.fixture
def api(control_plane):
    return control_plane.api


@pytest.fixture
def client(module_mesh, api):
    """A client of the mesh, whose cluster is empty and has one node, `a`, with 4 CPUs."""
    client = module_mesh.client()
    api.post(NODES, ready_node("a", {"cpu": "4"}))
    wait_until(lambda: view(client) == {"a": 0} and cluster(client).ready)
    yield client
    client.cancel([job.id for job in client.list(states=UNFINISHED)])
    wait_until(lambda: not delete_pods(api) and not list(client.list(states=UNFINISHED)), interval=0.1)
    api.delete(NODES)
    wait_until(lambda: view(client) == {})


@pytest.fixture
def watch(api, client):
    with BindingWatch(api) as watch:
        yield watch


def job(cpu=1, **fields):
    return JobSpec(["true"], image=IMAGE, requests={"cpu": cpu}, **fields)


def foreign_pod(name, node, cpu):
    container = {"name": "main", "image": IMAGE, "resources": {"requests": {"cpu": str(cpu)}}}
    return {"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [container]}}


def cluster(client):
    (only,) = client.clusters()
    return only


def view(client):
    """The millicores in use on each node, as the agent has them."""
    return {node.name: node.used.get("cpu", 0) for node in client.nodes().nodes}


def pods(api):
    return {pod["metadata"]["uid"]: pod for pod in api.get(PODS)["items"]}


def delete_pods(api):
    """Do what a kubelet would, and return the pods that there were."""
    found = pods(api)
    for pod in found.values():
        with suppress(ApiError):
            api.delete(f"{PODS}/{pod['metadata']['name']}", gracePeriodSeconds=0)
    return found


def assert_started_once(api, client, watch, job_id):
    reach(client, job_id, "placed")
    wait_until(lambda: all("nodeName" in pod["spec"] for pod in pods(api).values()), interval=0.1)
    wait_until(lambda: cluster(client).ready and cluster(client).reservation_count == 0)
    ((uid, pod),) = pods(api).items()
    # Events come in order, so once the watch has seen this pod it has seen any earlier one.
    api.post(PODS, foreign_pod("last", "a", cpu=0))
    wait_until(lambda: "last" in [binding.pod for binding in watch.bindings()])
    assert [binding.pod for binding in watch.bindings()] == [pod["metadata"]["name"], "last"]
    assert "deletionTimestamp" not in pod["metadata"]
    assert [run.uid for run in client.get(job_id).runs if not run.end_time] == [uid]
    wait_until(lambda: view(client) == {"a": 1000})


@pytest.mark.parametrize("step", STEPS)
def test_an_agent_killed_before_the_reply_leaves_one_pod(module_mesh, api, proxy, client, watch, step):
    with proxy.trap(step, "reply") as trap:
        job_id = client.submit(job())
        trap.wait()
        module_mesh.kill("agent-lab")
    assert trap.status == 201
    assert_started_once(api, client, watch, job_id)


@pytest.mark.parametrize("step", STEPS)
def test_a_dead_agents_request_that_arrives_late_starts_nothing(module_mesh, api, proxy, client, watch, step):
    with proxy.trap(step, "request") as trap:
        job_id = client.submit(job())
        trap.wait()
        module_mesh.kill("agent-lab")
        reach(client, job_id, "placed")
    wait_until(lambda: trap.status)
    assert_started_once(api, client, watch, job_id)


@pytest.mark.parametrize("part", ["request", "reply"])
@pytest.mark.parametrize("step", STEPS)
def test_a_lost_message_leaves_one_pod(api, proxy, client, watch, step, part):
    with proxy.trap(step, part) as trap:
        job_id = client.submit(job())
        trap.wait()
        trap.lose()
    assert_started_once(api, client, watch, job_id)


@pytest.mark.parametrize("step", STEPS)
def test_a_reply_delayed_until_the_job_has_gone_on_without_it_leaves_one_pod(api, proxy, client, watch, step):
    with proxy.trap(step, "reply") as trap:
        job_id = client.submit(job())
        trap.wait()
        reach(client, job_id, "placed")
    assert trap.status == 201
    assert_started_once(api, client, watch, job_id)


@pytest.mark.parametrize(
    "denials",
    [
        ['pods is forbidden: User "berth-agent" cannot create resource "pods"'],
        ['pods "job" is forbidden: not yet ready to handle request'] * 3,
    ],
    ids=["roles", "admission"],
)
def test_what_a_restarted_server_denies_before_it_is_ready_fails_no_job(api, proxy, client, watch, denials):
    with proxy.trap("creation", "request") as trap:
        job_id = client.submit(job())
        trap.wait()
        proxy.denials += denials
        trap.lose()
    assert wait_until(lambda: {client.get(job_id).state} & {"placed", "failed"}) == {"placed"}
    assert not proxy.denials
    assert_started_once(api, client, watch, job_id)


def test_a_delayed_binding_does_not_start_a_job_that_reads_cancelled(proxy, client, watch):
    with proxy.trap("binding", "request") as trap:
        job_id = client.submit(job())
        trap.wait()
        client.cancel([job_id])
        reach(client, job_id, "cancelled")
    assert wait_until(lambda: trap.status) in (404, 409)
    assert watch.bindings() == []


@contextmanager
def api_server_restarting(control_plane, proxy):
    control_plane.stop_api_server()
    # The proxy keeps the agent away from the new server while the test changes things there.
    with proxy.unreachable():
        control_plane.start_api_server()
        yield


OUTAGES = {
    "410": lambda control_plane, proxy: proxy.history_expired(),
    "429": lambda control_plane, proxy: proxy.throttling(),
    "restart": api_server_restarting,
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_agent_is_stale_during_an_outage_and_then_catches_up(module_mesh, control_plane, api, proxy, client, outage):
    api.post(NODES, ready_node("leaves", {"cpu": "1"}))
    api.post(PODS, foreign_pod("leaves", "a", cpu=2))
    vanishing = client.submit(job(node_selector="kubernetes.io/hostname=a"))
    reach(client, vanishing, "placed")
    wait_until(lambda: view(client) == {"a": 3000, "leaves": 0})
    agent = module_mesh.pids()["agent-lab"]

    with OUTAGES[outage](control_plane, proxy):
        wait_until(lambda: not cluster(client).ready)
        calls_before = len(proxy.calls)
        waiting = client.submit(job(node_selector="kubernetes.io/hostname=a"))
        wait_until(lambda: client.explain(waiting).reason == "out_of_contact")
        assert "stale" in module_mesh.cli("clusters").stdout
        assert "stale" in module_mesh.cli("why", waiting).stdout
        delete_pods(api)
        api.delete(f"{NODES}/leaves")
        api.post(NODES, ready_node("comes", {"cpu": "2"}))
        api.post(PODS, foreign_pod("comes", "comes", cpu=2))
        assert (client.get(waiting).state, cluster(client).reservation_count) == ("queued", 0)
        assert ("POST", PODS) not in proxy.calls[calls_before:]

    reach(client, waiting, "placed")
    assert wait_until(lambda: client.get(vanishing).runs[0].end_reason) == "deleted"
    client.cancel([vanishing])
    wait_until(lambda: view(client) == {"a": 1000, "comes": 2000})
    assert module_mesh.pids()["agent-lab"] == agent


@pytest.mark.parametrize("departure", ["finishes", "is deleted"])
def test_a_pod_that_another_placed_holds_room_until_it_departs(api, client, departure):
    api.post(PODS, foreign_pod("theirs", "a", cpu=3))
    wait_until(lambda: view(client) == {"a": 3000})
    job_id = client.submit(job(cpu=2))
    wait_until(lambda: client.explain(job_id).reason == "no_room")
    assert len(pods(api)) == 1
    if departure == "finishes":
        api.patch(f"{PODS}/theirs/status", {"status": {"phase": "Succeeded"}})
    else:
        delete_pods(api)
    assert reach(client, job_id, "placed").node == "a"


def test_a_deleted_node_ends_its_run_as_node_lost(api, client):
    job_id = client.submit(job())
    reach(client, job_id, "placed")
    api.delete(f"{NODES}/a")
    assert wait_until(lambda: client.get(job_id).runs[0].end_reason) == "node_lost"


CREDENTIAL_PLUGIN = """
import json, pathlib, sys
token, expiry = pathlib.Path(sys.argv[1]).read_text().split()
status = {"token": token, "expirationTimestamp": expiry}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


def issue_token(api, file, account, claimed_seconds):
    """Make an account with every right, and give its token to the credential plugin."""
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    api.post(accounts, {"metadata": {"name": account}})
    grant = {
        "metadata": {"name": account},
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": "default"}],
    }
    api.post("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", grant)
    token = api.post(f"{accounts}/{account}/token", {"spec": {}})["status"]["token"]
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + claimed_seconds))
    file.with_suffix(".new").write_text(f"{token} {expiry}")
    file.with_suffix(".new").rename(file)
    return token


def test_an_exec_plugins_token_is_renewed_when_it_expires_or_is_refused(tmp_path, control_plane, api, make_mesh):
    file = tmp_path / "credential"
    plugin = {"command": sys.executable, "args": ["-c", CREDENTIAL_PLUGIN, str(file)], "interactiveMode": "Never"}
    user = {"exec": plugin | {"apiVersion": "client.authentication.k8s.io/v1"}}
    first = issue_token(api, file, "first", claimed_seconds=2)
    api.post(NODES, ready_node("b", {"cpu": "1000"}))
    with FaultProxy(control_plane) as proxy:
        mesh = make_mesh(mesh_config(control_plane.kubeconfig_for(user=user, port=proxy.port)))
        client = mesh.client()

        def place_a_job():
            return reach(client, client.submit(job()), "placed")

        assert place_a_job()
        assert proxy.tokens == {first}
        second = issue_token(api, file, "second", claimed_seconds=3600)
        wait_until(lambda: place_a_job() and second in proxy.tokens, interval=0.5)
        third = issue_token(api, file, "third", claimed_seconds=3600)
        proxy.revoked_tokens.add(second)
        assert place_a_job()
        assert third in proxy.tokens
        mesh.down()
    delete_pods(api)
    api.delete(NODES)
