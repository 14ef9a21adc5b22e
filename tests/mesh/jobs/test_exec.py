"""Commands inside process jobs, and interactive ones, on this machine and on a worker."""

import asyncio
import io
import os
import tempfile

import psutil
import pytest

import berth
from berth_submit.api.execs import MAX_SESSIONS_PER_USER
from tests.support.mesh import Mesh, is_alive, wait_until
from tests.support.terminal import (
    Terminal,
    check_interactive_job,
    check_streams,
    check_terminal_and_hang_up,
    running_job,
)
from tests.support.users import client_with, make_token, revoke_token
from tests.support.workers import Worker, hosts_cluster

IS_ROOT = os.geteuid() == 0
on_both = pytest.mark.parametrize("place", ["here", "metal"])


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    (folder / "nodes.csv").write_text("name,cpu,memory\nsim-1,4,4Gi\n")
    with tempfile.TemporaryDirectory() as work:
        os.chmod(work, 0o711)
        accounts = {"users": {"*": "61001"}, "workDir": work} if IS_ROOT else {}
        clusters = [
            {"name": "here", "connector": "local", **accounts},
            hosts_cluster(),
            {"name": "closed", "connector": "local", "allowExec": False},
            {"name": "paper", "connector": "simulated", "nodes": "nodes.csv"},
        ]
        with Mesh(folder, {"clusters": [each | {"labels": {"is": each["name"]}} for each in clusters]}) as mesh:
            mesh.worker = Worker(mesh, "w1").joined()
            yield mesh


@pytest.fixture
def client(mesh):
    return mesh.client()


def job_in(client, place, **fields):
    return running_job(client, cluster_selector=f"is={place}", **fields)


def refusal(client, job_id):
    with pytest.raises(berth.BerthError) as caught:
        client.exec(job_id, ["true"])
    return caught.value.reason, str(caught.value)


@on_both
def test_a_command_has_its_own_streams_terminal_and_status(mesh, client, place):
    job_id = job_in(client, place)
    check_streams(mesh, client, job_id)
    check_terminal_and_hang_up(mesh, client, job_id)
    assert b"".join(chunk.data for chunk in client.logs(job_id)) == b""


@on_both
def test_a_command_is_inside_the_job_and_nothing_of_it_outlives_the_job(client, place):
    facts = "id; pwd; env | sort; cat /proc/self/cgroup; grep NoNewPrivs /proc/self/status"
    script = f"({facts}) > facts; mv facts done; sleep 300 & wait"
    job_id = job_in(client, place, script=script, env={"A": "b"}, limits={"memory": "256Mi"})
    own = wait_until(lambda: client.exec(job_id, ["cat", "done"]).stdout)
    assert client.exec(job_id, ["sh", "-c", f"({facts})"]).stdout == own
    assert (b"uid=61001" in own) == (IS_ROOT and place == "here")

    left = int(client.exec(job_id, ["sh", "-c", "setsid sleep 300 & echo $!"]).stdout)
    assert is_alive(left)
    client.cancel(job_id)
    assert client.wait(job_id).state == "cancelled"
    assert not psutil.pid_exists(left)
    assert refusal(client, job_id) == ("NOT_RUNNING", f"job {job_id} has ended (cancelled), so nothing can run in it.")


@on_both
def test_an_interactive_job_ends_as_its_command_does(mesh, client, place):
    check_interactive_job(mesh, client, "--cluster-selector", f"is={place}")


def test_an_interactive_job_ends_with_its_client_and_says_so(mesh, client):
    arguments = ("run", "-it", "--cluster-selector", "is=metal", "--", "sh", "-c", "echo $BERTH_JOB_ID $$.; sleep 300")
    with Terminal(mesh, *arguments) as terminal:
        job_id, pid = terminal.expect(r"(\d+ \d+)\.").split()
    job = client.wait(job_id, timeout=60)
    assert (job.state, len(job.runs), is_alive(int(pid))) == ("failed", 1, False)
    assert "its client went away" in mesh.cli("get", job_id).stdout


def test_an_interactive_job_is_one_attended_command_where_that_is_allowed(mesh, client):
    assert "--detach" in mesh.cli("run", "-itd", "--", "sh", check=False).stderr
    marked = {"annotations": {"berth/interactive": "true"}}
    for fields, words in (({"group": berth.GroupSpec(2)}, "one client"), ({"retries": 1}, "at most once")):
        with pytest.raises(berth.InvalidRequestError, match=words):
            client.submit(berth.JobSpec(["sh"], **marked, **fields))
    with Terminal(mesh, "run", "-it", "--cluster-selector", "is=closed", "--", "sh") as terminal:
        job_id = terminal.expect(r"job (\d+) is waiting.*not run interactive jobs")
        terminal.type("\x03")
        assert terminal.exit_status() == 130
    assert client.get(job_id).state == "cancelled"


def test_each_refusal_says_why(client):
    assert refusal(client, job_in(client, "closed"))[0] == "EXEC_IS_OFF"
    assert "simulated" in refusal(client, job_in(client, "paper"))[1]
    waiting = {"requests": {"memory": "1Pi"}}
    assert "is queued" in refusal(client, client.submit(berth.JobSpec(["true"], **waiting)))[1]
    group = client.submit(berth.JobSpec(["true"], group=berth.GroupSpec(2), **waiting))
    assert f"such as {next(client.list(group=group)).id};" in refusal(client, group)[1]
    for command in ([], [""], ["a\0"], ["x" * 70_000]):
        with pytest.raises(berth.InvalidRequestError, match="command"):
            client.exec(group, command)


@pytest.mark.parametrize(
    ("place", "outcome"), [("here", 3), ("metal", 3), ("closed", "EXEC_IS_OFF"), ("paper", "NO_PROCESSES")]
)
def test_input_that_is_left_unread_hides_neither_the_exit_code_nor_a_refusal(mesh, client, place, outcome):
    job_id = job_in(client, place)

    async def outcomes():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as twin:
            calls = (twin.exec(job_id, ["sh", "-c", "exit 3"], input=bytes(2**22)) for _ in range(20))
            ends = await asyncio.gather(*calls, return_exceptions=True)
        return {end.reason if isinstance(end, berth.BerthError) else end.exit_code for end in ends}

    assert asyncio.run(outcomes()) == {outcome}


def test_only_the_owner_and_administrators_get_in_and_only_while_their_token_lasts(mesh, client):
    token = make_token(mesh, "ann")
    with client_with(mesh, token) as ann, client_with(mesh, make_token(mesh, "bob")) as bob:
        job_id = job_in(ann, "here")
        assert refusal(bob, job_id)[0] == "NOT_THE_OWNER"
    assert client.exec(job_id, ["true"]).exit_code == 0
    env = {"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": token}
    command = mesh.spawn("exec", job_id, "--", "sh", "-c", "echo $$; exec sleep 300 # secret", env=env)
    pid = int(command.stdout.readline())
    revoke_token(mesh, "ann")
    assert (command.wait(60), "revoked" in command.stderr.read()) == (1, True)
    wait_until(lambda: not is_alive(pid))
    assert f"ann runs 'sh' in job {job_id}, with token test" in mesh.log("submit")
    assert "secret" not in mesh.log("submit")


def test_the_asyncio_client_streams_and_a_user_has_only_so_many_commands_open(mesh, client):
    job_id = job_in(client, "metal")

    async def main():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as twin:
            output = io.BytesIO()
            result = await twin.exec(job_id, ["sh", "-c", "cat; echo e >&2"], input=b"\0\xff", stdout=output)
            assert (result, output.getvalue()) == (berth.ExecResult(0, b"", b"e\n"), b"\0\xff")
            with pytest.raises(berth.WaitTimeoutError):
                await twin.exec(job_id, ["sleep", 300], timeout=0.2)
            calls = [asyncio.create_task(twin.exec(job_id, ["sleep", 300])) for _ in range(MAX_SESSIONS_PER_USER + 1)]
            with pytest.raises(berth.OverloadedError, match="commands open"):
                await asyncio.gather(*calls)
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)

    asyncio.run(main())


def test_a_killed_worker_takes_its_commands_along_and_leaves_the_job(mesh, client):
    job_id = job_in(client, "metal")
    command = mesh.spawn("exec", job_id, "--", "sh", "-c", "trap '' HUP; echo $$; exec sleep 300")
    pid = int(command.stdout.readline())
    mesh.worker.kill()
    assert (command.wait(60), "broke off" in command.stderr.read()) == (1, True)
    wait_until(lambda: not is_alive(pid))
    mesh.worker.start().joined()
    assert client.exec(job_id, ["echo", "again"]).stdout == b"again\n"


def test_a_client_that_does_not_read_holds_its_command_up(mesh, client):
    command = mesh.spawn("exec", job_in(client, "metal"), "--", "sh", "-c", "echo $$; exec head -c 200M /dev/zero")
    writer, counts = psutil.Process(int(command.stdout.readline())), [-1]

    def has_stalled():
        counts.append(writer.io_counters().write_chars)
        return len(set(counts[-3:])) == 1

    wait_until(has_stalled, interval=0.2)
    assert counts[-1] < 50 * 2**20
    command.kill()


def test_an_interactive_shell_has_job_control_and_its_use_is_the_jobs(mesh, client):
    with Terminal(mesh, "run", "-it", "--cluster-selector", "is=metal", "--", "bash", "--norc") as terminal:
        terminal.type("echo job $BERTH_JOB_ID.; sh -c 'echo $((6 * 7)); while :; do :; done'\r")
        job_id = terminal.expect(r"job (\d+)\.")
        terminal.expect(r"42\r")
        wait_until(lambda: any((each.use.cpu_millicores or 0) > 100 for each in client.measure()), interval=0.2)
        terminal.type("\x1a")
        terminal.expect("Stopped")
        client.cancel(job_id)
        terminal.expect("was cancelled")
        assert terminal.exit_status() != 0
