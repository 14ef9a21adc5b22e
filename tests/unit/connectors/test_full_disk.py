"""A worker or its agent can write no record. `test_local_logs` fills a real disk."""

import os
import signal
from collections import Counter
from pathlib import Path

import apsw
import pytest

from berth_connectors import durable
from berth_connectors.interface import RefusalKind
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase
from tests.support.connector_contract import until, with_open_driver
from tests.support.hosts_driver import HostsDriver


@pytest.fixture
def driver(tmp_path):
    return HostsDriver(tmp_path)


@pytest.fixture
def full(monkeypatch):
    """Put a file's name in it to have its writes fail. It counts those that drop a record."""
    files, apply = Counter(), durable._apply

    def apply_unless_full(database, rows):
        if (name := Path(database.filename).name) in files:
            files[name] += any(value is None for _, _, value in rows)
            raise apsw.FullError("database or disk is full")
        apply(database, rows)

    monkeypatch.setattr(durable, "_apply", apply_unless_full)
    return files


async def with_its_shim(driver):
    uid = await driver.run(driver.shell_pod("echo $PPID; exec sleep 300"))
    return uid, int(await anext(driver.connector.read_log(uid, 0, follow=True)))


@with_open_driver
async def test_a_worker_with_a_full_disk_stays_connected_ends_its_runs_and_catches_up(driver, full):
    (stopped, _), (lost, its_shim) = await with_its_shim(driver), await with_its_shim(driver)
    refused, aborted = await driver.create(driver.pod(0)), await driver.create(driver.pod(0))
    link = driver.connector.registry.hosts["one"].link
    full["runs.db"] = 0
    await driver.call("stop", stopped)
    await driver.call("start", refused)
    await driver.call("abort", aborted)
    os.kill(its_shim, signal.SIGKILL)
    reasons = [(await driver.reach(uid)).reason for uid in (stopped, lost, refused)]
    assert reasons == [EndReason.CANCELLED, EndReason.NODE_LOST, EndReason.REFUSED]
    await driver.connector.forget([stopped, lost, refused])
    assert (await driver.create(driver.pod(0))).kind is RefusalKind.CONFLICT
    assert full.pop("runs.db")
    await until(lambda: not os.listdir(driver.folder / "worker/runs"))
    assert (link.close_reason, (driver.folder / "starts").exists()) == ("", False)


@with_open_driver
async def test_what_a_worker_told_while_its_disk_was_full_outlasts_it(driver, full):
    (lost, its_shim), refused = await with_its_shim(driver), await driver.create(driver.pod(0))
    full["runs.db"] = 0
    await driver.call("start", refused)
    os.kill(its_shim, signal.SIGKILL)
    told = [await driver.reach(uid) for uid in (lost, refused)]
    await driver.close()
    full.clear()
    runner = ProcessRunner(driver.folder / "worker", lambda statuses: None)
    found = await runner.open()
    await runner.close()
    await driver.open()
    assert [(found[uid][1].reason, found[uid][1].started_at) for uid in (lost, refused)] == [
        (status.reason, status.started_at) for status in told
    ]
    assert driver.times_started(refused) == 0


@with_open_driver
async def test_an_agent_with_a_full_disk_keeps_a_worker_that_joins_and_sends_its_orders_later(driver, full):
    uid, _ = await with_its_shim(driver)
    await driver.reach(uid, Phase.RUNNING)
    await driver.stop_workers()
    await driver.silent()
    await driver.call("stop", uid)
    full["hosts.db"] = 0
    driver.start_worker()
    link = await until(lambda: driver.connector.registry.hosts["one"].link)
    assert int(await anext(driver.connector.read_log(uid, 0, follow=False)))  # Its inventory has been dealt with.
    full.clear()
    assert ((await driver.reach(uid)).reason, link.close_reason) == (EndReason.CANCELLED, "")


@with_open_driver
async def test_a_worker_is_told_to_forget_once_its_agent_has_room_again(driver, full):
    await driver.reach(uid := await driver.run(driver.pod(0)))
    full["hosts.db"] = 0
    with pytest.raises(UnavailableError, match="disk is full"):
        await driver.connector.forget([uid])
    full.clear()
    await until(lambda: not os.listdir(driver.folder / "worker/runs"))
