"""How a gang's pods wait for each other on a real kubelet, with no more rights than Berth's own manifest grants."""

import pytest

from berth_core.model import EndReason, Phase
from tests.support.connector_contract import until, with_open_driver
from tests.support.kubernetes_agent import KubernetesDriver, agent_kubeconfig, make_namespace
from tests.support.mesh import wait_until

SPACE = "/api/v1/namespaces/gangs"


@pytest.fixture(scope="module")
def kubeconfig(real_cluster):
    kubeconfig = agent_kubeconfig(real_cluster)
    make_namespace(real_cluster, "gangs")
    return kubeconfig


@pytest.fixture
def driver(real_cluster, kubeconfig, tmp_path):
    driver = KubernetesDriver(real_cluster, kubeconfig, tmp_path)
    driver.settings["namespace"] = "gangs"
    yield driver
    driver.remove_pods()


async def hear(driver, uid, words):
    await until(lambda: words in driver.statuses[uid].message)


@with_open_driver
async def test_no_member_runs_while_one_lacks_its_image(driver):
    broken = driver.pod(0)
    broken["spec"]["containers"][0] |= {"image": "localhost/absent:1", "imagePullPolicy": "Never"}
    first, second = uids = await driver.create_gang(driver.pod(0), broken)
    await driver.call("start", *uids)
    await hear(driver, first, "waiting until all the pods of its gang are set up")
    await hear(driver, second, "cannot pull its image")
    assert await driver.phases("start", *uids) == [Phase.PLACED] * 2
    await driver.call("stop", *uids)
    ended = [await driver.reach(uid) for uid in uids]
    assert [(status.reason, status.started_at) for status in ended] == [(EndReason.CANCELLED, 0)] * 2


@with_open_driver
async def test_a_denied_config_map_is_explained_and_a_later_agent_makes_it(driver, real_cluster):
    api, quota = real_cluster.api, f"{SPACE}/resourcequotas/closed"
    api.post(f"{SPACE}/resourcequotas", {"metadata": {"name": "closed"}, "spec": {"hard": {"configmaps": "0"}}})
    try:
        wait_until(lambda: api.get(quota)["status"].get("used"))
        uids = await driver.create_gang(driver.member_pod(), driver.member_pod())
        await driver.call("start", *uids)
        await hear(driver, uids[1], "exceeded quota: closed")
        await driver.close()
    finally:
        api.delete(quota)
    await driver.open()
    assert [await driver.place_seen(uid) for uid in uids] == [(0, 2), (1, 2)]

    config_map = f"{SPACE}/configmaps/{driver.pods()[uids[0]]['metadata']['annotations']['run.berth/gang']}"
    assert {owner["uid"] for owner in api.get(config_map)["metadata"]["ownerReferences"]} == set(uids)
    await driver.connector.forget(uids)
    wait_until(lambda: not api.has(config_map))


@with_open_driver
async def test_init_containers_env_from_and_a_copied_spec_all_work(driver, real_cluster):
    real_cluster.api.post(f"{SPACE}/configmaps", {"metadata": {"name": "own"}, "data": {"MASTER_PORT": "1234"}})
    pod = driver.member_pod()
    (main,) = pod["spec"]["containers"]
    pod["spec"]["initContainers"] = [main | {"name": "first", "command": ["sh", "-c", 'test "$BERTH_RANK" = 1']}]
    main["envFrom"] = [{"configMapRef": {"name": "own"}}]
    (earlier,) = await driver.create_gang(pod)
    copied = {kind: driver.pods()[earlier]["spec"][kind] for kind in ("containers", "initContainers", "volumes")}
    uids = await driver.create_gang(driver.member_pod(), {"spec": pod["spec"] | copied})
    await driver.call("start", *uids)
    words = await driver.words(uids[1])
    host = driver.pods()[uids[0]]["status"]["podIP"]
    assert words == ["1", "2", f"{host}:29500", host, "1234"]
