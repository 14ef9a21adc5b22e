"""What pods are told, and what they are seen to use. The tests play the kubelet and the metrics server."""

import asyncio
import json
import time

import pytest

from berth_connectors.kubernetes.runs import metrics
from berth_core.jobspec.exported import without_cluster_additions
from berth_core.model import LiveUse, Phase, RecordedUse
from tests.clusters.test_kubernetes_connector import KubeletlessDriver, ended
from tests.support.connector_contract import until, with_open_driver
from tests.support.kubernetes.metrics_server import MetricsServer
from tests.support.kubernetes.objects import NODES, ready_node
from tests.support.kubernetes_agent import RBAC, agent_kubeconfig


@pytest.fixture(scope="module")
def kubeconfig(control_plane):
    control_plane.api.post(NODES, ready_node("a", {"cpu": "4"}))
    return agent_kubeconfig(control_plane)


@pytest.fixture
def driver(control_plane, kubeconfig, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_FRESH_SECONDS", 0.05)
    monkeypatch.setattr(metrics, "_SAMPLE_SECONDS", 0.1)
    driver = KubeletlessDriver(control_plane, kubeconfig, tmp_path)
    yield driver
    driver.remove_pods()


async def running(driver, pod):
    uid = await driver.run(pod)
    driver.cluster.api.patch(f"{driver.path(uid)}/status", {"status": {"phase": "Running"}})
    await driver.reach(uid, Phase.RUNNING)
    return uid


async def measured(driver, uid, is_wanted):
    async with asyncio.timeout(60):
        while not is_wanted(use := (await driver.connector.measure([uid]))[uid]):
            await asyncio.sleep(0.05)
    return use


@with_open_driver
async def test_a_pod_is_told_its_run_and_an_export_of_it_is_not(driver):
    before = time.time()
    uid = await driver.create(driver.pod(activeDeadlineSeconds=600))
    pod = driver.pods()[uid]
    marks = {f"metadata.annotations['{key}']": value for key, value in pod["metadata"]["annotations"].items()}
    env = [each for each in pod["spec"]["containers"][0]["env"] if each["name"].startswith("BERTH_")]
    told = {each["name"]: marks[each["valueFrom"]["fieldRef"]["fieldPath"]] for each in env}
    assert before + 599 <= int(told.pop("BERTH_DEADLINE")) <= time.time() + 600
    assert told == {"BERTH_RUN_NUMBER": "1"}
    assert "BERTH_" not in json.dumps(without_cluster_additions(pod["metadata"], pod["spec"])[1])


@with_open_driver
async def test_use_comes_from_the_metrics_api_and_its_absence_is_explained(driver, control_plane, monkeypatch):
    pod = driver.pod()
    pod["spec"]["containers"][0]["resources"]["limits"] = {"memory": "64Mi"}
    uid = await running(driver, pod)
    name = driver.pods()[uid]["metadata"]["name"]
    assert (await measured(driver, uid, lambda use: "has no metrics API" in use.problem)).memory_bytes is None

    with MetricsServer(control_plane) as server:
        await measured(driver, uid, lambda use: "no figures for it yet" in use.problem)
        server.usage[name] = [{"cpu": "249999999n", "memory": "20480Ki"}, {"cpu": "1", "memory": "1Mi"}]
        assert await measured(driver, uid, lambda use: not use.problem) == LiveUse(1250, 21 * 2**20)
        for memory in ("48Mi", "30Mi"):  # Nobody asks now.
            server.usage[name], seen = [{"cpu": "0", "memory": memory}], len(server.lists)
            await until(lambda seen=seen: len(server.lists) > seen + 2)

        server.answers.clear()
        monkeypatch.setattr(metrics, "_PATIENCE_SECONDS", 0.2)
        await measured(driver, uid, lambda use: "does not answer" in use.problem)
        assert isinstance(await driver.create(driver.pod()), str)
        server.answers.set()

        control_plane.kubectl("delete", "-f", RBAC.with_name("metrics.yaml"))
        await measured(driver, uid, lambda use: "may not list pods.metrics.k8s.io" in use.problem)
        (check,) = await driver.connector.check_rights()
        assert "metrics.yaml" in str(check)

    control_plane.api.patch(f"{driver.path(uid)}/status", {"status": ended(137, "OOMKilled")})
    result = await driver.reach(uid)
    assert result.use == RecordedUse(peak_memory_bytes=48 * 2**20, sampled=True)
    assert "it used at least 48Mi, and its limit is 64Mi" in result.message
