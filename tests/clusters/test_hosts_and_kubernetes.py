"""Workers with real containers, and beside a real kubelet."""

import pytest

import berth
from berth_core.model import Ability, EndReason, Phase, Rules, Shape
from tests.support.connector_contract import with_open_driver
from tests.support.gang_jobs import log_of
from tests.support.hosts_driver import HostsDriver
from tests.support.joined import JoinedAgent
from tests.support.kubernetes_agent import agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until
from tests.support.podman import IMAGE, private_podman
from tests.support.workers import Worker, hosts_cluster


@pytest.fixture(scope="module")
def podman():
    with private_podman() as podman:
        yield podman


@pytest.fixture
def driver(tmp_path, podman, monkeypatch):
    for name, value in podman.env.items():
        monkeypatch.setenv(name, value)
    return HostsDriver(tmp_path)


@with_open_driver
async def test_a_container_outlives_a_restart_of_worker_and_agent(driver, podman):
    script = "trap 'echo leaving; exit 0' TERM; [ -e /run/.containerenv ] && echo ready; sleep 300 & wait"
    pod = driver.command_pod({"image": IMAGE, "command": ["sh", "-c", script]})
    uid = await driver.run(pod, shape=Shape((("pods", 1),), Rules(needs=(Ability.CONTAINERS,))))
    await driver.await_readiness(uid)
    await driver.restart()
    assert await driver.phases("start", uid) == [Phase.RUNNING]
    assert len(podman.containers()) == 1
    await driver.call("stop", uid)
    assert (await driver.reach(uid)).reason is EndReason.CANCELLED
    assert (await driver.log(uid), podman.containers()) == (b"ready\nleaving\n", [])


def test_one_queue_feeds_a_kubernetes_cluster_that_dials_out_and_two_workers(real_cluster, podman, tmp_path):
    make_namespace(real_cluster, "mixed")
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": agent_kubeconfig(real_cluster), "namespace": "mixed"}
    config = {"clusters": [hosts_cluster(labels={"site": "rack"})]}
    with Mesh(tmp_path / "mesh", config) as mesh:
        JoinedAgent(mesh, lab, invitation=["--label", "site=cloud"])
        for worker in [Worker(mesh, name, cpu="100m", env=podman.env) for name in ("one", "two")]:
            worker.joined()
        client = mesh.client()
        wait_until(lambda: all(cluster.ready for cluster in client.clusters()))

        def job(site, number):
            command = ["sh", "-c", f"echo {site} $(({number} * 7))"]
            return berth.JobSpec(command, image=IMAGE, requests={"cpu": "100m"}, cluster_selector=f"site={site}")

        # The jobs differ in nothing that matters but their selector, and a worker has room for one at a time.
        wanted = [(site, number) for number in range(3) for site in ("cloud", "rack")]
        jobs = client.wait_many(client.submit_many([job(*each) for each in wanted]).ids, timeout=120)
        assert [(each.state, log_of(client, each.id)) for each in jobs] == [
            ("succeeded", f"{site} {number * 7}\n") for site, number in wanted
        ]
        assert {(each.cluster, each.node) for each in jobs[0::2]} == {("lab", real_cluster.node)}
        assert {(each.cluster, each.node) for each in jobs[1::2]} == {("metal", "one"), ("metal", "two")}
