"""Shared GPUs on a real kubelet, whose two devices are invented, with no more rights than Berth's manifests grant."""

import json
from contextlib import ExitStack, aclosing

import pytest

import berth
from berth_connectors.interface import GangPlace, RefusalKind
from berth_core.jobspec.exported import without_cluster_additions
from berth_core.model import GPU, GPU_SHARE, Ability, EndReason, Phase, Rules, Shape
from tests.support.connector_contract import SMALL, until, with_open_driver
from tests.support.kubernetes.device_plugin import invented_gpus
from tests.support.kubernetes.fault_proxy import FaultProxy
from tests.support.kubernetes_agent import RBAC, KubernetesDriver, agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until

HELD = "/api/v1/namespaces/berth-gpus"
SPACES = ("halves", "others")
SHOW = 'echo "$NVIDIA_VISIBLE_DEVICES $BERTH_GPU_SHARE"'
SHOW_AND_STAY = f"trap 'exit 143' TERM; {SHOW}; sleep 300 & wait"
HALF = Shape(((GPU_SHARE, 500), *SMALL.requests), Rules(needs=(Ability.GPU_SHARES,)))


@pytest.fixture(scope="module")
def devices(real_cluster):
    agent_kubeconfig(real_cluster)
    real_cluster.kubectl("apply", "-f", RBAC.with_name("gpu-shares.yaml"))
    for name in SPACES:
        make_namespace(real_cluster, name)
    wait_until(lambda: real_cluster.api.has(f"{HELD}/serviceaccounts/default"))
    with invented_gpus(real_cluster) as devices:
        yield devices


@pytest.fixture(scope="module")
def token(real_cluster, devices):
    reply = real_cluster.api.post("/api/v1/namespaces/berth/serviceaccounts/berth-agent/token", {"spec": {}})
    return reply["status"]["token"]


@pytest.fixture
def api(real_cluster):
    return real_cluster.api


def settings(cluster):
    return {"namespace": SPACES[0], "gpuShareNamespace": "berth-gpus", "filesImage": cluster.image}


def reservation_pods(api):
    return api.get(f"{HELD}/pods")["items"]


def device_maps(api):
    found = [each for name in SPACES for each in api.get(f"/api/v1/namespaces/{name}/configmaps")["items"]]
    return [each for each in found if each["metadata"]["name"].startswith("berth-gpu-")]


class SharingDriver(KubernetesDriver):
    def sharer(self, script=SHOW_AND_STAY, slot=0, user="vision", pod=None):
        shape = self.connector.admit(Shape(HALF.requests, Rules(needs=HALF.rules.needs, user=user)))
        launch = self.launch(pod or self.shell_pod(script), shape)
        return launch._replace(gpu_slot=slot, template=launch.template._replace(user=user))

    async def reserve(self, *launches):
        results = await self.connector.create(launches)
        self.uids += [each for each in results if isinstance(each, str)]
        return results

    async def begin(self, *launches):
        uids = await self.reserve(*launches)
        await self.call("start", *uids)
        return uids

    async def shown(self, uid):
        await self.reach(uid, Phase.RUNNING)
        async with aclosing(self.connector.read_log(uid, 0, True)) as pieces:
            return (await anext(pieces)).decode().split()

    async def none_is_left(self):
        await until(lambda: not reservation_pods(self.cluster.api), interval=0.2)

    def held_residents(self):
        return [each for each in self.residents.values() if GPU in dict(each.shape.requests)]


@pytest.fixture
def driver(real_cluster, token, tmp_path):
    driver = SharingDriver(real_cluster, real_cluster.kubeconfig_for(token), tmp_path)
    driver.settings |= settings(real_cluster) | {"users": {"speech": {"namespace": SPACES[1]}}}
    yield driver
    driver.remove_pods()


@with_open_driver
async def test_a_device_is_held_until_its_last_sharer_ends_even_without_the_opt_in(driver, api, devices):
    greedy = driver.shell_pod(SHOW_AND_STAY)
    greedy["spec"]["containers"][0]["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    uids = await driver.reserve(driver.sharer(slot=1, pod=greedy), driver.sharer(slot=1, user="speech"))
    (held,) = reservation_pods(api)
    assert "nodeName" not in held["spec"]
    await driver.call("start", *uids)
    first, second = [await driver.shown(uid) for uid in uids]
    assert first == second == [first[0], "0.5"]
    assert first[0] in devices
    assert driver.held_residents() == []
    pods = driver.pods()
    assert [pods[uid]["metadata"]["namespace"] for uid in uids] == list(SPACES)
    _, exported = without_cluster_additions(pods[uids[0]]["metadata"], pods[uids[0]]["spec"])
    assert [each["name"] for each in exported["containers"][0]["env"]] == ["OMP_NUM_THREADS"]

    await driver.call("stop", uids[0])
    await driver.reach(uids[0])
    del driver.settings["gpuShareNamespace"]
    await driver.restart()
    found = driver.found[uids[1]]
    assert (found.gpu_slot, found.shape.requests, found.status.phase) == (1, HALF.requests, Phase.RUNNING)
    assert "deletionTimestamp" not in reservation_pods(api)[0]["metadata"]

    await driver.close()
    api.delete(f"/api/v1/namespaces/{SPACES[1]}/pods/{pods[uids[1]]['metadata']['name']}", gracePeriodSeconds=0)
    await driver.open()
    assert [each.key for each in driver.held_residents()] == [held["metadata"]["uid"]]
    await until(lambda: not driver.held_residents())
    assert all(pod["status"]["phase"] == "Failed" for pod in reservation_pods(api))
    await driver.none_is_left()


@with_open_driver
async def test_sharers_end_before_an_evicted_reservation_pod_lets_go_of_the_device(driver, api):
    (uid,) = await driver.begin(driver.sharer())
    await driver.shown(uid)
    name = reservation_pods(api)[0]["metadata"]["name"]
    api.post(
        f"{HELD}/pods/{name}/eviction", {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    )
    end = await driver.reach(uid)
    assert end.reason is EndReason.EVICTED
    assert f"berth-gpus/{name}, which held its GPU, was evicted" in end.message
    (held,) = reservation_pods(api)
    assert "running" in held["status"]["containerStatuses"][0]["state"]
    assert len(driver.held_residents()) == 1

    (later,) = await driver.begin(driver.sharer(SHOW))
    await until(lambda: "waits for an earlier one to go" in driver.statuses[later].message)
    api.delete(f"{HELD}/pods/{name}", gracePeriodSeconds=0)
    assert (await driver.reach(later)).reason is EndReason.COMPLETED
    await driver.none_is_left()


@with_open_driver
async def test_a_gang_does_not_start_if_the_kubelet_refuses_one_of_its_reservation_pods(driver):
    launches = [driver.sharer(slot=rank)._replace(gang=GangPlace(1, rank, 3)) for rank in range(3)]
    uids = await driver.begin(*launches)
    (end,) = await until(lambda: [end for uid in uids if (end := driver.statuses[uid]).phase is Phase.ENDED])
    assert (end.reason, end.started_at) == (EndReason.REFUSED, 0)
    assert "which was to hold its GPU, was ended by its kubelet" in end.message
    await driver.call("stop", *uids)
    assert [(await driver.reach(uid)).started_at for uid in uids] == [0] * 3
    await driver.none_is_left()


@with_open_driver
async def test_a_sharer_never_starts_if_no_device_is_reported(driver):
    driver.settings |= {"filesImage": "no image", "schedulingDeadlineSeconds": 4}
    await driver.restart()
    (uid,) = await driver.begin(driver.sharer())
    end = await driver.reach(uid)
    assert (end.reason, end.started_at) == (EndReason.REFUSED, 0)
    assert "reported no device in 4 s" in end.message
    await driver.none_is_left()


@with_open_driver
async def test_nothing_is_left_of_a_reservation_that_is_aborted_or_refused(driver, api):
    await driver.call("abort", *await driver.reserve(driver.sharer()))
    await driver.none_is_left()
    (refusal,) = await driver.reserve(driver.sharer(pod=driver.pod(0, misspelt=1)))
    assert refusal.kind is RefusalKind.REJECTED
    await driver.none_is_left()

    (check,) = await driver.connector.check_rights()
    assert "it has the Kubernetes rights" in check.message
    driver.settings["gpuShareNamespace"] = "kube-public"
    await driver.restart()
    (refusal,) = await driver.reserve(driver.sharer())
    assert refusal.kind is RefusalKind.WAIT
    assert 'the namespace "kube-public" takes no reservation pod' in refusal.message
    assert driver.pods() == {}
    (check,) = await driver.connector.check_rights()
    assert "gpu-shares.yaml" in check.message


@pytest.fixture(scope="module")
def proxy(real_cluster):
    with FaultProxy(real_cluster) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def mesh(real_cluster, token, proxy, tmp_path_factory):
    """Its node is tainted, as those with GPUs often are."""
    kubeconfig = real_cluster.kubeconfig_for(token, port=proxy.port)
    cluster = {"name": "gpus", "connector": "kubernetes", "kubeconfig": kubeconfig, **settings(real_cluster)}
    config = {"clusters": [cluster], "reservationSeconds": 2, "agentTimeoutSeconds": 1}
    node = f"/api/v1/nodes/{real_cluster.node}"
    real_cluster.api.patch(node, {"spec": {"taints": [{"key": GPU, "value": "present", "effect": "NoSchedule"}]}})
    try:
        with Mesh(tmp_path_factory.mktemp("mesh"), config, ledger="sqlite") as mesh:
            yield mesh
            mesh.cancel_all()
    finally:
        real_cluster.api.patch(node, {"spec": {"taints": None}})


def submit(client, script, annotations, resources=None, **spec):
    container = {"name": "main", "image": "localhost/box:1", "command": ["sh", "-c", script]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "test", "annotations": annotations}}
    pod["spec"] = {"containers": [container | {"resources": resources or {}}], **spec}
    return client.submit_files(berth.Manifest(json.dumps(pod))).ids[0]


def shown(client, job_id):
    wait_until(lambda: client.get(job_id).state in ("running", "succeeded"), interval=0.2)
    return wait_until(lambda: b"".join(each.data for each in client.logs(job_id)).decode().split(), interval=0.2)


def nothing_is_left(api):
    wait_until(lambda: not reservation_pods(api) and not device_maps(api), interval=0.3)


def test_two_halves_get_one_device_and_a_whole_gpu_job_the_other(mesh, api, devices):
    client = mesh.client()
    first = submit(client, SHOW_AND_STAY, {GPU_SHARE: "0.5"})
    device, share = shown(client, first)
    assert share == "0.5"
    mesh.kill("agent-gpus")
    second = submit(client, SHOW_AND_STAY, {GPU_SHARE: "0.5"})
    whole = {"resources": {"limits": {GPU: 1}}, "tolerations": [{"key": GPU, "operator": "Exists"}]}
    third = submit(client, SHOW_AND_STAY, {}, **whole)
    assert shown(client, second) == [device, "0.5"]
    assert sorted([device, *shown(client, third)]) == devices
    assert len(reservation_pods(api)) == 1
    (node,) = client.nodes().nodes
    assert [(gpu.id or "", gpu.state) for gpu in node.gpus] == [(device, "shared"), ("", "whole")]

    fourth = submit(client, SHOW, {}, **whole)
    client.cancel([first, second])
    assert shown(client, fourth) == [device]
    assert len(client.get(fourth).runs) == 1
    client.cancel([third])
    nothing_is_left(api)


def test_an_agent_that_is_killed_at_each_step_leaves_no_reservation_pod(mesh, api, proxy, devices):
    client = mesh.client()
    with ExitStack() as stack:

        def trap(step, part):
            return stack.enter_context(proxy.trap(step, part))

        late_reservation_pod = trap("creation", "request")
        trap("creation", "request").release()  # The next agent's reservation pod.
        inert_sharer = trap("creation", "reply")
        trap("binding", "request").release()  # A sharer is bound before its reservation pod.
        traps = [late_reservation_pod, inert_sharer, trap("binding", "request"), trap("config map", "reply")]
        job_id = submit(client, SHOW, {GPU_SHARE: "0.25"})
        for each in traps:
            each.wait()
            mesh.kill("agent-gpus")
        device, share = shown(client, job_id)
    wait_until(lambda: all(each.status for each in traps))  # The requests that were held arrive only now.
    assert late_reservation_pod.status == 201
    assert (device in devices, share) == (True, "0.25")
    assert client.wait(job_id).state == "succeeded"
    assert len([run for run in client.get(job_id).runs if run.start_time]) == 1
    nothing_is_left(api)
