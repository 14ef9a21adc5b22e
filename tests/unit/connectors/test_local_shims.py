"""Shims are forked and take run after run, and no run depends on any process but its own shim."""

import asyncio
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from berth_connectors import durable
from berth_connectors.local import fork_server, shim_pool
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.model import EndReason, Phase
from tests.support.connector_contract import until, with_open_driver
from tests.support.connector_drivers import LocalDriver
from tests.support.mesh import is_alive, wait_until
from tests.unit.connectors.test_local_recovery import is_let_go

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.fixture
def driver(tmp_path):
    return LocalDriver(tmp_path)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy of the shims' code, in which they wait for another run for as long as any test takes."""
    copy = tmp_path / "library" / "berth_connectors" / "local"
    for folder in ("local", "usage"):
        shutil.copytree(shim_pool._LIBRARIES / "berth_connectors" / folder, copy.with_name(folder))
    with open(copy / "fork_server.py", "a") as source:
        source.write("_IDLE_SECONDS = 3600\n")
    monkeypatch.setattr(shim_pool, "_LIBRARIES", copy.parents[1])
    return copy


def server_of(driver):
    found = psutil.process_iter(["ppid", "cmdline"])
    (server,) = [
        each
        for each in found
        if each.info["ppid"] == os.getpid() and str(driver.state_dir) in (each.info["cmdline"] or ())
    ]
    return server


async def gated(driver):
    """Start a run that ends once there is a file `go`. Return it with its shim's pid."""
    uid = await driver.run(driver.shell_pod(f"echo $PPID; until test -e '{driver.folder}/go'; do sleep 0.02; done"))
    return uid, int(await anext(driver.connector.read_log(uid, 0, follow=True)))


async def words(driver, script):
    return (await driver.log(await driver.run(driver.shell_pod(script)), follow=True)).decode().split()


@with_open_driver
async def test_a_shim_takes_one_run_after_another_and_keeps_nothing_of_the_last(library, driver):
    first = await words(driver, "echo $PPID")
    env = [{"name": "LEFT", "value": "over"}, {"name": "PATH", "value": "/nowhere"}]
    assert (
        await driver.reach(await driver.run(driver.command_pod({"command": ["true"], "env": env})))
    ).exit_code == 127
    await driver.call("stop", stopped := await driver.run(driver.shell_pod("setsid sleep 300 & sleep 300")))
    assert (await driver.reach(stopped)).reason is EndReason.CANCELLED
    assert await words(driver, "echo $PPID ${LEFT-clean}; ls /proc/$$/fd; true") == [*first, "clean", "0", "1", "2"]
    shim = psutil.Process(int(*first))
    await until(lambda: shim.num_fds() == 8)  # The standard ones, its socket, its pipe for signals and two of /proc.
    assert (shim.cwd(), shim.children()) == ("/", [])
    await driver.close()
    await until(lambda: not is_alive(shim.pid))
    await driver.open()


@pytest.mark.parametrize(
    "change",
    [
        lambda shim: shim.nice(shim.nice() + 1),
        lambda shim: shim.rlimit(resource.RLIMIT_NOFILE, (99, 99)),
        lambda shim: Path(f"/proc/{shim.pid}/oom_score_adj").write_text("777"),
    ],
    ids=["priority", "limit", "OOM score"],
)
@with_open_driver
async def test_what_is_done_to_one_jobs_shim_does_not_reach_the_next_job(library, driver, change):
    usual = await words(driver, show := "nice; ulimit -n; cat /proc/self/oom_score_adj")
    uid, its_shim = await gated(driver)
    change(psutil.Process(its_shim))
    (driver.folder / "go").touch()
    assert (await driver.reach(uid)).reason is EndReason.COMPLETED
    assert await words(driver, show) == usual


@with_open_driver
async def test_jobs_do_not_share_their_standard_input(library, driver):
    script = f"'{sys.executable}' -ISc 'import os; print(os.get_blocking(0)); os.set_blocking(0, False)'"
    assert [await words(driver, script) for _ in range(2)] == [["True"]] * 2


@with_open_driver
async def test_a_forgotten_runs_folder_serves_the_next_unless_the_run_was_stopped(driver):
    await driver.reach(first := await driver.run(driver.pod(3)))
    os.link(driver.state_dir / "runs" / first / "events", pipe := driver.folder / "pipe")
    await driver.connector.forget([first])
    second = await driver.run(driver.pod())
    assert pipe.samefile(driver.state_dir / "runs" / second / "events")
    await driver.reach(second, Phase.RUNNING)
    await driver.call("stop", second)
    assert (await driver.reach(second)).reason is EndReason.CANCELLED
    await driver.connector.forget([second])
    assert (await driver.reach(await driver.run(driver.pod(0)))).reason is EndReason.COMPLETED


@with_open_driver
async def test_a_shim_that_gets_no_run_exits_and_another_is_forked(driver):
    (first,) = await words(driver, "echo $PPID")
    await until(lambda: not is_alive(int(first)))
    assert await words(driver, "echo ran") == ["ran"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@with_open_driver
async def test_the_death_of_the_fork_server_or_of_one_shim_ends_no_other_run(library, driver, number):
    (spared, _), (doomed, its_shim) = await gated(driver), await gated(driver)
    (idle_shim,) = map(int, await words(driver, "echo $PPID"))
    for pid in (victims := (server_of(driver).pid, its_shim, idle_shim)):
        os.kill(pid, number)
    assert (await driver.reach(doomed)).reason is EndReason.NODE_LOST
    await until(lambda: not any(map(is_alive, victims)))
    assert await words(driver, "echo ran") == ["ran"]
    (driver.folder / "go").touch()
    assert (await driver.reach(spared)).reason is EndReason.COMPLETED


@with_open_driver
async def test_runs_go_on_and_start_while_the_code_is_being_replaced(library, driver):
    running, _ = await gated(driver)
    shutil.rmtree(library)
    assert await words(driver, "echo ran") == ["ran"]
    (driver.folder / "go").touch()
    assert (await driver.reach(running)).reason is EndReason.COMPLETED


@with_open_driver
async def test_a_fork_server_of_another_version_takes_no_run(driver, monkeypatch):
    monkeypatch.setattr(fork_server, "PROTOCOL", "earlier")
    await driver.restart()
    status = await driver.reach(uid := await driver.run(driver.pod(0)))
    assert (status.reason, driver.times_started(uid)) == (EndReason.REFUSED, 0)
    assert status.message.endswith("Berth was upgraded; restart this node's agent or worker")


def test_runs_that_start_or_end_together_share_their_flushes(tmp_path, monkeypatch):
    flushes, ended, apply = [], [], durable._apply
    monkeypatch.setattr(durable, "_apply", lambda database, rows: (apply(database, rows), flushes.append(len(rows))))
    uids, others = ([f"{name}-{number}" for number in range(8)] for name in ("stopped", "ending"))
    wait = f"until test -e '{tmp_path}/go'; do sleep 0.02; done"

    async def scenario():
        runner = ProcessRunner(tmp_path, lambda told: ended.extend(u for u in told if told[u].phase is Phase.ENDED))
        await runner.open()
        await runner.create(dict.fromkeys(uids, Command(["sleep", "300"], {"PATH": os.defpath})))
        await asyncio.gather(*(runner.start([uid, uid]) for uid in uids))
        assert flushes == [8, 8]
        await runner.stop(uids)
        await until(lambda: len(ended) == 8)
        assert flushes[2] == 8
        await runner.create(dict.fromkeys(others, Command(["/bin/sh", "-c", wait], {"PATH": os.defpath})))
        await runner.start(others)
        await until(lambda: all((tmp_path / "runs" / uid / "started").exists() for uid in others))
        flushes.clear()
        (tmp_path / "go").touch()
        # Without yielding, so that the runner hears of all eight ends at once.
        wait_until(lambda: all(is_let_go(tmp_path / "runs" / uid) for uid in others))
        await until(lambda: len(ended) == 16)
        await asyncio.gather(*(runner.forget([uid]) for uid in ended))
        assert flushes == [8, 16]
        await runner.close()

    asyncio.run(scenario())
