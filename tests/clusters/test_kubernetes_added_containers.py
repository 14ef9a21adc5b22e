"""Containers that a webhook adds to a pod, on a real kubelet, with no more rights than Berth's own manifest grants."""

import pytest

from berth_core.model import EndReason
from tests.support.connector_contract import with_open_driver
from tests.support.kubernetes.webhook import Webhook
from tests.support.kubernetes_agent import KubernetesDriver, agent_kubeconfig, make_namespace

PROXY = "trap 'exit 7' TERM; echo proxying; sleep 300 & wait"


def inject(pod):
    """As service meshes do, it puts its container first."""
    annotations = pod["metadata"].get("annotations", {})
    if setup := annotations.get("setup"):  # With the job's variables, as the injectors of secrets do.
        pod["spec"]["initContainers"] = [
            pod["spec"]["containers"][0] | {"name": "setup", "command": ["sh", "-c", setup]}
        ]
    script = annotations.get("proxy", PROXY)
    pod["spec"]["containers"].insert(0, {"name": "proxy", "image": "localhost/box:1", "command": ["sh", "-c", script]})


@pytest.fixture(scope="module")
def kubeconfig(real_cluster):
    kubeconfig = agent_kubeconfig(real_cluster)
    make_namespace(real_cluster, "injected")
    with Webhook(real_cluster, "injected", inject):
        yield kubeconfig


@pytest.fixture
def driver(real_cluster, kubeconfig, tmp_path):
    driver = KubernetesDriver(real_cluster, kubeconfig, tmp_path)
    driver.settings["namespace"] = "injected"
    yield driver
    driver.remove_pods()


@with_open_driver
async def test_a_gang_starts_and_completes_beside_added_containers_also_under_a_later_agent(driver):
    pod = driver.shell_pod("echo rank $BERTH_RANK")
    uids = await driver.create_gang(pod, pod | {"metadata": {"annotations": {"setup": "true"}}})
    await driver.restart()
    await driver.call("start", *uids)
    for rank, uid in enumerate(uids):
        status = await driver.reach(uid)
        assert (status.reason, status.exit_code) == (EndReason.COMPLETED, 0)
        assert sorted((await driver.log(uid)).decode().splitlines()) == ["[proxy] proxying", f"rank {rank}"]


@with_open_driver
async def test_the_result_is_that_of_the_jobs_own_containers(driver):
    crashing = {"metadata": {"annotations": {"proxy": "exit 9"}}}
    pods = [driver.pod(3), driver.pod(3), driver.shell_pod("sleep 1") | crashing]
    pods.append(driver.pod(0) | {"metadata": {"annotations": {"setup": "exit 5"}}})
    ended = [await driver.reach(uid) for uid in [await driver.run(pod) for pod in pods]]
    expected = [(EndReason.FAILED, 3, "")] * 2 + [(EndReason.COMPLETED, 0, "")]
    expected.append((EndReason.FAILED, 5, 'container "setup" failed'))
    assert [(each.reason, each.exit_code, each.message) for each in ended] == expected
