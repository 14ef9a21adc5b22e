"""What a runner makes of its folder after a crash, a power cut or an upgrade from format 1."""

import json
import os
import shutil
import subprocess

import apsw
import msgspec
import pytest

from berth_connectors.local.run_records import RECORDS_FILE, holds_runs
from berth_connectors.local.shim import boot_id
from berth_core.model import EndReason, Phase
from tests.support.connector_contract import until, with_open_driver
from tests.support.connector_drivers import LocalDriver


@pytest.fixture
def driver(tmp_path):
    return LocalDriver(tmp_path)


def edit_record(driver, uid, **changes):
    database = apsw.Connection(str(driver.state_dir / RECORDS_FILE))
    record = json.loads(database.execute("SELECT value FROM records WHERE key = ?", (uid,)).get) | changes
    database.execute("UPDATE records SET value = ? WHERE key = ?", (json.dumps(record).encode(), uid))
    database.close()
    return record


def is_let_go(folder):
    """Whether no shim holds the run's pipe."""
    with open(os.open(folder / "events", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as events:
        return events.read(64) == b""


def lose_folder(folder):
    shutil.rmtree(folder)


def empty_files(folder):
    for name in ("pending", "started", "result"):
        (folder / name).write_bytes(b"")


def leave_as_made(folder):
    assert (folder / "pending").exists()


@pytest.mark.parametrize(("stopping", "reason"), [(False, EndReason.COMPLETED), (True, EndReason.CANCELLED)])
@with_open_driver
async def test_a_crash_between_the_commit_and_the_shim_loses_nothing(driver, stopping, reason):
    uid = await driver.create(driver.pod(0))
    await driver.close()
    edit_record(driver, uid, committed_in=boot_id(), stopping=stopping)
    await driver.open()
    assert (await driver.reach(uid)).reason is reason
    assert driver.times_started(uid) == (0 if stopping else 1)


@pytest.mark.parametrize("damage", [lose_folder, empty_files, leave_as_made])
@with_open_driver
async def test_after_a_power_cut_a_committed_run_never_starts_whatever_its_folder_says(driver, damage):
    lost, stopped = await driver.create(driver.pod(0)), await driver.create(driver.pod(0))
    await driver.close()
    for uid in (lost, stopped):
        edit_record(driver, uid, committed_in="earlier-boot", stopping=uid == stopped)
        damage(driver.state_dir / "runs" / uid)
    assert holds_runs(driver.state_dir)
    await driver.open()
    assert [(await driver.reach(uid)).reason for uid in (lost, stopped)] == [EndReason.NODE_LOST, EndReason.CANCELLED]
    assert not (driver.folder / "starts").exists()


@with_open_driver
async def test_a_run_whose_folder_is_restored_from_before_its_start_does_not_start_again(driver):
    uid = await driver.create(driver.pod(0))
    order = (folder := driver.state_dir / "runs" / uid).joinpath("pending").read_bytes()
    await driver.call("start", uid)
    await driver.reach(uid)
    await driver.close()
    await until(lambda: is_let_go(folder))
    edit_record(driver, uid, result=None)
    (folder / "result").unlink()
    (folder / "pending").write_bytes(order)
    await driver.open()
    assert (driver.found[uid].status.phase, (await driver.reach(uid)).reason) == (Phase.RUNNING, EndReason.NODE_LOST)
    assert driver.times_started(uid) == 1


@with_open_driver
async def test_all_that_was_told_outlasts_the_files_that_a_power_cut_takes_or_brings_back(driver):
    inert, aborted = await driver.create(driver.pod(0)), await driver.create(driver.pod(0))
    status = await driver.reach(ended := await driver.run(driver.pod(3)))
    await driver.call("abort", aborted)
    await driver.close()
    shutil.rmtree(runs := driver.state_dir / "runs")
    (runs / aborted).mkdir(parents=True)
    (runs / aborted / "pending").touch()
    await driver.open()
    assert (set(driver.found), driver.found[ended].status) == ({inert, ended}, status)
    assert not (runs / aborted).exists()
    await driver.call("start", inert)
    assert (await driver.reach(inert)).reason is EndReason.COMPLETED


@with_open_driver
async def test_after_a_reboot_a_stranger_with_the_same_pid_is_spared(driver):
    uid = await driver.create(driver.pod(0))
    await driver.close()
    edit_record(driver, uid, committed_in="earlier-boot")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        (driver.state_dir / "runs" / uid / "started").write_text(f"1.0 {stranger.pid} earlier-boot/5")
        await driver.open()
        assert (await driver.reach(uid)).reason is EndReason.NODE_LOST
        assert stranger.poll() is None
    assert driver.times_started(uid) == 0


@with_open_driver
async def test_runs_of_format_1_go_on_from_their_stage_and_stay_forgotten(driver):
    uids = {stage: await driver.create(driver.pod(0)) for stage in ("inert", "committed", "claimed")}
    await driver.close()
    for stage, uid in uids.items():
        pending = driver.state_dir / "runs" / uid / "pending"
        pending.write_bytes(msgspec.json.encode(edit_record(driver, uid)["command"]))
        pending.rename(pending.with_name(stage))
    (driver.state_dir / RECORDS_FILE).unlink()
    stamp = driver.state_dir / "format.json"
    current = json.loads(stamp.read_text())
    stamp.write_text(json.dumps(current | {"version": 1}))
    await driver.open()
    assert json.loads(stamp.read_text()) == current
    assert driver.found[uids["inert"]].status.phase is Phase.INERT
    await driver.call("start", uids["inert"])
    reasons = [(await driver.reach(uid)).reason for uid in uids.values()]
    assert reasons == [EndReason.COMPLETED, EndReason.COMPLETED, EndReason.NODE_LOST]
    await driver.connector.forget(list(uids.values()))
    await driver.restart()
    assert (list(map(driver.times_started, uids.values())), driver.found) == ([1, 1, 0], {})
    assert (os.listdir(driver.state_dir / "runs"), holds_runs(driver.state_dir)) == ([], False)
