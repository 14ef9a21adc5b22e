"""Each way in which the connector deletes a started pod leaves a line in the log, and none rests on an outage."""

import asyncio
import logging

import pytest

from berth_connectors.kubernetes.runs import deadlines
from berth_core.model import Phase
from tests.clusters.test_kubernetes_connector import KubeletlessDriver
from tests.support.connector_contract import until, with_open_driver
from tests.support.kubernetes.fault_proxy import FaultProxy
from tests.support.kubernetes.objects import NODES, ready_node
from tests.support.kubernetes.webhook import Webhook

UNREADY = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
PATIENCE = 2.0


@pytest.fixture(scope="module")
def proxy(control_plane):
    with FaultProxy(control_plane) as proxy:
        yield proxy


@pytest.fixture
def api(control_plane):
    control_plane.api.post(NODES, ready_node("a", {"cpu": "4"}))
    yield control_plane.api
    control_plane.api.delete(NODES)


@pytest.fixture
def driver(control_plane, api, proxy, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(deadlines, "_ROUND_SECONDS", 0.05)
    monkeypatch.setattr(deadlines, "_SILENT_NODE_SECONDS", 0.1)
    monkeypatch.setattr(deadlines, "_REMOVED_NODE_SECONDS", PATIENCE)
    kubeconfig = control_plane.kubeconfig_for(control_plane.token, port=proxy.port)
    driver = KubeletlessDriver(control_plane, kubeconfig, tmp_path)
    yield driver
    driver.remove_pods()


def lines(caplog):
    return [each.getMessage() for each in caplog.records if getattr(each, "job_id", "") == "1"]


async def running(driver, api):
    uid = await driver.run(driver.pod(terminationGracePeriodSeconds=1), node="a")
    api.patch(f"{driver.path(uid)}/status", {"status": {"phase": "Running"}})
    await driver.reach(uid, Phase.RUNNING)
    return uid


@with_open_driver
async def test_a_stop_and_then_a_deletion_by_force_are_logged(driver, api, caplog):
    uid = await running(driver, api)
    await driver.call("stop", uid)
    api.patch(f"{NODES}/a/status", UNREADY)
    await driver.reach(uid)
    stop, force = (line for line in lines(caplog) if line.startswith("deleting the pod default/"))
    assert "of job 1: the scheduler asked" in stop
    assert "of job 1: the node a stopped answering" in force


@with_open_driver
async def test_an_eviction_for_a_move_is_logged(driver, api, caplog):
    uid = await running(driver, api)
    await driver.connector.stop_for_moves([uid], {uid})
    assert "deletionTimestamp" in driver.pods()[uid]["metadata"]
    assert any(line.startswith("evicting") and "of job 1: a plan moves" in line for line in lines(caplog))


@with_open_driver
async def test_a_node_that_is_back_before_the_watch_says_so_keeps_its_pods(driver, api):
    uid = await running(driver, api)
    await driver.call("stop", uid)
    await driver.connector._deadlines._end(driver.connector._tracker.runs[uid], unbound=False)
    assert uid in driver.pods()


@with_open_driver
async def test_a_removed_node_gets_its_whole_time_to_register_after_an_outage(driver, api, proxy, caplog):
    uid = await running(driver, api)
    api.delete(f"{NODES}/a")
    await until(lambda: "a" not in driver.nodes)
    await asyncio.sleep(0.2)  # The wait begins.
    with proxy.unreachable():
        await until(lambda: driver.staleness)
        await asyncio.sleep(PATIENCE)
    await driver.reach(uid)
    current = [each.created for each in caplog.records if each.getMessage().endswith("is current")]
    (deletion,) = (each for each in caplog.records if "of job 1: the node a was removed" in each.getMessage())
    assert deletion.created - current[-1] >= PATIENCE - 0.05


@with_open_driver
async def test_deleting_a_pod_that_admission_has_bound_is_logged(driver, control_plane, caplog):
    with Webhook(control_plane, "default", lambda pod: pod["spec"].update(nodeName="a")):
        await driver.create(driver.pod(), node="a")
    (pod,) = driver.pods().values()
    assert "deletionTimestamp" in pod["metadata"]
    assert any("of job 1: admission gave the pod to another" in line for line in lines(caplog))
