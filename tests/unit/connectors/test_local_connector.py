import asyncio
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from berth_connectors.interface import RefusalKind
from berth_connectors.local.outputs import PIECE_BYTES
from berth_connectors.local.pods import expand
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import InputError
from berth_core.model import GPU, EndReason, Phase, Shape
from tests.support.connector_contract import PATIENCE_SECONDS, until, with_open_driver
from tests.support.connector_drivers import LocalDriver

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper and /proc")
# Prints the pids of a plain child, one in a session of its own, and a daemon with no environment.
SCATTER = "sleep 300 & a=$!; setsid sleep 300 & b=$!; c=$(env -i setsid sleep 300 >/dev/null & echo $!); echo $a $b $c"


@pytest.fixture
def driver(tmp_path):
    return LocalDriver(tmp_path)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def gpus(count):
    return Shape(((GPU, count), ("pods", 1)))


async def first_line(driver, uid):
    log = b""
    async with asyncio.timeout(PATIENCE_SECONDS):
        async for piece in driver.connector.read_log(uid, 0, follow=True):
            if b"\n" in (log := log + piece):
                break
    return log.decode().partition("\n")[0]


async def printed_pids(driver, uid):
    return [int(word) for word in (await first_line(driver, uid)).split()]


async def output(driver, pod, **options):
    return (await driver.log(await driver.run(pod, **options), follow=True)).decode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$(A)-$(A)", "1-1"),
        ("$$(A)", "$(A)"),
        ("$$$(A)", "$1"),
        ("$(MISSING) $A $(A $", "$(MISSING) $A $(A $"),
        ("$(B)", "$(A)"),
    ],
)
def test_variables_expand_as_in_kubernetes(text, expected):
    assert expand(text, {"A": "1", "B": "$(A)"}) == expected


@with_open_driver
async def test_the_log_merges_both_streams_and_outlives_the_run(driver):
    uid = await driver.run(driver.shell_pod("echo out; echo err >&2; head -c 600000 /dev/zero"))
    expected = b"out\nerr\n" + bytes(600_000)
    assert await driver.log(uid, follow=True) == expected
    await driver.connector.forget([uid])
    await driver.restart()
    pieces = [piece async for piece in driver.connector.read_log(uid, 4, follow=True)]
    assert b"".join(pieces) == expected[4:]
    assert max(map(len, pieces)) <= PIECE_BYTES
    assert await driver.log(uid, offset=2**63) == b""
    assert await driver.log(f"../output/{uid}") == b""


@with_open_driver
async def test_a_job_gets_a_clean_environment(driver, monkeypatch):
    for name in ("BERTH_TOKEN", "BERTH_STATE_DIR", "OTEL_EXPORTER_OTLP_HEADERS", "SOME_CLOUD_KEY"):
        monkeypatch.setenv(name, "secret")
    await driver.restart()
    env = [{"name": "A", "value": "é"}, {"name": "B", "value": "$(A)$(C)"}, {"name": "C"}]
    text = await output(driver, driver.command_pod({"command": ["env"], "args": ["D=$(B)"], "env": env}))
    assert "secret" not in text
    assert {"B=é$(C)", "C=", "D=é$(C)", "BERTH_JOB_ID=1", "BERTH_JOB_NAME=job-1", "PYTHONUNBUFFERED=1"} <= set(
        text.splitlines()
    )


@linux_only
@with_open_driver
async def test_a_job_inherits_no_descriptors_or_signal_settings(driver):
    previous = signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    try:
        with open(os.devnull) as leak:
            os.set_inheritable(leak.fileno(), True)
            await driver.restart()
            descriptors = await output(driver, driver.shell_pod("ls /proc/$$/fd; true"))
            masks = await output(driver, driver.command_pod({"command": ["grep", "^Sig[IB]", "/proc/self/status"]}))
    finally:
        signal.signal(signal.SIGQUIT, previous)
    assert descriptors.split() == ["0", "1", "2"]
    # The C library keeps signals 32 and 33 for itself.
    assert [int(mask, 16) % 2**31 for mask in masks.split()[1::2]] == [0, 0]


@with_open_driver
async def test_the_callers_folder_and_path_count_only_on_the_callers_host(driver, tmp_path):
    (tmp_path / "sub").mkdir()
    container = {"command": ["/bin/sh", "-c", "pwd; echo $PATH"]}
    caller = {"berth/caller-dir": str(tmp_path), "berth/caller-path": "/mine"}
    here = caller | {"berth/caller-host": socket.gethostname()}
    assert await output(driver, driver.command_pod(container, here)) == f"{tmp_path}\n/mine\n"
    assert f"{tmp_path}/sub\n" in await output(driver, driver.command_pod(container | {"workingDir": "sub"}, here))
    elsewhere = await output(driver, driver.command_pod(container, caller | {"berth/caller-host": "another"}))
    assert elsewhere == f"{driver.state_dir}/output/{driver.uids[-1]}/work\n{os.environ['PATH']}\n"


@pytest.mark.parametrize(
    ("container", "code", "message"),
    [
        ({"command": ["no-such-command"]}, 127, 'cannot run "no-such-command": command not found'),
        ({"command": ["/dev/null"]}, 126, 'cannot run "/dev/null": Permission denied'),
        ({"command": ["true"], "workingDir": "/no/such"}, 127, 'cannot enter the working folder "/no/such"'),
        ({"command": ["true"], "workingDir": "/dev/null"}, 126, "Not a directory"),
        ({"command": ["echo", "a\0b"]}, 126, "null byte"),
        ({"command": [""]}, 126, 'cannot run ""'),
    ],
)
@with_open_driver
async def test_a_command_that_cannot_start_says_why(driver, container, code, message):
    uid = await driver.run(driver.command_pod(container))
    status = await driver.reach(uid)
    assert (status.reason, status.exit_code) == (EndReason.START_FAILED, code)
    assert message in status.message
    assert await driver.log(uid) == f"berth: {status.message}\n".encode()


@pytest.mark.parametrize(
    ("container", "message"),
    [
        ({"image": "alpine", "command": ["true"]}, 'the image "alpine"'),
        ({}, "no command"),
        ({"command": ["true"], "env": [{"name": "A", "valueFrom": {}}]}, "valueFrom"),
        ({"command": ["true"], "env": [{"name": "BERTH_RUN_ID", "value": "x"}]}, "Berth sets BERTH_RUN_ID"),
    ],
)
@with_open_driver
async def test_what_cannot_be_honoured_is_rejected(driver, container, message):
    refusal = await driver.create(driver.command_pod(container))
    assert refusal.kind is RefusalKind.REJECTED
    assert message in refusal.message


@with_open_driver
async def test_death_by_a_signal_is_128_plus_its_number(driver):
    status = await driver.reach(await driver.run(driver.shell_pod("kill -KILL 0")))
    assert (status.reason, status.exit_code) == (EndReason.FAILED, 137)


@pytest.mark.parametrize(("trap", "grace", "code"), [("exit 5", 300, 5), ("", 1, 137), ("exit 5", 0, 137)])
@with_open_driver
async def test_cancel_asks_first_and_kills_after_the_grace_period(driver, trap, grace, code):
    script = f"trap '{trap}' TERM; echo ready; while :; do sleep 0.05; done"
    uid = await driver.run(driver.shell_pod(script, terminationGracePeriodSeconds=grace))
    await first_line(driver, uid)
    await driver.call("stop", uid)
    status = await driver.reach(uid)
    assert (status.reason, status.exit_code) == (EndReason.CANCELLED, code)


@linux_only
@pytest.mark.parametrize(("ending", "reason"), [("wait", EndReason.CANCELLED), ("exit 0", EndReason.COMPLETED)])
@with_open_driver
async def test_no_process_outlives_its_run(driver, ending, reason):
    uid = await driver.run(driver.shell_pod(f"{SCATTER}; {ending}", terminationGracePeriodSeconds=2))
    pids = await printed_pids(driver, uid)
    if reason is EndReason.CANCELLED:
        await driver.call("stop", uid)
    assert (await driver.reach(uid)).reason is reason
    assert [is_alive(pid) for pid in pids] == [False] * 3


@linux_only
@pytest.mark.parametrize("agent_is_down", [False, True])
@with_open_driver
async def test_a_run_whose_shim_dies_is_lost_once_nothing_of_it_lives(driver, agent_is_down):
    script = "a=$(setsid sleep 300 >/dev/null & echo $!); echo $PPID $$ $a; exec env -i sleep 300"
    uid = await driver.run(driver.shell_pod(script))
    shim, *pids = await printed_pids(driver, uid)
    await driver.reach(uid, Phase.RUNNING)
    if agent_is_down:
        await driver.close()
    os.kill(shim, signal.SIGKILL)
    if agent_is_down:
        await until(lambda: not is_alive(shim))
        await driver.open()
    assert (await driver.reach(uid)).reason is EndReason.NODE_LOST
    assert [is_alive(pid) for pid in pids] == [False] * 2


@with_open_driver
async def test_a_job_that_exits_0_as_the_machine_shuts_down_is_lost(driver, caplog):
    uid = await driver.run(driver.shell_pod("trap 'exit 0' TERM; echo $PPID $$; while :; do sleep 0.05; done"))
    shim, job = map(psutil.Process, await printed_pids(driver, uid))
    shim.suspend()  # As init does, so that all are signalled at one moment.
    shim.terminate()
    job.terminate()
    await until(lambda: not is_alive(job.pid))
    shim.resume()
    status = await driver.reach(uid)
    assert (status.reason, status.exit_code) == (EndReason.NODE_LOST, 0)
    assert f"run {uid} ended as node_lost: its supervising process was told to stop" in caplog.text


@with_open_driver
async def test_each_stop_leaves_a_line_with_its_cause_even_if_the_agent_was_down(driver, caplog):
    caplog.set_level("INFO")
    asked, orphaned = await driver.run(driver.pod()), await driver.run(driver.shell_pod("echo $PPID; exec sleep 300"))
    await driver.call("stop", asked)
    await driver.call("stop", asked)
    os.kill(*await printed_pids(driver, orphaned), signal.SIGKILL)
    await driver.reach(orphaned)
    await driver.connector.forget([orphaned])
    late = await driver.run(driver.pod(activeDeadlineSeconds=1))
    await driver.close()
    await until((driver.state_dir / "runs" / late / "result").exists)
    await driver.open()
    await driver.reach(late)
    assert [line for line in caplog.messages if "run " in line] == [
        f"stopping run {asked}, as the scheduler has asked",
        f"run {orphaned} ended as node_lost: its supervising process was killed, or the machine restarted",
        f"run {late} ended as time_limit: passed its time limit of 1 s",
    ]


@with_open_driver
async def test_a_run_whose_shim_dies_in_its_grace_period_ends_as_stopped(driver):
    uid = await driver.run(driver.shell_pod("trap '' TERM; echo $PPID $$; exec sleep 300"))
    shim, pid = await printed_pids(driver, uid)
    await driver.call("stop", uid)
    os.kill(shim, signal.SIGKILL)
    assert ((await driver.reach(uid)).reason, is_alive(pid)) == (EndReason.CANCELLED, False)


@with_open_driver
async def test_a_shim_that_cannot_start_is_the_nodes_fault(driver, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    await driver.restart()
    status = await driver.reach(await driver.run(driver.pod(0)))
    assert status.reason is EndReason.REFUSED
    assert "/no/such/python" in status.message


AGENT = """
import asyncio, os, pathlib, signal, sys
from tests.support.connector_drivers import LocalDriver

async def main():
    driver = LocalDriver(pathlib.Path(sys.argv[1]))
    await driver.open()
    await driver.run(driver.shell_pod(f"until test -e '{driver.folder}/go'; do sleep 0.02; done; echo done; exit 4"))
    os.killpg(0, signal.SIGKILL)

asyncio.run(main())
"""


@with_open_driver
async def test_a_run_outlives_the_killing_of_its_agents_process_group(driver, tmp_path):
    await driver.close()
    agent = subprocess.run(
        [sys.executable, "-c", AGENT, tmp_path], cwd=Path(__file__).parents[3], start_new_session=True, check=False
    )
    await driver.open()
    (tmp_path / "go").touch()
    assert agent.returncode == -signal.SIGKILL
    (uid,) = driver.found
    assert (await driver.reach(uid)).exit_code == 4
    assert await driver.log(uid) == b"done\n"


@with_open_driver
async def test_each_job_gets_its_own_gpus(driver, tmp_path, monkeypatch):
    nvidia_smi = tmp_path / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\nfor i in 0 1 2 3; do echo $i, GPU-$i, Tesla T4; done\n")
    nvidia_smi.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3")
    await driver.restart()
    (node,) = driver.nodes.values()
    assert (node.capacity[GPU], node.labels["nvidia.com/gpu.product"]) == (3, "Tesla-T4")
    show = driver.shell_pod("echo [${CUDA_VISIBLE_DEVICES-unset}]")
    holder = await driver.create(show, shape=gpus(2))
    await driver.restart()
    assert (await driver.create(show, shape=gpus(2))).kind is RefusalKind.CONFLICT
    assert await output(driver, show, shape=gpus(1)) == "[3]\n"
    assert await output(driver, show) == "[]\n"
    await driver.call("abort", holder)
    assert await output(driver, show, shape=gpus(3)) == "[1,2,3]\n"


@with_open_driver
async def test_the_number_of_threads_follows_the_cpu_request_unless_the_job_sets_it(driver):
    async def threads(env=(), **resources):
        container = {"command": ["sh", "-c", "echo $${OMP_NUM_THREADS-unset}"], "resources": resources, "env": env}
        return (await output(driver, driver.command_pod(container))).strip()

    assert [await threads(requests={"cpu": cpu}) for cpu in ("100m", "1", 2.5, "0")] == ["1", "1", "3", "unset"]
    assert await threads(requests={"cpu": "1"}, limits={"cpu": "2"}) == "1"
    assert (await threads(limits={"cpu": "2"}), await threads()) == ("2", "unset")
    assert await threads([{"name": "OMP_NUM_THREADS", "value": "7"}], requests={"cpu": "1"}) == "7"


@with_open_driver
async def test_the_configuration_overrides_what_is_found(driver):
    driver.settings = {"capacity": {"cpu": 64, "example.com/licence": 2}, "nodeLabels": {"desk": "east"}}
    await driver.restart()
    node = driver.nodes[socket.gethostname()]
    assert (node.capacity["cpu"], node.capacity["example.com/licence"], node.labels["desk"]) == (64_000, 2, "east")
    driver.settings = {"capacity": {"memory": "8 GB"}}
    with pytest.raises(InputError, match=r'cluster "here".*memory.*8Gi'):
        await driver.restart()


def test_only_the_newest_outputs_are_kept(tmp_path):
    async def scenario():
        for uid in ("a", "b", "c"):
            runner = ProcessRunner(tmp_path, lambda statuses: None, kept_outputs=2)
            await runner.open()
            await runner.create({uid: Command(["/bin/sh", "-c", "echo hi > made"], {})})
            await runner.start([uid])
            assert [piece async for piece in runner.read_log(uid, 0, follow=True)] == []
            await runner.forget([uid])
            await runner.close()

    asyncio.run(scenario())
    assert sorted(path.parts[-3] for path in tmp_path.glob("output/*/work/made")) == ["b", "c"]
    assert list((tmp_path / "runs").iterdir()) == []
