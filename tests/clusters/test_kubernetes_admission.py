"""Jobs are judged by what a real API server's plugins, RuntimeClasses and webhooks make of their pods."""

import json
import threading
from contextlib import ExitStack

import pytest

import berth
from berth_connectors.interface import RefusalKind
from berth_connectors.kubernetes.client import api as api_module
from berth_core.model import Rules, Shape
from tests.support.connector_contract import SMALL, until, with_open_driver
from tests.support.gang_jobs import members_of, submit_gang
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.kubelets import Kubelets
from tests.support.kubernetes.objects import NODES, PODS, ready_node
from tests.support.kubernetes.programs import CannotRunError
from tests.support.kubernetes.webhook import Webhook
from tests.support.kubernetes_agent import KubernetesDriver
from tests.support.mesh import Mesh, wait_until
from tests.support.users import client_with, make_token

GPU = "nvidia.com/gpu"
RELEASED = threading.Event()


def edit(pod):
    labels, spec = pod["metadata"].get("labels", {}), pod["spec"]
    if "silent" in labels:
        RELEASED.wait(60)
    if "sidecar" in labels and "spare-me" not in pod["metadata"]["annotations"]:
        spec["containers"].append({"name": "proxy", "image": "proxy", "resources": {"requests": {"cpu": "8"}}})
    if "moved" in labels:
        spec["nodeSelector"] = {"kubernetes.io/hostname": labels["moved"]}
    if spec["containers"][0]["image"] == "trusted":
        spec["tolerations"].append({"key": "sandbox", "operator": "Exists"})


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("plane"), "--enable-admission-plugins=ExtendedResourceToleration")
    with ExitStack() as stack:
        try:
            stack.enter_context(plane)
        except CannotRunError as reason:
            pytest.skip(str(reason))
        plane.api.post(NODES, ready_node("plain", {"cpu": "4"}))
        for name, taint, resources in (("gpu", GPU, {GPU: "2"}), ("sandbox", "sandbox", {})):
            taints = [{"key": taint, "value": "present", "effect": "NoSchedule"}]
            plane.api.post(NODES, ready_node(name, {"cpu": "6"} | resources) | {"spec": {"taints": taints}})
        stack.enter_context(Kubelets(plane.api))
        plane.webhook = stack.enter_context(Webhook(plane, "default", edit))
        yield plane
        RELEASED.set()


@pytest.fixture(scope="module")
def mesh(plane, tmp_path_factory):
    users = {user: {"namespace": "default"} for user in ("hog", "vision")}
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": plane.kubeconfig, "namespace": None, "users": users}
    pools = [{"name": "main", "preemption": {"intervalSeconds": 0.5}}]
    with Mesh(tmp_path_factory.mktemp("mesh"), {"clusters": [lab], "pools": pools, "defaultPool": "main"}) as mesh:
        mesh.vision = make_token(mesh, "vision")
        yield mesh


@pytest.fixture
def client(mesh, plane):
    with client_with(mesh, mesh.vision) as client:
        yield client
    mesh.cancel_all()
    wait_until(lambda: not plane.api.get(PODS)["items"])


@pytest.fixture
def driver(plane, tmp_path):
    return KubernetesDriver(plane, plane.kubeconfig, tmp_path)


def container(limits, image="box"):
    return {"name": "main", "image": image, "command": ["true"], "resources": {"limits": limits}}


def submit(client, limits, labels=None, *, image="box", metadata=None, **spec):
    metadata = {"name": "job", "labels": labels or {}} | (metadata or {})
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
    # A time limit is part of the shape, and must come through all that admission makes of that.
    pod["spec"] = {"containers": [container(limits, image)], "activeDeadlineSeconds": 3600, **spec}
    return client.submit_files(berth.Manifest(json.dumps(pod))).ids[0]


def node_of(client, job_id):
    wait_until(lambda: client.get(job_id).state == "running", 40)
    return client.get(job_id).runs[-1].node


def why(client, job_id, words):
    return wait_until(lambda: words in (found := client.explain(job_id)).summary and found, 20)


def asked_about(plane, label):
    return [each for each in plane.webhook.requests if label in each["object"]["metadata"].get("labels", {})]


def test_a_job_that_fits_costs_no_dry_run(client, plane):
    assert node_of(client, submit(client, {"cpu": "1"}, {"fits": "yes"})) == "plain"
    assert [each["dryRun"] for each in asked_about(plane, "fits")] == [False]


def test_a_gpu_job_and_a_gpu_gang_run_on_the_toleration_that_the_plugin_gives(client):
    job_id = submit(client, {GPU: "2"})
    assert node_of(client, job_id) == "gpu"
    client.cancel(job_id)
    gang = submit_gang(client, 2, container({GPU: "1"}))
    assert [node_of(client, job.id) for job in members_of(client, gang)] == ["gpu", "gpu"]


def test_a_gang_that_waits_for_tainted_nodes_is_known_to_be_feasible(client):
    assert node_of(client, submit(client, {GPU: "1"})) == "gpu"
    gang = submit_gang(client, 2, container({GPU: "1", "cpu": "50m"}))
    assert why(client, gang, "some members would fit").remedy.startswith("Wait for other jobs to end")


def test_a_gpu_job_preempts_on_a_tainted_node_and_why_does_not_blame_the_taint(client, mesh):
    mesh.cli("share", "set", "hog", f"{GPU}=1", "cpu=100m", "--reason", "a small team")
    with client_with(mesh, make_token(mesh, "hog")) as hog:
        victim = submit(hog, {GPU: "2", "cpu": "1"})
        assert node_of(hog, victim) == "gpu"
        waiting = submit(hog, {GPU: "2", "cpu": "2"})
        assert f"taint {GPU}" not in why(hog, waiting, "no room").summary
        hog.cancel(waiting)
        assert node_of(client, submit(client, {GPU: "1", "cpu": "10m"})) == "gpu"
        assert hog.get(victim).runs[0].end_reason == "preempted"


def test_a_runtime_class_or_a_webhook_that_goes_by_the_image_opens_a_tainted_node(client, plane):
    scheduling = {"tolerations": [{"key": "sandbox", "operator": "Exists"}]}
    runtime = {"metadata": {"name": "gvisor"}, "handler": "runsc", "scheduling": scheduling}
    plane.api.post("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    there = {"kubernetes.io/hostname": "sandbox"}
    assert node_of(client, submit(client, {"cpu": "1"}, runtimeClassName="gvisor", nodeSelector=there)) == "sandbox"
    assert node_of(client, submit(client, {"cpu": "2"}, image="trusted", nodeSelector=there)) == "sandbox"

    # This one has the shape of the last, and must not get in on what was learned from that.
    stranger = submit(client, {"cpu": "2"}, nodeSelector=there)
    why(client, stranger, "the taint sandbox")
    assert not client.get(stranger).runs


def test_why_does_not_blame_a_taint_that_the_runtime_class_tolerates_even_while_the_node_is_full(client, plane):
    scheduling = {"tolerations": [{"key": "sandbox", "operator": "Exists"}]}
    runtime = {"metadata": {"name": "kata"}, "handler": "kata", "scheduling": scheduling}
    plane.api.post("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    there = {"runtimeClassName": "kata", "nodeSelector": {"kubernetes.io/hostname": "sandbox"}}
    assert node_of(client, submit(client, {"cpu": "6"}, **there)) == "sandbox"
    waiting = submit(client, {"cpu": "5"}, {"another": "shape"}, **there)
    wait_until(lambda: "no room" in (summary := client.explain(waiting).summary) and "taint sandbox" not in summary, 20)


def test_a_selector_that_a_webhook_replaces_keeps_no_job_waiting(client):
    assert node_of(client, submit(client, {"cpu": "1"}, {"moved": "plain"}, nodeSelector={"old": "label"})) == "plain"


def test_why_names_what_admission_adds(client):
    found = why(client, submit(client, {"cpu": "1"}, {"sidecar": "yes"}), "after admission")
    assert "raises its request of cpu from 1 to 9" in found.remedy
    found = why(client, submit(client, {"cpu": "1"}, {"moved": "nowhere"}), "after admission")
    assert "That rule is not the job's" in found.remedy


def test_what_only_the_stand_in_is_given_keeps_no_job_waiting(client):
    blocker = submit(client, {"cpu": "4"})
    assert node_of(client, blocker) == "plain"
    job_id = submit(client, {"cpu": "3"}, {"sidecar": "no"}, metadata={"annotations": {"spare-me": ""}})
    why(client, job_id, "no room")
    client.cancel(blocker)
    assert node_of(client, job_id) == "plain"


def test_a_job_runs_although_an_ignored_webhook_is_silent_for_its_ten_seconds(client, plane):
    assert node_of(client, submit(client, {"cpu": "1"}, {"silent": "once"})) == "plain"
    assert [each["dryRun"] for each in asked_about(plane, "silent")] == [False]


def test_why_gives_each_objection_of_the_cluster_its_own_remedy(client, mesh, plane):
    found = why(client, submit(client, {"cpu": "1"}, metadata={"namespace": "other"}), 'names the namespace "other"')
    assert found.remedy.startswith("Submit it again without metadata.namespace")

    with client_with(mesh, make_token(mesh, "guest")) as guest:
        found = why(guest, submit(guest, {"cpu": "1"}), "is not mapped")
    assert found.remedy == 'Ask an operator to add "guest" to the key "users" of the cluster "lab".'


@with_open_driver
async def test_a_creation_that_webhooks_stall_for_too_long_becomes_an_objection(driver, monkeypatch):
    monkeypatch.setattr(api_module, "WRITE_SECONDS", 1)
    shape = driver.connector.admit(SMALL)
    refusal = await driver.create(driver.pod() | {"metadata": {"labels": {"silent": "long"}}}, shape=shape)
    assert refusal.kind is RefusalKind.BUSY
    assert "webhooks that do not answer" in driver.connector.admit(SMALL).remedy


@with_open_driver
async def test_a_namespaces_quota_has_its_own_remedy_and_strict_pod_security_admits_a_stand_in(driver, plane):
    strict = {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    plane.api.post("/api/v1/namespaces", {"metadata": strict})
    driver.settings["namespace"] = "strict"
    await driver.restart()
    shape = Shape(((GPU, 1), ("pods", 1)))
    assert await driver.connector.preview([shape], 30) == set()
    assert [each.key for each in driver.connector.admit(shape).rules.tolerations] == [GPU]

    quota = {"metadata": {"name": "closed"}, "spec": {"hard": {"pods": "0"}}}
    plane.api.post("/api/v1/namespaces", {"metadata": {"name": "full"}})
    plane.api.post("/api/v1/namespaces/full/resourcequotas", quota)
    status = {"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}}  # No controller runs here.
    plane.api.patch("/api/v1/namespaces/full/resourcequotas/closed/status", status)
    probe = ("run", "probe", "--namespace=full", "--image=box", "--dry-run=server")
    wait_until(lambda: "exceeded quota" in plane.kubectl(*probe, check=False).stderr)
    driver.settings["namespace"] = "full"
    await driver.restart()
    assert (await driver.create(driver.pod())).kind is RefusalKind.WAIT
    assert "raise its ResourceQuota" in driver.connector.admit(SMALL).remedy


@with_open_driver
async def test_many_shapes_are_previewed_once_each_and_one_that_somebody_waits_for_goes_first(driver, plane):
    shapes = [Shape(SMALL.requests, Rules(labels=(("many", str(number)),))) for number in range(40)]
    for shape in shapes * 2:
        driver.connector.look_into(shape, behind_taints=False)
    assert await driver.connector.preview(shapes[-1:], 30) == set()
    assert len(asked_about(plane, "many")) < len(shapes)
    await until(lambda: len(asked_about(plane, "many")) >= len(shapes))
    assert await driver.connector.preview(shapes, 30) == set()
    assert [each["dryRun"] for each in asked_about(plane, "many")] == [True] * len(shapes)
