"""`berth up` and `berth down`."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys

import psutil
import pytest

from berth.supervisor.files import MeshDir
from berth.supervisor.log_file import MAX_LOG_BYTES, append_to_log
from berth.supervisor.ports import Ports
from berth_connectors.gangs import GANG_PORTS
from berth_runtime.port_ranges import WORKER_LISTEN_PORTS
from tests.support.jobs import shell, until_exists
from tests.support.mesh import BERTH, is_alive, wait_until

COLD_START = True  # These tests look at command lines and memory.
ONE_CPU = {"clusters": [{"name": "local", "connector": "local", "capacity": {"cpu": 1}}]}
SERVICES = ["submit", "sampler", "decision", "commit", "rebalancer", "agent-local"]


def processes_of(mesh):
    config = str(mesh.state_dir / "mesh.yaml")
    return [process for process in psutil.process_iter(["cmdline"]) if config in (process.info["cmdline"] or ())]


def test_with_no_configuration_this_machine_is_the_cluster(mesh):
    assert [(each.name, each.connector, each.ready) for each in mesh.client().clusters()] == [("local", "local", True)]
    assert list(mesh.pids()) == ["supervisor", *SERVICES]
    roles = [psutil.Process(mesh.pids()[name]).cmdline()[5] for name in SERVICES]
    assert roles == [name.removesuffix("-local") for name in SERVICES]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (mesh.state_dir, mesh.state_dir / "token")]
    assert modes == [0o700, 0o600]


def test_the_supervisor_is_light(mesh):
    supervisor = psutil.Process(mesh.pids()["supervisor"])
    assert supervisor.num_threads() == 1
    assert supervisor.memory_info().rss < 40 * 2**20


def test_a_second_up_is_refused(mesh):
    pids = mesh.pids()
    result = mesh.up(check=False)
    assert result.returncode == 1
    assert f"already running in {mesh.state_dir} (process {pids['supervisor']})" in result.stderr
    assert mesh.pids() == pids


@pytest.mark.parametrize("service", SERVICES)
def test_a_killed_service_is_restarted(mesh, service):
    others = {name: pid for name, pid in mesh.pids().items() if name != service}
    mesh.kill(service)
    assert mesh.cli("run", "--", "echo", "again").stdout == "again\n"
    assert others.items() < mesh.pids().items()
    assert f"{service} was ended by signal 9" in mesh.log("supervisor")


def test_in_the_foreground_it_prints_ready_and_stops_on_ctrl_c(make_mesh):
    mesh = make_mesh(start=False)
    (mesh.folder / "berth").mkdir()
    (mesh.folder / "berth" / "__init__.py").write_text("raise SystemExit('shadowed')")
    up = mesh.spawn(*mesh.up_arguments())
    assert up.stdout.readline() == f"ready at {mesh.address}\n"
    pids = mesh.pids()
    assert pids["supervisor"] == up.pid

    up.send_signal(signal.SIGINT)

    assert (up.wait(), up.stderr.read()) == (0, "")
    assert not any(map(is_alive, pids.values()))
    assert "berth up" in mesh.cli("list", check=False).stderr
    assert "nothing is running" in mesh.down().stdout


def test_a_job_and_its_followers_outlive_down_and_up(make_mesh, tmp_path):
    mesh = make_mesh()
    run = mesh.spawn("run", "--", "sh", "-c", f"echo $$; {until_exists(tmp_path / 'go')}; echo done; exit 5")
    job_pid, pids = int(run.stdout.readline()), mesh.pids()

    assert mesh.down().stdout == "stopped\n"
    assert not any(map(is_alive, pids.values()))
    assert is_alive(job_pid)
    mesh.up()
    (tmp_path / "go").touch()

    assert (run.stdout.read(), run.wait()) == ("done\n", 5)


def in_a_deleted_folder(mesh, *arguments):
    script = 'mkdir gone && cd gone && rmdir ../gone && exec "$@"'
    command = ["sh", "-c", script, "sh", *BERTH, *map(str, arguments)]
    return subprocess.Popen(command, cwd=mesh.folder, env=mesh.env, stderr=subprocess.PIPE, text=True)


def test_an_agent_restarts_and_a_worker_starts_though_their_folder_was_deleted(make_mesh):
    mesh = make_mesh({"clusters": [{"name": "metal", "connector": "hosts"}]}, start=False)
    (typed_in := mesh.folder / "typed-in").mkdir()
    arguments = [mesh.folder / word if word == "berth.yaml" else word for word in mesh.up_arguments()]
    mesh.cli(*arguments, "--detach", cwd=typed_in, env={"PYTHONPATH": "."}, timeout=150)
    typed_in.rmdir()
    mesh.kill("agent-metal")

    with in_a_deleted_folder(mesh, "worker", "--no-isolation", "--job-dir", mesh.folder / "jobs") as worker:
        try:
            assert mesh.cli("run", "--", "echo", "again").stdout == "again\n"
        finally:
            worker.terminate()
    assert mesh.log("supervisor").count("restarting it") == 1


def test_a_relative_path_in_a_deleted_folder_is_explained(make_mesh):
    with in_a_deleted_folder(make_mesh(start=False), "up", "--detach", "--state-dir", "state") as up:
        assert up.stderr.read() == "error: the current folder has been removed; change to another\n"


def test_after_kill_9_of_everything_nothing_is_lost_or_started_twice(make_mesh, tmp_path):
    mesh, starts = make_mesh(ONE_CPU), tmp_path / "starts"
    client = mesh.client()
    running = client.submit(shell(f"echo first >> {starts}; {until_exists(tmp_path / 'go')}", requests={"cpu": 1}))
    wait_until(starts.exists)
    queued = client.submit_many(shell(f"echo {number} >> {starts}", requests={"cpu": 1}) for number in range(5)).ids

    mesh.kill_all()
    assert "berth up" in mesh.cli("list", check=False).stderr
    mesh.up()

    assert [client.get(job).state for job in queued] == ["queued"] * 5
    (tmp_path / "go").touch()
    jobs = client.wait_many([running, *queued], timeout=90)
    assert [(job.state, len(job.runs)) for job in jobs] == [("succeeded", 1)] * 6
    assert sorted(starts.read_text().split()) == ["0", "1", "2", "3", "4", "first"]


def test_services_do_not_outlive_a_killed_supervisor(make_mesh):
    mesh = make_mesh()
    pids = mesh.pids()
    os.kill(pids["supervisor"], signal.SIGKILL)
    if sys.platform != "linux":
        mesh.down()
    assert wait_until(lambda: not any(map(is_alive, pids.values())))


def test_leftovers_are_ended_only_when_they_are_surely_this_meshs(make_mesh):
    mesh = make_mesh(start=False)
    folder, ports = MeshDir(mesh.state_dir), Ports()
    folder.prepare()
    folder.lock.touch()
    services = {name: ports.any() for name in SERVICES[:4]}
    for config in (folder.config, mesh.folder / "other.yaml"):
        config.write_text(json.dumps({"services": services}))
    ours = mesh.spawn("serve", "decision", "--config", folder.config)
    stranger = mesh.spawn("serve", "decision", "--config", mesh.folder / "other.yaml", "--listen", ports.any())
    assert all("serves" in process.stderr.readline() for process in (ours, stranger))
    folder.pids.write_text(json.dumps({"supervisor": stranger.pid, "decision": ours.pid, "commit": stranger.pid}))

    mesh.up()

    assert (ours.poll(), stranger.poll()) == (0, None)


def test_a_service_that_cannot_start_fails_up_in_its_own_words(make_mesh):
    mesh = make_mesh({"clusters": [{"name": "sim", "connector": "simulated", "nodes": "missing.csv"}]}, start=False)

    result = mesh.up(check=False)

    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: agent-sim did not start: ")
    assert str(mesh.folder / "missing.csv") in result.stderr
    assert processes_of(mesh) == []
    assert not (mesh.state_dir / "address").exists()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"cluster": []}, 'berth.yaml: cluster: unknown key; did you mean "clusters"?'),
        ({"plugins": {"filter": ["NoSuchPlugin"]}}, "NoSuchPlugin"),
        ({"services": {"agents": {"nowhere": "127.0.0.1:7444"}}}, "services.agents.nowhere"),
    ],
)
def test_a_bad_configuration_starts_nothing(make_mesh, config, words):
    mesh = make_mesh(config, start=False)
    result = mesh.up(check=False)
    assert result.returncode == 1
    assert words in result.stderr
    assert not (mesh.state_dir / "ledger.db").exists()


@pytest.mark.parametrize(("address", "words"), [("0.0.0.0:7443", "no TLS"), ("7443", "write HOST:PORT")])
def test_a_bad_address_is_refused(make_mesh, address, words):
    mesh = make_mesh(start=False)
    assert words in mesh.cli("up", "--detach", "--listen", address, check=False).stderr
    assert not mesh.state_dir.exists()


def test_a_taken_port_is_named_unless_it_is_only_preferred(make_mesh):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = make_mesh(start=False).cli("up", "--detach", "--listen", f"127.0.0.1:{port}", check=False)
        assert f"cannot listen on 127.0.0.1:{port}" in result.stderr
        assert Ports().any(prefer=port) != f"127.0.0.1:{port}"


def test_a_service_is_never_given_a_port_that_workers_gangs_or_jobs_may_take():
    ports = Ports()
    given = {int(ports.any().rpartition(":")[2]) for _ in range(50)}
    for claim in ports.claims:
        claim.close()
    assert given.isdisjoint([*WORKER_LISTEN_PORTS, *GANG_PORTS, *range(31_000, 32_000)])


def test_a_log_is_bounded(tmp_path):
    for _ in range(20):
        append_to_log(tmp_path / "x.log", bytes(MAX_LOG_BYTES // 4))
    append_to_log(tmp_path / "x.log", b"newest")
    assert {file.name: file.stat().st_size for file in tmp_path.iterdir()} == {"x.log": 6, "x.log.1": MAX_LOG_BYTES}
