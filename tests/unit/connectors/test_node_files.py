"""Uploads, results and checkpoints of real processes, on this machine and through a worker."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest

from berth_connectors.files import keeper, transfer
from berth_connectors.local import shim
from berth_connectors.local.outputs import Outputs
from berth_core.model import EndReason, Phase, RunStatus
from tests.support.connector_contract import until, with_open_driver
from tests.support.connector_drivers import LocalDriver
from tests.support.hosts_driver import HostsDriver
from tests.support.memory_store import with_files, with_store

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
on_both = pytest.mark.parametrize("driver", [LocalDriver, HostsDriver], indirect=True, ids=["local", "worker"])
with_accounts = pytest.mark.parametrize("driver", ["accounts"], indirect=True)


@pytest.fixture
def driver(request, monkeypatch):
    monkeypatch.setattr(keeper, "REFUSAL_SECONDS", 0.01)
    monkeypatch.setattr(keeper, "FIRST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(keeper, "_LONGEST_PAUSE_SECONDS", 0.05)
    folder = Path(tempfile.mkdtemp(prefix="berth-files-"))
    folder.chmod(0o711)
    kind = getattr(request, "param", LocalDriver)
    driver = with_store((LocalDriver if kind == "accounts" else kind)(folder))
    if kind == "accounts":
        driver.settings = {"workDir": folder / "work", "users": {"vision": "61001:61002"}}
    yield driver
    shutil.rmtree(folder)


def job(driver, script, **files):
    return with_files(driver, driver.script_pod(script.replace("$CP", "$BERTH_CHECKPOINT_DIR")), **files)


def kept(driver, uid):
    return driver.store.texts(driver.store.results[uid])


def output(driver, uid):
    return (driver.folder / "worker" if isinstance(driver, HostsDriver) else driver.state_dir) / "output" / uid


async def says(driver, uid, words):
    await until(lambda: words in driver.statuses[uid].message)
    return driver.statuses[uid]


def on_reads(call):
    return bool(call.read_digest)


def on_records(call):
    return call.HasField("record")


@on_both
@with_open_driver
async def test_a_job_starts_in_its_upload_and_ends_with_its_files_stored(driver):
    upload = {"go.sh": "#!/bin/sh\nmkdir out; cat 'données/a b' > out/model; echo x > other", "données/a b": "é"}
    caller = {"berth/caller-host": next(iter(driver.nodes)), "berth/caller-dir": "/"}
    uid = await driver.run(with_files(driver, driver.command_pod({"command": ["./go.sh"]}, caller), upload, "out/**"))
    end = await driver.reach(uid)
    assert (end.reason, end.message, kept(driver, uid)) == (EndReason.COMPLETED, "", {"out/model": "é"})


@on_both
@with_open_driver
async def test_inputs_replace_what_the_upload_has_under_their_names_and_are_kept_only_if_asked_for(driver, monkeypatch):
    monkeypatch.setattr(transfer, "_ENTRIES_AT_ONCE", 4)
    upload = {"a": "1", "inputs/data/sample": "2", "inputs/database": "3"}
    inputs = {"data": {"": {"d/x": "4"}}, "fits": {"0": {"m": "5"}, "1": {"m": "6"}, "3": {"m": "7"}}, "none": {}}
    script = "test -d inputs/none && grep -r . inputs | sort > found"
    uid = await driver.run(job(driver, script, upload=upload, inputs=inputs, keep="**\n./inputs/fits/1"))
    assert (await driver.reach(uid)).reason is EndReason.COMPLETED
    found = ["data/d/x:4", "database:3", "fits/0/m:5", "fits/1/m:6", "fits/3/m:7"]
    listed = "".join(f"inputs/{each}\n" for each in found)
    assert kept(driver, uid) == {"a": "1", "found": listed, "inputs/fits/1/m": "6"}


@with_open_driver
async def test_an_uploaded_file_where_the_inputs_go_ends_the_run_with_the_cause(driver):
    end = await driver.reach(await driver.run(job(driver, "true", upload={"inputs": "1"}, inputs={"data": {}})))
    assert end.reason is EndReason.START_FAILED
    assert 'a file or a link called "inputs"' in end.message


@with_open_driver
async def test_a_job_without_files_never_calls_the_store(driver):
    await driver.reach(await driver.run(driver.pod(0)))
    assert driver.store.calls == []
    assert not {"chunks", "unstored"} & set(os.listdir(driver.state_dir))


@on_both
@with_open_driver
async def test_a_sweep_fetches_its_upload_once_and_each_run_has_its_own_copy(driver):
    pod = job(driver, "echo more >> data", upload={"data": "first\n"}, keep="data")
    uids = [await driver.create(pod) for _ in range(12)]
    await driver.call("start", *uids)
    for uid in uids:
        await driver.reach(uid)
        assert kept(driver, uid) == {"data": "first\nmore\n"}
    assert set(driver.store.reads.values()) == {1}


@on_both
@with_open_driver
async def test_a_stopped_run_leaves_its_checkpoint_to_the_next(driver):
    script = "cat $CP/step && exit; trap 'echo 7 > $CP/step; exit' TERM; touch ready; sleep 300 & wait"
    uid = await driver.run(pod := job(driver, script, checkpoint=True, keep="**"))
    await until((output(driver, uid) / "work/ready").exists)
    await driver.call("stop", uid)
    assert (await driver.reach(uid)).reason is EndReason.CANCELLED
    assert kept(driver, uid) == {"ready": ""}
    assert await driver.words(await driver.run(pod)) == ["7"]


@with_open_driver
async def test_with_only_a_checkpoint_a_job_keeps_its_working_folder(driver):
    pod = job(driver, "pwd", checkpoint=True)
    pod["spec"]["containers"][0]["workingDir"] = "/usr"
    driver.store.notice = "run 1 left no checkpoint"
    assert " ".join(await driver.words(await driver.run(pod))) == "berth: run 1 left no checkpoint /usr"


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("exit 3", EndReason.FAILED), ("sleep 300", EndReason.TIME_LIMIT), ("kill -9 $PPID", EndReason.NODE_LOST)],
)
@with_open_driver
async def test_files_are_stored_however_a_run_ends(driver, ending, reason):
    pod = job(driver, f"echo a > out; echo b > $CP/state; {ending}", keep="out", checkpoint=True)
    if reason is EndReason.TIME_LIMIT:
        pod["spec"]["activeDeadlineSeconds"] = 1
    uid = await driver.run(pod)
    assert (await driver.reach(uid)).reason is reason
    assert (kept(driver, uid), driver.store.texts(driver.store.checkpoint)) == ({"out": "a\n"}, {"state": "b\n"})


@with_open_driver
async def test_files_are_stored_after_a_reboot_that_lost_every_sign_of_the_start(driver, monkeypatch):
    uid = await driver.run(job(driver, "echo 7 > $CP/step; echo $PPID; exec sleep 300", checkpoint=True))
    its_shim = psutil.Process(int(await anext(driver.connector.read_log(uid, 0, follow=True))))
    await driver.close()
    for process in (its_shim, *its_shim.children()):
        process.kill()
    shutil.rmtree(driver.state_dir / "runs" / uid)
    monkeypatch.setattr(shim, "boot_id", lambda: "a-later-boot")
    await driver.open()
    assert (await driver.reach(uid)).reason is EndReason.NODE_LOST
    assert (driver.store.texts(driver.store.checkpoint), driver.times_started(uid)) == ({"step": "7\n"}, 1)


@with_open_driver
async def test_a_command_that_cannot_start_stores_nothing(driver):
    pod = with_files(driver, driver.command_pod({"command": ["./missing"]}), keep="**", checkpoint=True)
    assert (await driver.reach(await driver.run(pod))).reason is EndReason.START_FAILED
    assert driver.store.calls == ["describe"]


@on_both
@with_open_driver
async def test_a_fetch_that_is_held_up_says_why_and_can_be_stopped(driver):
    driver.store.checkpoint = good = driver.store.add({"step": "7"})
    driver.store.is_away = on_reads
    uid = await driver.run(job(driver, "true", checkpoint=True, keep="**"))
    assert (await says(driver, uid, "being fetched, which is held up: the store is away")).phase is Phase.PLACED
    await driver.call("stop", uid)
    assert (await driver.reach(uid)).reason is EndReason.CANCELLED
    assert (driver.times_started(uid), driver.store.checkpoint, driver.store.results) == (0, good, {})


@on_both
@pytest.mark.parametrize("reboots", [False, True])
@with_open_driver
async def test_a_fetch_goes_on_after_a_restart(driver, monkeypatch, reboots):
    driver.store.checkpoint = driver.store.add({"step": "7\n"})
    driver.store.is_away = lambda call: call.read_digest == driver.store.checkpoint
    uid = await driver.run(job(driver, "cat data $CP/step", upload={"data": "whole\n"}, checkpoint=True))
    await says(driver, uid, "held up")
    await driver.close()
    driver.store.is_away = lambda call: False
    if reboots:
        monkeypatch.setattr(shim, "boot_id", lambda: "a-later-boot")
    await driver.open()
    assert await driver.words(uid) == ["whole", "7"]
    assert driver.times_started(uid) == 1


@with_open_driver
async def test_a_store_out_of_reach_turns_the_run_away_and_a_bad_upload_fails_it(driver, monkeypatch):
    monkeypatch.setattr(keeper, "PATIENCE_SECONDS", 0)
    pod = job(driver, "true", upload={"data": "x"})
    driver.store.is_away = on_reads
    end = await driver.reach(await driver.run(pod))
    assert (end.reason, end.message) == (EndReason.REFUSED, "its files could not be fetched: the store is away")
    driver.store.is_away = lambda call: False
    driver.store.upload = next(digest for digest, data in driver.store.chunks.items() if data == b"x")
    end = await driver.reach(await driver.run(pod))
    assert end.reason is EndReason.START_FAILED
    assert "is not the digest of an archive" in end.message
    assert sum(map(driver.times_started, driver.uids)) == 0


@on_both
@with_open_driver
async def test_a_gang_starts_when_its_slowest_member_has_its_files(driver):
    quick, slow = await driver.create_gang(*[job(driver, "true", upload={"data": "x"})] * 2)
    driver.store.is_away = lambda call: call.uid == slow
    await driver.call("start", quick, slow)
    await says(driver, quick, "waits for 1 more of its gang")
    assert driver.times_started(quick) == 0
    driver.store.is_away = lambda call: False
    assert {(await driver.reach(uid)).reason for uid in (quick, slow)} == {EndReason.COMPLETED}


@on_both
@with_open_driver
async def test_storing_outlasts_a_cancel_and_a_restart(driver):
    driver.store.is_away = on_records
    uid = await driver.run(job(driver, "echo a > out", keep="out"))
    assert (await says(driver, uid, "being stored, which is held up: the store is away")).phase is Phase.RUNNING
    await driver.call("stop", uid)
    await driver.restart()
    assert (await says(driver, uid, "held up")).phase is Phase.RUNNING
    driver.store.is_away = lambda call: False
    assert (await driver.reach(uid)).reason is EndReason.COMPLETED
    assert (kept(driver, uid), driver.times_started(uid)) == ({"out": "a\n"}, 1)


@on_both
@with_open_driver
async def test_refused_files_stay_on_the_node_until_a_later_try_works(driver, monkeypatch):
    original = Outputs.__init__
    monkeypatch.setattr(Outputs, "__init__", lambda self, folder, kept: original(self, folder, 0))  # None is kept.
    await driver.restart()
    driver.store.refusal = "the quota is used up"
    uid = await driver.run(job(driver, "echo a > out", keep="out"))
    end = await driver.reach(uid)
    assert (end.reason, end.exit_code) == (EndReason.RESULTS_NOT_STORED, 0)
    assert (
        f"its results could not be stored: the quota is used up. The files are in {output(driver, uid)}" in end.message
    )
    for _ in range(2):
        other = await driver.run(driver.pod(0))
        await driver.reach(other)
        await driver.connector.forget([uid, other])
        await until(lambda: not output(driver, other).exists())  # noqa: B023
        driver.uids.clear()
        await driver.restart()
    driver.store.refusal = ""
    await until(lambda: not output(driver, uid).exists())
    assert kept(driver, uid) == {"out": "a\n"}


@with_open_driver
async def test_a_failed_run_keeps_its_reason_and_says_what_was_not_stored(driver, monkeypatch):
    monkeypatch.setattr(keeper, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(keeper, "FIRST_PAUSE_SECONDS", 300)
    driver.store.is_away = on_records
    launch = driver.launch(job(driver, "cat $CP/step || { echo 7 > $CP/step; exit 3; }", checkpoint=True))
    await driver.call("start", *await driver.connector.create([launch]))
    end = await driver.reach(launch.key)
    assert (end.reason, end.exit_code) == (EndReason.FAILED, 3)
    assert end.message.startswith("its checkpoint could not be stored: the store is away")
    driver.store.is_away = lambda call: False
    await driver.call("start", *await driver.connector.create([launch._replace(key="next")]))
    assert await driver.words("next") == ["7"]  # The job's next run here does not wait for the slow pace.


@with_open_driver
async def test_a_held_checkpoint_is_not_read_while_it_is_being_removed(driver):
    (folder := driver.folder / "held").mkdir()
    for name in "ab":
        (folder / name).write_text(name)
    half_removed = asyncio.Event()

    def release(uid):
        (folder / "a").unlink()
        loop.call_soon_threadsafe(half_removed.set)

    async def route(call):
        if asyncio.current_task().get_name() == "next run":
            await asyncio.wait([asyncio.create_task(half_removed.wait())], timeout=0.5)
        return await driver.store(call)

    loop, held = asyncio.get_running_loop(), keeper.Keeper(driver.folder, route, "here", release)
    driver.store.refusal = "the store is full"
    await held.store("run", keeper.RunFiles(1, checkpoint=str(folder)), RunStatus(Phase.ENDED), lambda _: None)
    driver.store.refusal = ""
    await asyncio.create_task(held.catch_up(1), name="next run")
    await half_removed.wait()
    assert driver.store.texts(driver.store.checkpoint) == {"a": "a", "b": "b"}


@with_open_driver
async def test_collecting_follows_no_link_out_of_the_folder(driver):
    (secret := driver.folder / "secret").mkdir()
    (secret / "key").write_text("hidden")
    uid = await driver.run(job(driver, f"ln -s {secret} out; echo a > fine", keep="**"))
    assert "a link that leads out of the folder" in (await driver.reach(uid)).message
    assert kept(driver, uid) == {"fine": "a\n"}
    swapped = await driver.run(job(driver, f"cd ..; rmdir work; ln -s {secret} work", keep="**"))
    assert (await driver.reach(swapped)).reason is EndReason.RESULTS_NOT_STORED
    assert swapped not in driver.store.results


@needs_root
@with_accounts
@with_open_driver
async def test_an_account_owns_its_files_and_they_go_with_the_run(driver):
    driver.store.checkpoint = driver.store.add({"step": "7"})
    script = 'stat -c %u:%g . a a/data "$BERTH_CHECKPOINT_DIR/step"; echo more >> a/data'
    uid = await driver.run(with_files(driver, driver.shell_pod(script), {"a/data": "x"}, "a", checkpoint=True))
    assert await driver.words(uid) == ["61001:61002"] * 4
    assert kept(driver, uid) == {"a/data": "xmore\n"}
    assert (driver.state_dir / "chunks").stat().st_uid == 0
    await driver.connector.forget([uid])
    assert os.listdir(driver.folder / "work") == [uid]


@needs_root
@with_accounts
@pytest.mark.parametrize("group", [0, 61003])
@with_open_driver
async def test_collecting_has_no_more_rights_than_the_account(driver, group):
    (secret := driver.folder / "secret").write_text("hidden")
    os.chown(secret, 0, group)
    secret.chmod(0o640)
    groups = os.getgroups()
    os.setgroups([*groups, 61003])
    try:
        uid = await driver.run(
            with_files(driver, driver.shell_pod("until [ -e out ]; do sleep 0.02; done"), keep="out")
        )
        await driver.reach(uid, Phase.RUNNING)
        os.link(secret, driver.folder / "work" / uid / "out")  # As a job can where hard links are not protected.
        end = await driver.reach(uid)
    finally:
        os.setgroups(groups)
    assert end.reason is EndReason.RESULTS_NOT_STORED
    assert '"out" cannot be read: Permission denied' in end.message
    assert secret.read_text() == "hidden"  # The other threads have kept their rights.
    assert b"hidden" not in driver.store.chunks.values()
