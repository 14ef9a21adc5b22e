"""What a runner makes of its folder after a crash, a power cut or an upgrade from format 1."""

import json
import os
import shutil
import subprocess

import apsw
import msgspec
import pytest

from berth_connectors.local import runner
from berth_connectors.local.run_folder import RunFolder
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
    assert ((await driver.reach(uid)).reason, driver.times_started(uid)) == (EndReason.NODE_LOST, 1)


@with_open_driver
async def test_a_result_that_came_with_no_agent_outlasts_a_reboot_and_counts_for_no_other_run(driver):
    uid = await driver.run(driver.shell_pod(f"until test -e '{driver.folder}/go'; do sleep 0.02; done; exit 3"))
    committed, inert = await driver.create(driver.pod(0)), await driver.create(driver.pod(0))
    await driver.close()
    (driver.folder / "go").touch()
    await until(lambda: is_let_go(driver.state_dir / "runs" / uid))
    for each in (uid, committed):
        edit_record(driver, each, committed_in="earlier-boot")
    for each in (committed, inert):  # As a power cut may leave a folder that was reused.
        shutil.copy(driver.state_dir / "runs" / uid / "result", driver.state_dir / "runs" / each)
    await driver.open()
    await driver.call("start", inert)
    assert [(await driver.reach(each)).exit_code for each in (uid, committed, inert)] == [3, None, 0]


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


async def lay_out_as_format_1(driver, uids):
    """`uids` are those of inert runs, by the stage that each is to have. Return today's stamp."""
    await driver.close()
    for stage, uid in uids.items():
        pending = driver.state_dir / "runs" / uid / "pending"
        pending.write_bytes(msgspec.json.encode(edit_record(driver, uid)["command"]))
        pending.rename(pending.with_name(stage))
        if stage != "inert":  # Format 1 made the log before it started the shim.
            (driver.state_dir / "output" / uid).mkdir()
            (driver.state_dir / "output" / uid / "log").touch()
    (driver.state_dir / RECORDS_FILE).unlink()
    stamp = driver.state_dir / "format.json"
    current = json.loads(stamp.read_text())
    stamp.write_text(json.dumps(current | {"version": 1}))
    return current


class CrashError(Exception):
    pass


def crash(*_, **__):
    raise CrashError


@with_open_driver
async def test_a_run_of_format_1_that_was_lost_does_not_start_after_a_crash_while_it_is_forgotten(driver, monkeypatch):
    uid = await driver.create(driver.pod(0))
    await lay_out_as_format_1(driver, {"committed": uid})
    with open(driver.state_dir / "runs" / uid / "events", "r+b", buffering=0):  # A shim that dies before its claim.
        await driver.open()
    assert (await driver.reach(uid)).reason is EndReason.NODE_LOST
    with monkeypatch.context() as patch, pytest.raises(CrashError):  # noqa: PT012
        patch.setattr(RunFolder, "remove", crash)
        await driver.connector.forget([uid])
    await driver.restart()
    assert (driver.found, driver.times_started(uid)) == ({}, 0)


@pytest.mark.parametrize("cut_at", [None, "_adopt_folders", "_save", "_recover", "launch"])
@with_open_driver
async def test_runs_of_format_1_go_on_from_their_stage_and_stay_forgotten(driver, monkeypatch, cut_at):
    uids = {stage: await driver.create(driver.pod(0)) for stage in ("inert", "committed", "claimed")}
    current, stamp = await lay_out_as_format_1(driver, uids), driver.state_dir / "format.json"
    if cut_at:
        with monkeypatch.context() as patch, pytest.raises(CrashError):  # noqa: PT012
            patch.setattr(runner.RunSetup if cut_at == "launch" else runner.ProcessRunner, cut_at, crash)
            await driver.open()
        await driver.close()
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
