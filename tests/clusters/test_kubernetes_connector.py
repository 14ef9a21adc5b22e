"""What the connector makes of an API server's objects and answers. The tests play the kubelet."""

import json
import secrets
import shutil
import sys

import pytest
import uvloop

from berth_connectors.interface import RefusalKind
from berth_core.errors import InputError
from berth_core.model import EndReason, NodeTerm, Phase, Requirement, Rules, Shape, Taint
from tests.support.connector_contract import SMALL, until, with_open_driver
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes_agent import KubernetesDriver


class KubeletlessDriver(KubernetesDriver):
    async def clean_up(self):
        await self.close()

    def path(self, uid):
        return f"{PODS}/{self.pods()[uid]['metadata']['name']}"


@pytest.fixture(scope="module")
def api(control_plane):
    control_plane.api.post(NODES, ready_node("a", {"cpu": "4"}))
    return control_plane.api


@pytest.fixture
def driver(control_plane, api, tmp_path):
    driver = KubeletlessDriver(control_plane, control_plane.kubeconfig, tmp_path)
    yield driver
    driver.remove_pods()


def ended(exit_code, reason):
    status = {"name": "main", "state": {"terminated": {"exitCode": exit_code, "reason": reason}}}
    return {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [status]}


@with_open_driver
async def test_nodes_namespaces_and_foreign_pods_are_followed(driver, api):
    api.post("/api/v1/namespaces", {"metadata": {"name": "blue", "labels": {"colour": "blue"}}})
    spec = {"unschedulable": True, "taints": [{"key": "k", "effect": "NoSchedule"}]}
    api.post(NODES, ready_node("b", {"cpu": "1500m"}) | {"spec": spec})
    node = await until(lambda: driver.nodes.get("b"))
    assert (node.capacity["cpu"], node.cordoned, node.taints) == (1500, True, (Taint("k", "", "NoSchedule"),))
    api.patch(f"{NODES}/b/status", {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}})
    await until(lambda: driver.nodes["b"].trouble == "are not ready")
    await until(lambda: driver.namespaces.get("blue", {}).get("colour") == "blue")

    uid = api.post(PODS, driver.pod(nodeName="b") | {"metadata": {"name": "foreign"}})["metadata"]["uid"]
    resident = await until(lambda: driver.residents.get(uid))
    assert (resident.node, resident.shape.requests) == ("b", SMALL.requests)
    api.patch(f"{PODS}/foreign/status", {"status": {"phase": "Succeeded"}})
    api.delete(f"{NODES}/b")
    await until(lambda: uid not in driver.residents and "b" not in driver.nodes)


@with_open_driver
async def test_users_go_only_where_they_are_mapped(driver):
    def admit(user, namespace=""):
        return driver.connector.admit(Shape(SMALL.requests, Rules(user=user, namespace=namespace)))

    assert admit("speech").rules.namespace == "default"
    driver.settings |= {"namespace": None, "users": {"vision": {"namespace": "lab"}}}
    await driver.restart()
    assert admit("vision").rules.namespace == admit("vision", "lab").rules.namespace == "lab"
    assert "is not mapped" in admit("speech")
    assert 'names the namespace "default"' in admit("vision", "default")


@with_open_driver
async def test_a_pod_that_admission_enlarges_is_placed_again_at_its_true_size(driver, api):
    api.post("/apis/node.k8s.io/v1/runtimeclasses", {
        "metadata": {"name": "heavy"},
        "handler": "heavy",
        "overhead": {"podFixed": {"cpu": "1"}},
        "scheduling": {"nodeSelector": {"sandbox": "yes"}},
    })  # fmt: skip
    pod = driver.pod(runtimeClassName="heavy")
    refusal = await driver.create(pod, shape=driver.connector.admit(SMALL))
    assert (refusal.kind, driver.pods()) == (RefusalKind.CONFLICT, {})
    learnt = driver.connector.admit(SMALL)
    assert (dict(learnt.requests)["cpu"], learnt.rules.node_selector[0].key) == (1010, "sandbox")
    assert await driver.create(pod, shape=learnt) in driver.pods()


@with_open_driver
async def test_a_null_field_counts_as_absent(driver):
    pod = driver.pod(restartPolicy=None, initContainers=None, volumes=[{"name": "scratch", "emptyDir": None}])
    pod["spec"]["containers"][0] |= {"restartPolicy": None, "env": None}
    uid = await driver.create(pod)
    assert driver.pods()[uid]["spec"]["restartPolicy"] == "Never"


@with_open_driver
async def test_marks_cannot_be_forged_and_a_copy_is_not_adopted(driver, api):
    marks = {"labels": {"run.berth/cluster": "other"}, "annotations": {"run.berth/job-id": "999"}}
    uid = await driver.create(driver.pod() | {"metadata": marks})
    metadata = driver.pods()[uid]["metadata"]
    copy = {"name": "copy", "labels": metadata["labels"], "annotations": metadata["annotations"]}
    copy_uid = api.post(PODS, driver.pod(nodeName="a") | {"metadata": copy})["metadata"]["uid"]
    await driver.close()
    shutil.rmtree(driver.state_dir)
    driver.state_dir.mkdir()
    await driver.open()
    assert [(run.uid, run.job_id) for run in driver.found.values()] == [(uid, 1)]
    assert copy_uid in driver.residents


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (ended(137, "OOMKilled"), EndReason.OUT_OF_MEMORY),
        ({"phase": "Failed", "reason": "OutOfcpu"}, EndReason.REFUSED),
        ({"phase": "Failed", "reason": "Evicted"}, EndReason.REFUSED),
        (ended(137, "Error") | {"reason": "Evicted"}, EndReason.EVICTED),
        (ended(143, "Error") | {"reason": "Terminated"}, EndReason.NODE_LOST),
    ],
)
@with_open_driver
async def test_each_ending_has_its_reason(driver, api, status, reason):
    uid = await driver.run(driver.pod())
    api.patch(f"{driver.path(uid)}/status", {"status": status})
    assert (await driver.reach(uid)).reason is reason


@with_open_driver
async def test_a_result_outlives_its_pod_and_the_agent(driver, api):
    uid = await driver.run(driver.pod())
    api.patch(f"{driver.path(uid)}/status", {"status": ended(0, "Completed")})
    result = await driver.reach(uid)
    api.delete(driver.path(uid))
    await driver.restart()
    assert (result.reason, driver.found[uid].status) == (EndReason.COMPLETED, result)


@with_open_driver
async def test_a_pod_with_a_claim_is_pinned_released_and_given_a_deadline(driver):
    driver.settings["schedulingDeadlineSeconds"] = 0.5
    await driver.restart()
    uid = await driver.create(driver.pod(volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]))
    assert driver.pods()[uid]["spec"]["schedulingGates"]
    assert await driver.phases("start", uid) == [Phase.PLACED]
    spec = driver.pods()[uid]["spec"]
    assert not {"schedulingGates", "nodeName"} & spec.keys()
    assert '{"key": "metadata.name", "operator": "In", "values": ["a"]}' in json.dumps(spec["affinity"])
    assert await driver.phases("abort", uid) == [Phase.PLACED]
    assert ((await driver.reach(uid)).reason, driver.pods()) == (EndReason.NOT_BOUND, {})


@with_open_driver
async def test_a_binding_beats_a_withdrawal_that_has_not_seen_it(driver, api):
    launch = driver.launch(driver.pod(), node="(new big #1)")
    terms = (NodeTerm((Requirement("berth/pool", "DoesNotExist"),)),)
    (uid,) = await driver.connector.create([launch._replace(node_terms=terms)])
    assert await driver.phases("start", uid) == [Phase.PLACED]
    run = driver.connector._tracker.runs[uid]
    await until(lambda: not run.pod.is_gated)

    # This call blocks the loop, so the watch cannot tell of the binding before the withdrawal is sent.
    api.post(f"{driver.path(uid)}/binding", {"metadata": {"name": run.pod.metadata.name}, "target": {"name": "a"}})
    await driver.connector._deadlines._end(run, unbound=True)
    await driver.connector._deadlines._end(run, unbound=True)  # And this one fell due before the binding was seen.
    assert "deletionTimestamp" not in driver.pods()[uid]["metadata"]
    api.patch(f"{driver.path(uid)}/status", {"status": ended(0, "Completed")})
    status = await driver.reach(uid)
    assert (status.reason, status.node) == (EndReason.COMPLETED, "a")


@with_open_driver
async def test_a_removed_node_ends_its_runs(driver, api):
    api.post(NODES, ready_node("doomed", {"cpu": "1"}))
    uid = await driver.run(driver.pod(), node="doomed")
    api.delete(f"{NODES}/doomed")
    assert ((await driver.reach(uid)).reason, driver.pods()) == (EndReason.NODE_LOST, {})


@with_open_driver
async def test_an_exec_plugin_is_run_again_when_its_token_is_refused(driver, control_plane, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(
        "import json, pathlib\n"
        f"used = pathlib.Path({str(tmp_path / 'used')!r})\n"
        f"token = {control_plane.token!r} if used.exists() else 'expired'\n"
        "used.touch()\n"
        "reply = {'apiVersion': 'client.authentication.k8s.io/v1', 'kind': 'ExecCredential'}\n"
        "print(json.dumps(reply | {'status': {'token': token}}))\n"
    )
    entry = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": [str(plugin)]}
    driver.settings["kubeconfig"] = control_plane.kubeconfig_for(user={"exec": entry})
    await driver.restart()
    assert "a" in driver.nodes


@with_open_driver
async def test_an_agent_that_starts_while_the_server_is_down_is_stale_until_it_is_back(driver, control_plane):
    uid, store_id = await driver.create(driver.pod()), driver.connector.store_id
    control_plane.stop_api_server()
    try:
        await driver.restart()
        assert driver.connector.store_id == store_id
        assert "cannot be reached" in driver.staleness
        with pytest.raises(Exception, match="cannot be reached"):
            await driver.call("start", uid)
    finally:
        control_plane.start_api_server()
    await until(lambda: not driver.staleness)
    assert await driver.phases("start", uid) == [Phase.PLACED]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("absent", "there is no kubeconfig"),
        ("not YAML", "it is not YAML"),
        ("no user section", "lacks a part"),
        ("context", "one of: test"),
        ("token", "does not accept the agent's credential"),
        ("plugin", "gave no credential"),
    ],
)
def test_a_bad_kubeconfig_is_explained_without_its_secrets(driver, control_plane, mistake, words):
    secret = secrets.token_hex(8)
    plugin = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "false"}}
    path = control_plane.kubeconfig_for(secret, user=plugin if mistake == "plugin" else None)
    driver.settings |= {"kubeconfig": path, "context": "prod" if mistake == "context" else None}
    if mistake == "absent":
        path.unlink()
    elif mistake == "not YAML":
        path.write_text(f"token: {secret}: [")
    elif mistake == "no user section":
        path.write_text(path.read_text().replace('"user": {', '"usr": {'))
    with pytest.raises(InputError, match=words) as caught:
        uvloop.run(driver.open())
    assert secret not in str(caught.value)
