import asyncio
import errno
import os
import re

import pytest

from berth_connectors.interface import RefusalKind
from berth_connectors.simulated.connector import SimulatedConnector
from berth_connectors.simulated.journal import KEPT_SEGMENTS
from berth_core.errors import InputError
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, EndReason, Phase, Shape
from tests.support.connector_contract import with_open_driver
from tests.support.connector_drivers import SimulatedDriver


@pytest.fixture
def driver(tmp_path):
    return SimulatedDriver(tmp_path)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@with_open_driver
async def test_the_journal_shows_an_overbooking_as_it_happened(driver):
    uid = await driver.run(driver.pod(0), shape=Shape((("cpu", 64_000), ("pods", 1))))
    status = await driver.reach(uid)
    run = {"uid": uid, "job": 1, "node": "a"}
    requests = {"cpu": 64_000, "memory": 0, "pods": 1}
    assert driver.journal("start", "end") == [
        {"event": "start", **run, "name": "job-1", "requests": requests, "time": status.started_at},
        {"event": "end", **run, "reason": "completed", "time": status.ended_at},
    ]


async def run_on_gpus(driver, resource, amount, slot=NO_SLOT):
    """Return a new run's UID, and its devices as the journal has them."""
    launch = driver.launch(driver.pod(), shape=Shape(((resource, amount), ("pods", 1))))
    (uid,) = await driver.connector.create([launch._replace(gpu_slot=slot)])
    await driver.call("start", uid)
    return uid, driver.journal("start")[-1]["gpus"]


@pytest.mark.parametrize("rotate_bytes", [2**30, 1])
@with_open_driver
async def test_a_slot_keeps_its_device_across_restarts_until_its_last_run_ends(driver, rotate_bytes):
    whole, whole_gpus = await run_on_gpus(driver, GPU, 2)
    first, first_gpus = await run_on_gpus(driver, GPU_SHARE, 500, slot=7)
    await driver.call("stop", whole)
    await driver.close()
    driver.make_connector = lambda: SimulatedConnector(driver.node_file, driver.state_dir, rotate_bytes)
    await driver.open()
    for _ in range(8):
        await driver.call("abort", await driver.create(driver.pod()))
    assert bool(driver.journal("checkpoint")) == (rotate_bytes == 1)
    del driver.make_connector
    await driver.restart()
    assert (whole_gpus, first_gpus, driver.found[first].gpu_slot) == ([0, 1], [2], 7)
    second, second_gpus = await run_on_gpus(driver, GPU_SHARE, 500, slot=7)
    await driver.call("stop", first)
    assert (second_gpus, (await run_on_gpus(driver, GPU, 3))[1]) == ([2], [0, 1, 3])
    await driver.call("stop", second)
    assert (await run_on_gpus(driver, GPU, 1))[1] == [2]


@with_open_driver
async def test_the_journal_shows_an_overfilled_device(driver):
    for _ in range(2):
        await run_on_gpus(driver, GPU_SHARE, 600, slot=0)
    assert [(line["gpus"], line["requests"][GPU_SHARE]) for line in driver.journal("start")] == [([0], 600)] * 2


@with_open_driver
async def test_runs_from_a_journal_without_device_numbers_still_hold_devices(driver):
    await run_on_gpus(driver, GPU, 2)
    await driver.close()
    journal = driver.state_dir / "journal.jsonl"
    journal.write_text(re.sub(r',"gpus":\[0,1\]', "", journal.read_text()))
    assert "gpus" not in driver.journal("start")[0]
    await driver.open()
    assert (await run_on_gpus(driver, GPU_SHARE, 100, slot=0))[1] == [2]


@with_open_driver
async def test_a_refusing_node_starts_nothing(driver):
    uid = await driver.run(driver.pod(), node="broken")
    await driver.restart()
    assert (driver.statuses[uid].reason, driver.statuses[uid].message) == (EndReason.REFUSED, "bad-disk")
    assert driver.journal("start", "end") == []


@with_open_driver
async def test_a_slow_stop_carries_on_across_a_restart(driver):
    uid = await driver.run(driver.scripted_pod({"stop-seconds": 0.3}))
    assert await driver.phases("stop", uid) == [Phase.RUNNING]
    await driver.restart()
    status = await driver.reach(uid)
    assert status.reason is EndReason.CANCELLED
    assert status.ended_at - status.started_at >= 0.299


@with_open_driver
async def test_a_short_run_overtakes_a_long_one(driver):
    long = await driver.run(driver.scripted_pod({"duration": 1e12}))
    status = await driver.reach(await driver.run(driver.scripted_pod({"duration": 0.05})))
    assert status.ended_at - status.started_at == pytest.approx(0.05, abs=1e-4)
    assert driver.statuses[long].phase is Phase.RUNNING


@pytest.mark.parametrize(
    ("key", "value"), [("duration", "5m"), ("duration", "nan"), ("stop-seconds", -1), ("exit-code", 256), ("time", 1)]
)
@with_open_driver
async def test_a_bad_annotation_rejects_only_its_own_job(driver, key, value):
    launches = [driver.launch(driver.scripted_pod({key: value})), driver.launch(driver.pod())]
    refusal, uid = await driver.connector.create(launches)
    assert refusal.kind is RefusalKind.REJECTED
    assert f"simulated.berth/{key}" in refusal.message
    assert await driver.phases("start", uid) == [Phase.RUNNING]


@with_open_driver
async def test_runs_on_a_removed_node_are_lost(driver):
    running, inert = await driver.run(driver.pod()), await driver.create(driver.pod())
    driver.node_file.write_text("name,cpu,memory\nb,4,8Gi\n")
    await driver.restart()
    assert driver.found[running].status.reason is EndReason.NODE_LOST
    assert inert not in driver.found


@with_open_driver
async def test_a_torn_last_line_is_dropped(driver):
    first = await driver.run(driver.pod())
    await driver.close()
    with open(driver.state_dir / "journal.jsonl", "a") as journal:
        journal.write('{"event":"end","uid":"' + "x" * 1000)
    await driver.open()
    second = await driver.run(driver.pod())
    assert [line["uid"] for line in driver.journal("start", "end")] == [first, second]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("format.json", '{"version": 2}', "has format 2"),
        ("format.json", '{"version": 1, "connector": "local"}', 'runs of a "local" cluster'),
        ("journal.jsonl", "nonsense\nand a torn line", "line 1 is damaged"),
    ],
)
@with_open_driver
async def test_unreadable_state_is_refused_untouched(driver, name, content, message):
    await driver.close()
    (driver.state_dir / name).write_text(content)
    before = snapshot(driver.state_dir)
    with pytest.raises(InputError, match=message):
        await driver.open()
    assert snapshot(driver.state_dir) == before


@with_open_driver
async def test_overlapping_calls_share_one_sync(driver, monkeypatch):
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    await asyncio.gather(*(driver.create(driver.pod()) for _ in range(20)))
    assert len(syncs) == 1


@with_open_driver
async def test_a_full_disk_settles_nothing(driver, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    uid = await driver.create(driver.pod())
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        for call in (driver.call("start", uid), driver.call("start", uid), driver.create(driver.pod())):
            with pytest.raises(OSError, match="No space"):
                await call
    assert await driver.phases("start", uid) == [Phase.RUNNING]
    await driver.restart()
    assert list(driver.found) == [uid]
    assert driver.times_started(uid) == 1


@with_open_driver
async def test_disk_use_levels_off_and_live_runs_are_carried_over(driver):
    driver.make_connector = lambda: SimulatedConnector(driver.node_file, driver.state_dir, rotate_bytes=4096)
    await driver.restart()
    inert, running = await driver.create(driver.pod(7)), await driver.run(driver.pod())
    for number in range(100):
        uid = await driver.run(driver.scripted_pod({"duration": 1000 + number}))
        await driver.call("stop", uid)
        await driver.connector.forget([uid])
    await driver.restart()
    sizes = [path.stat().st_size for path in driver.state_dir.glob("journal*")]
    assert len(sizes) == KEPT_SEGMENTS + 1
    assert max(sizes) < 8192
    assert {uid: run.status.phase for uid, run in driver.found.items()} == {inert: Phase.INERT, running: Phase.RUNNING}
    await driver.call("start", inert)
    assert (await driver.reach(inert)).exit_code == 7
