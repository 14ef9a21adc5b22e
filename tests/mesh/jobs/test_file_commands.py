"""Uploads and downloads as a user meets them: the command line, job files and both clients."""

import asyncio
import os
import pty
import random
import re
import signal
import threading
from contextlib import suppress

import pytest

import berth
from berth import AsyncClient, GroupSpec, JobSpec
from tests.support.file_service import read_files, write_files
from tests.support.mesh import Mesh, wait_until

SMALL = {"cpu": "10m"}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh"), {"store": {"maxArchiveSize": "100Mi"}}) as mesh:
        yield mesh


def noise(seed, mib):
    return random.Random(seed).randbytes(mib * 2**20)


def test_a_project_goes_to_its_job_and_the_results_come_back(mesh, tmp_path):
    files = {".gitignore": ".venv/\n*.log", ".venv/bin/x": bytes(2048), "a.log": "1", "mes données": "bonjour"}
    project = write_files(
        tmp_path / "project", files | {"bin/tool": "#!/bin/sh\nmkdir out; find . -type f > out/all; pwd"}
    )
    (project / "bin/tool").chmod(0o755)
    (project / "outside").symlink_to(tmp_path)
    path = f"{project}/.venv/bin:{project}/bin:{os.environ['PATH']}"

    script = "command -v tool; tool"
    ran = mesh.cli("run", "--upload", ".", "--keep", "out/**", "sh", "-c", script, cwd=project, env={"PATH": path})

    assert str(project) not in ran.stdout  # Neither the folder nor the program is the original.
    assert '".venv" (2 KiB), "a.log" (1 B)' in ran.stderr
    assert 'a link that leads out of the folder: "outside"' in ran.stderr
    assert '".venv/bin" is on your PATH but was left out' in ran.stderr
    (hint,) = re.findall(r'"berth (download \d+)"', ran.stderr)
    assert mesh.cli(*hint.split(), cwd=project).stdout.startswith("out/all\n1 file, ")
    seen = set((project / "out/all").read_text().splitlines())
    assert seen == {"./.gitignore", "./mes données", "./bin/tool", "./out/all"}

    (project / "out/all").write_text("mine")
    refused = mesh.cli(*hint.split(), cwd=project, check=False)
    assert (refused.returncode, (project / "out/all").read_text()) == (1, "mine")
    assert "--overwrite" in refused.stderr


def test_a_checkpoint_alone_leaves_the_job_in_the_callers_folder_with_nothing_to_download(mesh, tmp_path):
    job_id = mesh.cli(
        "run", "-d", "--checkpoint", "sh", "-c", 'touch here "$BERTH_CHECKPOINT_DIR/a"', cwd=tmp_path
    ).stdout
    assert mesh.client().wait(job_id.strip(), timeout=60).state == "succeeded"
    assert (tmp_path / "here").exists()
    nothing = mesh.cli("download", job_id.strip(), check=False)
    assert nothing.returncode == 1
    assert re.search("has no results: .*keep", nothing.stderr)


def test_a_job_file_uploads_its_folder_and_members_without_results_are_named(mesh, tmp_path):
    text = """
apiVersion: batch/v1
kind: Job
metadata:
  name: fit
  annotations:
    berth/upload: ../code
    berth/keep: |
      out
      unused
spec:
  completions: 3
  parallelism: 3
  completionMode: Indexed
  template:
    spec:
      containers: [{name: main, command: [sh, fit.sh], resources: {requests: {cpu: 10m}}}]
"""
    script = "[ $JOB_COMPLETION_INDEX = 1 ] || printf $JOB_COMPLETION_INDEX > out"
    write_files(tmp_path, {"jobs/fit.yaml": text.replace("\n", "\r\n").encode("utf-16"), "code/fit.sh": script})
    group = mesh.cli("submit", tmp_path / "jobs/fit.yaml", "--wait", "--request-id", "fit").stdout.strip()

    fetched = mesh.cli("download", group, "--to", tmp_path / "to", check=False)

    assert read_files(tmp_path / "to") == {"0/out": b"0", "2/out": b"2"}
    assert fetched.returncode == 1
    assert "no results from member 1: " in fetched.stderr
    client = mesh.client()
    assert client.submit_files(tmp_path / "jobs/fit.yaml", request_id="fit").ids == (group,)
    write_files(tmp_path, {"code/fit.sh": "true"})
    with pytest.raises(berth.InvalidRequestError) as refusal:
        client.submit_files(tmp_path / "jobs/fit.yaml", request_id="fit")
    assert refusal.value.reason == "REQUEST_ID_REUSED"


def test_run_says_whether_there_are_results_to_fetch(mesh):
    empty = mesh.cli("run", "--keep", "*.pt", "sh", "-c", "mkdir out; touch out/m.pt").stderr
    assert "nothing was kept" in empty
    assert "berth download" not in empty
    assert "berth download" in mesh.cli("run", "--keep", "log", "sh", "-c", "touch log; exit 1", check=False).stderr


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("--keep out/a out/b --cpu 1 -- true", '"out/b" would be run'),
        ("--keep -- true", "it has no value"),
        ("--upload out --upload . true", "starts in one folder"),
    ],
)
def test_a_slip_in_the_options_for_files_submits_nothing(mesh, tmp_path, words, problem):
    write_files(tmp_path, {"out/a": "", "out/b": ""})
    refused = mesh.cli("run", *words.split(), cwd=tmp_path, check=False)
    assert (refused.returncode, problem in refused.stderr) == (2, True)


def test_results_that_cannot_be_stored_are_no_success(mesh):
    ran = mesh.cli("run", "--keep", "big", "truncate", "-s", "101M", "big", check=False)
    (job_id,) = re.findall(r"job (\d+) failed \(results not stored\)", ran.stderr)
    waited = mesh.cli("wait", job_id, check=False)
    assert (ran.returncode, waited.returncode) == (3, 3)
    assert "results not stored" in waited.stderr
    assert "berth download" not in ran.stderr


def test_transfers_go_on_through_a_restart_of_submit(mesh, tmp_path):
    files = {"data": noise(1, 30), "zeros": bytes(9 * 2**20)}
    client, totals = mesh.client(), []

    def kill_once(done, total):
        if done and total not in totals:
            totals.append(total)
            mesh.kill("submit")

    job = JobSpec(["sh", "-c", "echo > more"], upload=write_files(tmp_path / "from", files), keep="*", requests=SMALL)
    job_id = client.submit(job, progress=kill_once)
    client.wait(job_id, timeout=60)
    client.download(job_id, to=tmp_path / "to", progress=kill_once)

    assert len(totals) == 2
    assert read_files(tmp_path / "to") == files | {"more": b"\n"}


def test_ctrl_c_during_an_upload_submits_nothing_and_a_terminal_shows_progress(mesh, tmp_path):
    write_files(tmp_path, {"data": noise(2, 90)})
    screen, terminal = pty.openpty()
    process = mesh.spawn("run", "-l", "test=stop", "--upload", tmp_path, "true", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown, submit = b"", mesh.pids()["submit"]
    while b"uploading" not in shown:
        shown += os.read(screen, 4096)
    os.kill(submit, signal.SIGSTOP)
    try:
        while b"/90.0 MiB" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # That is how a terminal ends.
            while data := os.read(screen, 4096):
                shown += data
        assert process.wait(60) == 130
    finally:
        os.kill(submit, signal.SIGCONT)
        os.close(screen)
    assert b"nothing was submitted" in shown
    assert b"Traceback" not in shown
    assert not list(mesh.client().list(label_selector="test=stop"))


def test_the_asyncio_client_serves_a_gang_and_stops_a_transfer_that_is_cancelled(mesh, tmp_path):
    source, threads = write_files(tmp_path / "from", {"word": "rank"}), set()
    command = ["sh", "-c", 'printf "$(cat word) $BERTH_RANK" > out']

    async def use():
        async with AsyncClient(state_dir=mesh.state_dir) as client:
            job = JobSpec(command, upload=source, keep=["out"], requests=SMALL, group=GroupSpec(2, gang=True))
            gang = await client.submit(job, progress=lambda *_: threads.add(threading.current_thread()))
            await client.wait(gang, timeout=60)
            write_files(source, {"data": noise(3, 60)})
            stopped = asyncio.create_task(client.submit(job, progress=lambda *_: stopped.cancel()))
            with pytest.raises(asyncio.CancelledError):
                await stopped
            return await client.download(gang, "out", to=tmp_path / "to")

    done = asyncio.run(use())

    assert read_files(tmp_path / "to") == {"0/out": b"rank 0", "1/out": b"rank 1"}
    assert (len(done.paths), done.size, done.missing, threads) == (2, 12, {}, {threading.current_thread()})
    wait_until(lambda: not any(each.name.startswith(("chunks", "transfer")) for each in threading.enumerate()))
