"""What a real process writes reaches its log, whatever it does with its output."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from berth_core.model import EndReason
from tests.support.connector_contract import until, with_open_driver
from tests.support.connector_drivers import LocalDriver

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper and /proc")


@pytest.fixture
def driver(tmp_path):
    return LocalDriver(tmp_path)


def gate(file):
    return f"until test -e '{file}'; do sleep 0.02; done"


async def first_piece(driver, uid):
    return await anext(driver.connector.read_log(uid, 0, follow=True))


@with_open_driver
async def test_reopening_its_output_erases_nothing_live_or_later(driver, tmp_path):
    uid = await driver.run(driver.shell_pod(f"echo one; {gate(tmp_path / 'go')}; echo two > /dev/stderr; echo three"))
    live = driver.connector.read_log(uid, 0, follow=True)
    assert await anext(live) == b"one\n"
    (tmp_path / "go").touch()
    assert b"".join([piece async for piece in live]) == b"two\nthree\n"
    assert await driver.log(uid) == b"one\ntwo\nthree\n"


@linux_only
@with_open_driver
async def test_all_output_is_in_the_log_when_the_run_reads_as_ended(driver):
    program = "import fcntl, os; fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 2**20); os.write(1, b'x' * 2**23); os._exit(0)"
    uid = await driver.run(driver.command_pod({"command": [sys.executable, "-S", "-c", program]}))
    await driver.reach(uid)
    assert (driver.state_dir / "output" / uid / "log").stat().st_size == 2**23


@linux_only
@pytest.mark.parametrize("script", ["exec sleep 300", "while :; do echo more; done"])
@with_open_driver
async def test_a_stranger_that_holds_the_pipe_does_not_keep_the_run_from_ending(driver, tmp_path, script):
    uid = await driver.run(driver.shell_pod(f"echo $$; {gate(tmp_path / 'go')}; echo last"))
    with open(f"/proc/{int(await first_piece(driver, uid))}/fd/1", "wb") as pipe:
        stranger = subprocess.Popen(["sh", "-c", script], stdout=pipe)
    try:
        (tmp_path / "go").touch()
        assert (await driver.reach(uid)).reason is EndReason.COMPLETED
    finally:
        stranger.kill()
        stranger.wait()
    assert b"last\n" in await driver.log(uid)


@linux_only
@with_open_driver
async def test_the_log_names_the_processes_that_were_left_and_killed(driver):
    script = "printf begun; seq 1000 > >(sleep 300 | sort -r > out)"
    uid = await driver.run(driver.command_pod({"command": ["bash", "-c", script]}))
    assert (await driver.reach(uid)).reason is EndReason.COMPLETED
    own, note = (await driver.log(uid)).decode().splitlines()
    assert own == "begun"
    assert note.startswith("berth: the command exited and left processes running, which were killed: bash")


@with_open_driver
async def fill_the_disk(driver, folder):
    script = f"echo first; {gate(folder / 'go')}; head -c 3000000 /dev/zero; touch {folder}/full; {gate(folder / 'on')}"
    uid = await driver.run(driver.shell_pod(f"{script}; echo last"))
    await first_piece(driver, uid)
    (driver.folder / "ballast").write_bytes(bytes(2**19))
    (folder / "go").touch()
    await until((folder / "full").exists)
    (driver.folder / "ballast").unlink()
    (folder / "on").touch()
    assert (await driver.reach(uid)).reason is EndReason.COMPLETED
    log = await driver.log(uid)
    lost = int(log.partition(b"[berth: ")[2].split()[0].replace(b",", b""))
    assert log.count(b"\0") + lost == 3_000_000
    assert b" bytes of this log were not kept: No space left on device]\n" in log
    assert log.endswith(b"last\n")

    uid = await driver.run(driver.shell_pod("head -c 3000000 /dev/zero && exit 3"))  # The disk stays full.
    assert (await driver.reach(uid)).exit_code == 3


def test_a_full_disk_neither_kills_a_run_nor_keeps_it_from_ending(tmp_path):
    if os.geteuid() or subprocess.run(["sh", "-c", "unshare --mount true"]).returncode:
        pytest.skip("mounting a small file system needs root and a mount namespace")
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs "$1/disk" && exec "$2" -m tests.unit.connectors.test_local_logs "$1"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", tmp_path, sys.executable]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    fill_the_disk(driver=LocalDriver(Path(sys.argv[1], "disk")), folder=Path(sys.argv[1]))
