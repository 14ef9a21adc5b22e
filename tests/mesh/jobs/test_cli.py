"""The command line, against one mesh that runs real processes."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import pytest
import yaml

from tests.support.jobs import pod, shell, too_large, until_exists
from tests.support.mesh import is_alive, wait_until

MESH_CONFIG = {
    "clusters": [{"name": "here", "connector": "local", "labels": {"kind": "real"}, "capacity": {"cpu": 4}}],
}


def last_job(mesh):
    return mesh.json("list")[-1]


def write_pods(file, *pods):
    file.write_text(yaml.safe_dump_all(pods))
    return file


def test_run_prints_the_output_and_exits_with_the_status_through_five_processes(mesh):
    result = mesh.cli("run", "--", "sh", "-c", "echo hi; exit 3", check=False)

    assert (result.stdout, result.stderr, result.returncode) == ("hi\n", "", 3)
    running = {pid: name for name, pid in mesh.pids().items() if name != "supervisor" and is_alive(pid)}
    assert sorted(running.values()) == ["agent-here", "commit", "decision", "rebalancer", "sampler", "submit"]
    job = last_job(mesh)
    assert (job["state"], job["exit_code"], job["cluster"]) == ("failed", 3, "here")
    assert [(run["node"], run["end_reason"]) for run in job["runs"]] == [(socket.gethostname(), "failed")]


def test_run_names_a_folder_whose_name_is_not_utf8_and_runs_there_through_a_link(mesh, tmp_path):
    (folder := tmp_path / "caf\udce9").mkdir()
    (tmp_path / "link").symlink_to(folder)
    shown = rf'"{tmp_path}/caf\xe9", whose name is not valid UTF-8'
    odd_path = {"PATH": f"{folder}:{os.defpath}"}

    assert f"would start in {shown}" in mesh.cli("run", "true", cwd=folder, check=False).stderr
    assert f"your PATH has {shown}" in mesh.cli("run", "true", env=odd_path, check=False).stderr

    remedies = ["--workdir", tmp_path / "link", "--env", f"PATH={os.defpath}"]
    mesh.cli("run", *remedies, "touch", "here", cwd=folder, env=odd_path)
    assert (folder / "here").exists()


def test_run_warns_of_memory_with_no_unit(mesh):
    result = mesh.cli("run", "--detach", "--memory", "8000", "true")
    assert result.stderr == 'warning: memory "8000" has no unit, so it counts bytes; for mebibytes, write 8000Mi\n'


def test_run_uses_the_callers_folder_and_path(mesh, tmp_path):
    tool = tmp_path / "bin" / "my-tool"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\necho "$(pwd -P) $GIVEN $PASSED [$PRIVATE$BERTH_TOKEN] $*"\n')
    tool.chmod(0o755)
    env = {"PATH": f"{tool.parent}:{os.environ['PATH']}", "PASSED": "on", "PRIVATE": "x", "BERTH_TOKEN": mesh.token}

    result = mesh.cli("run", "--env", "GIVEN=a=b", "-e", "PASSED", "my-tool", "--name", "$HOME", cwd=tmp_path, env=env)

    assert result.stdout == f"{tmp_path.resolve()} a=b on [] --name $HOME\n"


def test_a_relative_workdir_starts_from_the_callers_folder(mesh, tmp_path):
    (tmp_path / "sub").mkdir()
    assert mesh.cli("run", "--workdir", "sub", "--", "pwd", "-P", cwd=tmp_path).stdout == f"{tmp_path.resolve()}/sub\n"


def test_run_passes_bytes_through_unchanged(mesh):
    size = 3_000_000
    script = f"import sys; sys.stdout.buffer.write(bytes(range(250)) * {size // 250})"
    process = mesh.spawn("run", "--", sys.executable, "-c", script)
    assert process.stdout.buffer.read() == bytes(range(250)) * (size // 250)
    assert process.wait() == 0


def test_a_missing_program_is_named(mesh):
    result = mesh.cli("run", "--", "no-such-program", check=False)
    assert result.returncode == 127
    assert "start failed" in result.stderr
    assert "no-such-program" in result.stderr


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGTERM], [signal.SIGTERM, signal.SIGINT]])
def test_ctrl_c_cancels_and_waits_for_the_end(mesh, signals):
    process = mesh.spawn("run", "--", "sh", "-c", "trap 'echo bye; exit 0' TERM; echo $$; while :; do sleep 0.05; done")
    pid = int(process.stdout.readline())

    for number in signals:
        process.send_signal(number)

    assert process.wait() == 130
    assert process.stdout.read().endswith("bye\n")
    assert not is_alive(pid)
    assert last_job(mesh)["state"] == "cancelled"


def test_a_second_ctrl_c_leaves_without_waiting(mesh, tmp_path):
    script = f"trap 'echo stubborn' TERM; echo started; {until_exists(tmp_path / 'go')} 2>/dev/null"
    process = mesh.spawn("run", "--", "sh", "-c", script)
    assert process.stdout.readline() == "started\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "stubborn\n"

    def leaves():
        process.send_signal(signal.SIGINT)
        return process.poll() is not None

    wait_until(leaves, interval=0.5)

    assert "is still stopping" in process.stderr.read()
    job = last_job(mesh)
    assert job["state"] == "running"
    (tmp_path / "go").touch()
    assert mesh.cli("wait", job["id"], check=False).returncode in (0, 4)


def test_run_ends_its_job_quietly_when_the_reader_goes_away(mesh):
    process = mesh.spawn("run", "--", "sh", "-c", "while :; do echo more; sleep 0.02; done")
    process.stdout.readline()
    process.stdout.close()

    assert process.stderr.read() == ""
    assert mesh.client().wait(last_job(mesh)["id"], timeout=60).state == "cancelled"


def test_retries_run_the_job_again_and_get_tells_the_story(mesh, tmp_path):
    script = f"if [ -e {tmp_path}/tried ]; then echo second; else touch {tmp_path}/tried; echo first; exit 7; fi"

    assert mesh.cli("run", "--retries", 2, "--", "sh", "-c", script).stdout == "first\nsecond\n"

    story = mesh.cli("get", last_job(mesh)["id"]).stdout
    assert re.search(r"^1 +here .* failed +7 ", story, re.MULTILINE)
    assert re.search(r"^2 +here .* completed +0 ", story, re.MULTILINE)


def test_a_time_limit_ends_the_job(mesh):
    result = mesh.cli("run", "--time-limit", "1s", "--", "sleep", "600", check=False)
    assert result.returncode != 0
    assert "time limit" in result.stderr
    assert last_job(mesh)["runs"][0]["end_reason"] == "time_limit"


def test_a_waiting_job_says_why(mesh):
    process = mesh.spawn("run", "--cpu", "64", "--", "true")
    assert "is waiting: no room on 1 node" in process.stderr.readline()

    job = last_job(mesh)
    assert (job["state"], job["cluster"], job["node"], job["exit_code"], job["runs"]) == ("queued", *[None] * 3, [])
    assert "too little CPU" in mesh.cli("why", job["id"]).stdout
    why = mesh.json("why", job["id"])
    assert (why["reason"], why["rejections"][0]["resource"]) == ("no_room", "cpu")
    assert why["remedy"]

    assert mesh.cli("cancel", job["id"], "--reason", "too big").stdout == f"{job['id']}\n"
    assert process.wait() == 4
    assert process.stdout.read() == ""
    assert "too big" in process.stderr.read()


def test_run_says_that_nothing_is_uploaded_to_another_node(make_mesh, tmp_path):
    (tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\nfar-1,4000,4096,0,\n")
    mesh = make_mesh({"clusters": [{"name": "far", "connector": "simulated", "nodes": tmp_path / "nodes.csv"}]})
    line = mesh.spawn("run", "--", "true").stderr.readline()
    assert '"far-1"' in line
    assert "Nothing is uploaded" in line


def test_submit_prints_ids_in_order_and_a_request_id_repeats_them(mesh, tmp_path):
    file = write_pods(tmp_path / "two.yaml", pod("one"), pod("two"))
    arguments = ("submit", file, "-", "--request-id", "repeat")

    ids = mesh.cli(*arguments, "--wait", input=json.dumps(pod("three"))).stdout.split()

    assert [job["name"] for job in mesh.json("list", *ids)] == ["one", "two", "three"]
    assert mesh.cli(*arguments, input=json.dumps(pod("three"))).stdout.split() == ids
    changed = mesh.cli(*arguments, input=json.dumps(pod("other")), check=False)
    assert (changed.returncode, changed.stdout) == (1, "")
    assert "repeat" in changed.stderr


def test_a_refused_file_stores_nothing(mesh, tmp_path):
    good = write_pods(tmp_path / "good.yaml", pod("good"))
    bad = write_pods(tmp_path / "bad.yaml", pod("fine"), pod("wrong", cpu="1KB"))
    before = len(mesh.json("list"))

    result = mesh.cli("submit", good, bad, check=False)

    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(r"bad\.yaml.*document 2.*requests.*1KB", result.stderr)
    assert len(mesh.json("list")) == before


def test_wait_has_a_status_for_each_outcome(mesh):
    client = mesh.client()
    good, bad, cancelled, queued = client.submit_many([shell("true"), shell("exit 9"), too_large(), too_large()]).ids
    client.cancel(cancelled)

    def status(*arguments):
        return mesh.cli("wait", *arguments, check=False).returncode

    assert status(good) == 0
    assert status(good, "--timeout", "0") == 0
    assert status(good, bad, cancelled) == 3
    assert status(good, cancelled) == 4
    assert status(good, queued, "--timeout", "0.2") == 124
    assert status(good, "999999") == 1
    assert client.get(queued).state == "queued"


def test_wait_shows_progress_on_a_terminal(mesh, tmp_path):
    job = mesh.client().submit(shell(until_exists(tmp_path / "go")))
    screen, terminal = pty.openpty()
    process = mesh.spawn("wait", job, "-o", "json", stderr=terminal, env={"TERM": "xterm"})
    shown = b""
    while b"0/1" not in shown:
        shown += os.read(screen, 4096)
    (tmp_path / "go").touch()

    assert json.loads(process.stdout.read())[0]["state"] == "succeeded"
    os.close(screen)
    os.close(terminal)


def test_list_shows_only_the_jobs_that_match_its_filters(mesh):
    done = mesh.cli("run", "--detach", "--label", "team=filters", "--priority", 70, "--", "true").stdout.strip()
    queued = mesh.json("run", "--detach", "-l", "team=filters", "--node-selector", "nowhere", "--", "true")["id"]
    assert mesh.json("wait", done)[0]["priority"] == 70

    def ids(*arguments):
        return [job["id"] for job in mesh.json("list", "-l", "team=filters", *arguments)]

    assert ids() == [done, queued]
    assert ids("--state", "queued,running") == [queued]
    assert ids("--cluster", "here") == [done]
    assert ids("--user", "nobody-at-all") == []


def test_tables_show_users_text_harmlessly(mesh):
    client = mesh.client()
    job = client.submit(too_large(name="[bold]x[/nope] :smile:"))
    client.cancel(job, reason="\x1b[2Jgone\nState: forged")

    story = mesh.cli("get", job).stdout

    assert "[bold]x[/nope] :smile:" in mesh.cli("list", job).stdout
    assert r"\x1b[2Jgone\nState: forged" in story


def test_logs_follow_and_watch(mesh, tmp_path):
    job = mesh.client().submit(shell(f"echo one; {until_exists(tmp_path / 'go')}; echo two >&2"))
    follower, watcher = mesh.spawn("logs", "--follow", job), mesh.spawn("watch", job, "-o", "json")
    assert follower.stdout.readline() == "one\n"
    assert mesh.cli("logs", job).stdout == "one\n"
    assert json.loads(watcher.stdout.readline())["job_id"] == job

    (tmp_path / "go").touch()

    assert (follower.stdout.read(), follower.wait()) == ("two\n", 0)
    assert "succeeded" in (json.loads(line)["state"] for line in watcher.stdout)


def test_clusters_and_nodes_show_labels_and_capacity(mesh):
    (cluster,), (node,) = mesh.json("clusters"), mesh.json("nodes")
    assert (cluster["name"], cluster["ready"], cluster["labels"]) == ("here", True, {"kind": "real"})
    assert (node["name"], node["capacity"]["cpu"]) == (socket.gethostname(), 4000)
    assert re.search(r"(?s)here +local +1 +0 +kind=real +ready.*here +cpu +4 +4 +0 +4\n", mesh.cli("clusters").stdout)
    assert re.search(r"here .* default +open +0/4 ", mesh.cli("nodes").stdout)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["get", "999999"], 1, 'no job "999999"'),
        (["logs", "nonsense"], 1, 'no job "nonsense"'),
        (["get", "\udcff"], 1, "not valid"),
        (["list", "--state", "done"], 1, "use one of: queued"),
        (["submit", "missing.yaml"], 1, "cannot read missing.yaml"),
        (["run", "--cpu", "lots", "--", "true"], 1, "lots"),
        (["run", "--retries", "99999999999", "--", "true"], 1, "retries: it is too large"),
        (["run", "--", "echo", "caf\udce9"], 1, r'command[1]: "caf\xe9" is not valid UTF-8'),
        (["run", "--env", "WORD=caf\udce9", "--", "true"], 1, 'env["WORD"]: its value is not valid UTF-8'),
        (["run", "--at-most-once", "--retries", "1", "true"], 1, "may run at most once"),
        (["run"], 2, "berth run -- python"),
        (["run", "--time-limit", "soon", "--", "true"], 2, "not a duration"),
        (["run", "--env", "NOT_SET_ANYWHERE", "--", "true"], 2, "NOT_SET_ANYWHERE=VALUE"),
    ],
)
def test_errors_go_to_standard_error(mesh, arguments, status, words):
    result = mesh.cli(*arguments, check=False)
    assert (result.returncode, result.stdout) == (status, "")
    assert words in result.stderr


def test_a_closed_pipe_is_quiet(mesh):
    reader, writer = os.pipe()
    os.close(reader)
    process = mesh.spawn("list", stdout=writer)
    os.close(writer)
    assert process.stderr.read() == ""


def test_the_version_flag_prints_the_version(mesh):
    assert re.fullmatch(r"berth \d+\.\d+\S*\n", mesh.cli("--version").stdout)


def test_list_imports_nothing_heavy(mesh):
    command = [sys.executable, "-X", "importtime", "-P", "-m", "berth", "list"]
    trace = subprocess.run(command, env=mesh.env, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    assert "grpc" in imported
    # Typer itself imports pydantic, so that cannot be on this list.
    assert not imported & {"numpy", "rich", "tenacity", "yaml", "psutil", "msgspec"}
