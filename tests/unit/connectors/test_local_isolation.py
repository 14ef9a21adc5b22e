"""Ports, Unix accounts and cgroups, with real processes."""

import os
import re
import shutil
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from berth_connectors.interface import RefusalKind
from berth_connectors.local.accounts import find_accounts, open_work_root, require_private
from berth_connectors.local.cgroups import RUNS_CGROUP_VARIABLE, Cgroups, Limits
from berth_connectors.local.outputs import Outputs
from berth_core.errors import InputError
from berth_core.model import PORTS, EndReason, Phase, Shape
from tests.support.connector_contract import with_open_driver
from tests.support.connector_drivers import LocalDriver
from tests.support.mesh import wait_until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
needs_cgroups = pytest.mark.skipif(len(Cgroups().parents) < 2, reason="needs cpu and memory cgroups of its own")


@pytest.fixture
def work_dir():
    folder = Path(tempfile.mkdtemp(prefix="berth-work-"))
    folder.chmod(0o711)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def driver(request, work_dir):
    """Its folder is open to all, so that only the runner's own doing keeps a job out."""
    driver = LocalDriver(work_dir)
    driver.settings = {"workDir": work_dir / "work"} | getattr(request, "param", {})
    return driver


def configured(**settings):
    return pytest.mark.parametrize("driver", [settings], indirect=True, ids=[""])


def ports(count):
    return Shape(((PORTS, count), ("pods", 1)))


def limited(driver, script, **resources):
    return driver.command_pod({"command": ["sh", "-c", script], "resources": resources})


async def first_line(driver, uid):
    return (await anext(driver.connector.read_log(uid, 0, follow=True))).decode().strip()


@configured(ports="30110-30114")
@with_open_driver
async def test_no_two_live_runs_share_a_port_even_across_a_restart(driver):
    pod = driver.shell_pod("echo $BERTH_PORTS $BERTH_PORT_0 $BERTH_PORT_1; exec sleep 300")
    with socket.create_server(("127.0.0.1", 30112)):
        first = await driver.run(pod, shape=ports(2))
        await driver.restart()
        second = await driver.run(pod, shape=ports(2))
        lines = [(await first_line(driver, uid)).split() for uid in (first, second)]
        assert all(listed.split(",") == each for listed, *each in lines)
        assert sorted(lines[0][1:] + lines[1][1:]) == ["30110", "30111", "30113", "30114"]
        assert (await driver.create(pod, shape=ports(1))).kind == RefusalKind.BUSY
        await driver.call("stop", first)
        await driver.reach(first, Phase.ENDED)
        assert (await first_line(driver, await driver.run(pod, shape=ports(2)))).split() == lines[0]


@needs_root
@configured(users={"vision": "61001:61002"})
@with_open_driver
async def test_a_job_has_its_account_and_sees_only_its_own_folder(driver):
    other = await driver.run(driver.shell_pod("echo secret > kept; pwd"))
    others_folder = await first_line(driver, other)
    await driver.reach(other, Phase.ENDED)
    driver.settings["users"] = {"*": "61003"}
    await driver.restart()
    closed = f"{driver.state_dir}/format.json {others_folder}/kept {driver.folder}/work"
    script = f"""id -u; id -G; grep NoNewPrivs /proc/self/status; echo mine > $HOME/a; cat $PWD/a > /dev/stdout
        for path in {closed}; do test -r $path && echo can read $path; done"""
    log = await driver.log(await driver.run(driver.shell_pod(script)), follow=True)
    assert log.decode().split() == ["61003", "61003", "NoNewPrivs:", "1", "mine"]
    kept = Path(others_folder, "kept").stat()
    assert (kept.st_uid, kept.st_gid) == (61001, 61002)

    outputs = Outputs(driver.state_dir / "output", kept=0)
    outputs.retire(other)
    assert not os.path.exists(others_folder)


@needs_root
@configured(users={"somebody-else": "nobody"})
@with_open_driver
async def test_an_unmapped_user_is_refused(driver):
    refusal = await driver.create(driver.shell_pod("true"))
    assert refusal.kind == RefusalKind.REJECTED
    assert 'no Unix account for the user "vision"' in refusal.message


@needs_root
@pytest.mark.parametrize("name", ["root", "0", "5:0", "4294967295", "no-such-account", "", "-1"])
def test_a_mapping_must_name_an_ordinary_account(name):
    with pytest.raises(InputError, match='"ann" is mapped to'):
        find_accounts({"ann": name})


def test_open_secrets_and_unfit_work_folders_are_refused(work_dir):
    (token := work_dir / "token").touch()
    token.chmod(0o644)
    with pytest.raises(InputError, match="jobs could read"):
        require_private([token])
    work_dir.chmod(0o700)
    with pytest.raises(InputError, match="closed to them"):
        open_work_root(work_dir / "work", work_dir)
    work_dir.chmod(0o777)
    with pytest.raises(InputError, match="only root can write"):
        open_work_root(work_dir, work_dir)


@needs_cgroups
@with_open_driver
async def test_a_job_past_its_memory_limit_ends_as_out_of_memory(driver):
    uid = await driver.run(limited(driver, "head -c 200000000 /dev/zero | tail", limits={"memory": "16Mi"}))
    status = await driver.reach(uid, Phase.ENDED)
    assert (status.reason, status.exit_code) == (EndReason.OUT_OF_MEMORY, 137)
    assert status.use.peak_memory_bytes == pytest.approx(16 * 2**20, rel=0.05)
    assert re.search(r"it used 1[56][.\d]*Mi, and its limit is 16Mi", status.message)
    assert not (Cgroups().parents["memory"] / f"berth-{uid}").exists()


@needs_root
@needs_cgroups
@configured(users={"vision": "nobody"})
@with_open_driver
async def test_requests_cap_a_job_with_an_account(driver):
    uid = await driver.run(limited(driver, "while :; do :; done", requests={"cpu": "20m"}))
    await driver.reach(uid, Phase.RUNNING)
    group = Cgroups().parents["cpu"] / f"berth-{uid}"
    wait_until(lambda: "nr_throttled 0\n" not in (group / "cpu.stat").read_text())
    await driver.restart()
    await driver.call("stop", uid)
    await driver.reach(uid, Phase.ENDED)
    assert not group.exists()


def stand_in_cgroup(tmp_path, name, residents):
    """Plain files stand in for those of cgroup v2, with this process in worker.service."""
    (tmp_path / "cgroup").write_text("0::/worker.service\n")
    (tmp_path / "mountinfo").write_text(f"30 23 0:26 / {tmp_path} rw shared:4 - cgroup2 cgroup2 rw\n")
    (group := tmp_path / name).mkdir()
    (group / "cgroup.controllers").write_text("cpu io memory\n")
    (group / "cgroup.subtree_control").write_text("\n")
    (group / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in residents))
    return group


def test_limits_go_in_the_cgroup_that_is_set_aside_and_leave_the_workers_own_alone(tmp_path, monkeypatch):
    own = stand_in_cgroup(tmp_path, "worker.service", [os.getpid()])
    monkeypatch.setenv(RUNS_CGROUP_VARIABLE, str(tmp_path / "runs.service"))
    with pytest.raises(InputError, match=r"runs.service, which cannot hold runs.*Start berth-runs.service"):
        Cgroups(tmp_path)
    runs = stand_in_cgroup(tmp_path, "runs.service", [77])
    assert [group.path for group in Cgroups(tmp_path).plan("a", Limits(500, 4096))] == [f"{runs}/berth-a"]
    assert (runs / "berth-supervisor" / "cgroup.procs").read_text() == "77"
    assert [(group / "cgroup.subtree_control").read_text() for group in (runs, own)] == ["+cpu +memory", "\n"]


@pytest.fixture
def runs_cgroup():
    mounts = [each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "cgroup2"]
    if not mounts or not os.access(mounts[0], os.W_OK):
        pytest.skip("needs a cgroup v2 that it can write to")
    (group := Path(mounts[0], f"berth-test-{os.getpid()}")).mkdir()
    yield group
    wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text())
    for folder, _, _ in os.walk(group, topdown=False):
        os.rmdir(folder)


@with_open_driver
async def test_a_shim_and_its_job_leave_the_workers_cgroup(driver, runs_cgroup, monkeypatch):
    monkeypatch.setenv(RUNS_CGROUP_VARIABLE, str(runs_cgroup))
    await driver.restart()
    uid = await driver.run(driver.shell_pod("grep -h ^0:: /proc/$PPID/cgroup /proc/$$/cgroup"))
    assert (await driver.log(uid, follow=True)).decode().split() == [f"0::/{runs_cgroup.name}/berth-supervisor"] * 2


@pytest.mark.parametrize("alone", [True, False])
def test_version_2_is_used_only_by_a_process_alone_in_its_cgroup(tmp_path, alone, caplog):
    own = stand_in_cgroup(tmp_path, "worker.service", [os.getpid()] if alone else [os.getpid(), 1])
    planned = [(group.path, group.settings) for group in Cgroups(tmp_path).plan("a", Limits(500, 4096))]
    files = {"memory.max": "4096", "memory.swap.max": "0", "cpu.max": "50000 100000"}
    assert planned == ([(f"{own}/berth-a", files)] if alone else [])
    assert (own / "cgroup.subtree_control").read_text() == ("+cpu +memory" if alone else "\n")
    assert ("systemd cannot restart it" in caplog.text) == alone
