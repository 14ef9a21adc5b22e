"""Gangs and single jobs that share a batch, and the inert pods that the watch leaves out, on a real API server."""

import json

import pytest

import berth
from berth_connectors.interface import GangPlace, RefusalKind
from berth_core.model import Phase
from tests.support.connector_contract import SMALL, until, with_open_driver
from tests.support.gang_jobs import members_of
from tests.support.kubernetes.api import ApiError
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes_agent import KubernetesDriver
from tests.support.mesh import wait_until
from tests.support.simulated import reach


@pytest.fixture(scope="module")
def api(control_plane):
    control_plane.api.post(NODES, ready_node("a", {"cpu": "4"}))
    return control_plane.api


@pytest.fixture
def driver(control_plane, api, tmp_path):
    driver = KubernetesDriver(control_plane, control_plane.kubeconfig, tmp_path)
    yield driver
    driver.remove_pods()


def pod(name, gang=None, **spec):
    annotations = {"berth/gang": gang, "berth/gang-size": "2"} if gang else {}
    container = {"name": "main", "image": "box", "resources": {"requests": {"cpu": "100m"}}}
    spec = {"containers": [container], "restartPolicy": "Never", **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "annotations": annotations}, "spec": spec}


def test_a_refused_gang_leaves_no_pod_and_the_rest_of_its_batch_starts(control_plane, api, make_mesh):
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": control_plane.kubeconfig, "namespace": "default"}
    client = make_mesh({"clusters": [lab]}).client()
    wait_until(lambda: [(each.ready, each.node_count) for each in client.clusters()] == [(True, 1)])
    pods = [pod("red0", "red"), pod("red1", "red"), pod("lone0")]
    pods += [pod("bad0", "bad"), pod("bad1", "bad", runtimeClassName="absent")]
    pods += [pod("blue0", "blue"), pod("blue1", "blue"), pod("lone1")]
    ids = client.submit_files(*(berth.Manifest(json.dumps(each)) for each in pods)).ids
    (bad,) = [job_id for job_id in ids if client.get(job_id).name == "bad"]

    assert 'RuntimeClass "absent" not found' in reach(client, bad, "failed").message
    assert [job.runs for job in members_of(client, bad)] == [(), ()]
    wait_until(lambda: [each["spec"].get("nodeName") for each in api.get(PODS)["items"]] == ["a"] * 6)
    wait_until(lambda: [node.used["cpu"] for node in client.nodes().nodes] == [600])
    marks = {each["metadata"]["name"].split("-")[0]: each["metadata"]["annotations"] for each in api.get(PODS)["items"]}
    ranks = {name: each.get("run.berth/gang-rank") for name, each in marks.items()}
    assert ranks == {"red0": "0", "red1": "1", "blue0": "0", "blue1": "1", "lone0": None, "lone1": None}
    # A pod's name ends with what is unique to the request that reserved it.
    assert len({each["run.berth/pod-name"].rpartition("-")[2] for each in marks.values()}) == 1

    # As a kubelet would. Each gang is then told the address of its own rank 0.
    waiting = {"name": "main", "state": {"waiting": {"reason": "CreateContainerConfigError"}}}
    addresses = {"red0": "127.0.1.1", "red1": "127.0.1.2", "blue0": "127.0.2.1", "blue1": "127.0.2.2"}
    for name, address in addresses.items():
        status = {"podIP": address, "podIPs": [{"ip": address}], "containerStatuses": [waiting]}
        api.patch(f"{PODS}/{marks[name]['run.berth/pod-name']}/status", {"status": status})
    for name in addresses:
        path = f"/api/v1/namespaces/default/configmaps/{marks[name]['run.berth/gang']}"
        wait_until(lambda path=path: api.has(path))
        assert api.get(path)["data"]["MASTER_ADDR"] == addresses[f"{name[:-1]}0"]


def limit_pods(api, namespace, count):
    """Do what the controller of quotas would, and wait until admission knows."""
    space = f"/api/v1/namespaces/{namespace}"
    status = {"hard": {"pods": "3"}, "used": {"pods": str(3 - count)}}
    api.patch(f"{space}/resourcequotas/few/status", {"status": status})

    def answer():
        try:
            api.post(f"{space}/pods", pod("probe"), dryRun="All")
        except ApiError as error:
            return error.text
        return "admitted"

    wait_until(lambda: ("admitted" if count else "exceeded quota") in answer())


@with_open_driver
async def test_gangs_do_not_split_a_quota_that_would_hold_one_of_them(driver, api):
    api.post("/api/v1/namespaces", {"metadata": {"name": "short"}})
    api.post("/api/v1/namespaces/short/resourcequotas", {"metadata": {"name": "few"}, "spec": {"hard": {"pods": "3"}}})
    driver.settings["namespace"] = "short"
    await driver.restart()
    shape = driver.connector.admit(SMALL)
    limit_pods(api, "short", 0)
    assert (await driver.create(driver.pod(), shape=shape)).kind is RefusalKind.WAIT

    limit_pods(api, "short", 3)
    places = [GangPlace(gang_id, rank, 3) for gang_id in range(101, 113) for rank in range(3)]
    launches = [driver.launch(driver.pod(), shape)._replace(gang=place) for place in places]
    results = await driver.connector.create(launches)
    assert [isinstance(each, str) for each in results] == [True] * 3 + [False] * 33


@with_open_driver
async def test_an_inert_pod_that_turns_up_late_is_found_and_one_that_is_deleted_never_starts(driver, api):
    uid = await driver.create(driver.pod())
    first = driver.pods()[uid]
    api.delete(f"{PODS}/{first['metadata']['name']}")
    assert await driver.phases("start", uid) == [Phase.GONE]

    metadata = {field: first["metadata"][field] for field in ("name", "labels", "annotations")}
    late = api.post(PODS, {"metadata": metadata, "spec": first["spec"]})["metadata"]["uid"]
    assert (await until(lambda: driver.found.get(late))).status.phase is Phase.INERT
    assert (await driver.phases("abort", late), driver.pods()) == ([Phase.GONE], {})
