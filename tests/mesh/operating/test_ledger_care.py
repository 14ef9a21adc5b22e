"""Retention, backups, migration and a full disk, as an operator meets them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest

import berth
from tests.support.jobs import shell, until_exists
from tests.support.mesh import Mesh, wait_until
from tests.support.postgres import shared_postgres
from tests.support.simulated import journal, reach, simulated


def test_a_job_that_retention_has_removed_never_runs_again(make_mesh, tmp_path):
    """After a restart, a missing record must not be taken for work that is still to do."""
    here = {"name": "here", "connector": "local"}
    mesh = make_mesh({"clusters": [here], "retention": {"jobSeconds": 3, "eventSeconds": 3}})
    client = mesh.client()
    job_id = client.submit(shell(f"echo ran >> {tmp_path}/lines"))

    def refusal(call=lambda: client.get(job_id)):
        try:
            call()
        except berth.BerthError as error:
            return str(error)

    assert "no longer kept" in wait_until(refusal)
    mesh.kill_all()
    mesh.config["clusters"].append(here | {"name": "added"})
    mesh.up()
    client = mesh.client()
    assert "Watch again" in wait_until(lambda: refusal(lambda: next(client.watch(cursor="0"))))
    later = client.submit(shell("true"))
    assert (client.wait(later, timeout=60).state, int(later)) == ("succeeded", int(job_id) + 1)
    assert "no longer kept" in refusal()
    assert (tmp_path / "lines").read_text() == "ran\n"


def test_a_backup_taken_under_load_restores_whole_batches_and_newer_runs_are_stopped(tmp_path):
    config = {"clusters": [simulated(tmp_path, "sim", [("a", {"cpu": 4})])]}
    copy, enough, acknowledged = tmp_path / "copy.db", Event(), []
    with Mesh(tmp_path, config, ledger="sqlite") as mesh:
        client = mesh.client()
        older = reach(client, client.submit(berth.JobSpec(["work"])), "running").id

        def submit_batches():
            while not enough.wait(0.02):
                acknowledged.extend(client.submit_many([berth.JobSpec(["work"], node_selector="no=node")] * 7).ids)

        with ThreadPoolExecutor() as threads:
            load = threads.submit(submit_batches)
            try:
                before = wait_until(lambda: list(acknowledged))
                mesh.cli("backup", copy)
            finally:
                enough.set()
            load.result()
        newer = reach(client, client.submit(berth.JobSpec(["work"])), "running").id
        content = copy.read_bytes()
        assert "replaces nothing" in mesh.cli("backup", copy, check=False).stderr
        assert (copy.read_bytes(), copy.stat().st_mode & 0o777) == (content, 0o600)
        assert not list(tmp_path.glob(".berth-backup-*"))

        mesh.down()
        for file in ("ledger.db", "ledger.db-wal", "ledger.db-shm"):
            (mesh.state_dir / file).unlink(missing_ok=True)
        shutil.copy(copy, mesh.state_dir / "ledger.db")
        mesh.up()
        restored = [job.id for job in mesh.client().list(states=["queued"])]
        assert (restored[: len(before)], len(restored) % 7) == (before, 0)
        wait_until(lambda: journal(mesh, "sim", newer) == [("start", "a"), ("end", "a")])
        assert journal(mesh, "sim", older) == [("start", "a")]


def test_a_shared_ledger_is_made_by_migrate_alone_and_is_not_for_berth_backup(tmp_path):
    server = shared_postgres()
    mesh = Mesh(tmp_path, {"ledger": server.new_database(migrated=False)})
    mesh.up_arguments()
    refused = mesh.cli("serve", "commit", "--config", "berth.yaml", check=False)
    assert "berth migrate" in refused.stderr
    made = mesh.cli("migrate", "--config", "berth.yaml")
    assert "made the ledger" in made.stdout
    assert "pg_dump" in mesh.cli("backup", "copy.db", "--config", "berth.yaml", check=False).stderr
    assert server.password not in refused.stderr + made.stdout


def test_a_job_runs_once_all_through_a_move_from_sqlite_to_postgresql(tmp_path):
    server = shared_postgres()
    url = server.new_database(migrated=False)
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload/note").write_text("uploaded\n")
    starts, go = tmp_path / "starts", tmp_path / "go"
    with Mesh(tmp_path, {"clusters": [{"name": "here", "connector": "local"}]}, ledger="sqlite") as mesh:
        token = mesh.cli("token", "create", "ada", "--admin").stdout.strip()
        with berth.Client(mesh.address, token=token) as ada:
            finished = ada.wait(ada.submit(shell("echo before")), timeout=60).id
            running = ada.submit(shell(f"echo $$ >> {starts}; echo first; {until_exists(go)}; echo last"))
            reach(ada, running, "running")
            ada.set_pool_state("default", "paused")
            queued = ada.submit(shell("cat note", upload=tmp_path / "upload"))
        move = ("migrate", "--from", mesh.state_dir)
        assert "berth down" in mesh.cli(*move, env={"BERTH_LEDGER": url}, check=False).stderr

        mesh.down()
        moved = mesh.cli(*move, env={"BERTH_LEDGER": url}).stdout
        assert "3 of them jobs" in moved
        assert "was taken to" in mesh.cli("serve", "commit", "--config", "berth.yaml", check=False).stderr
        assert server.password not in moved
        mesh.config["ledger"] = url
        mesh.up()

        with berth.Client(mesh.address, token=token) as ada:
            assert [ada.get(each).state for each in (finished, running, queued)] == ["succeeded", "running", "queued"]
            ada.set_pool_state("default", "active")
            go.touch()
            ends = [ada.wait(each, timeout=60) for each in (running, queued)]
            assert [(job.state, len(job.runs)) for job in ends] == [("succeeded", 1)] * 2
            logs = [b"".join(piece.data for piece in ada.logs(each)) for each in (finished, running, queued)]
            assert logs == [b"before\n", b"first\nlast\n", b"uploaded\n"]
            assert int(ada.submit(shell("true"))) == int(queued) + 1
        assert len(starts.read_text().split()) == 1


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_full_disk_refuses_new_jobs_damages_nothing_and_is_recovered_from(tmp_path, kind):
    on_a_small_disk(kind, tmp_path)


def test_a_job_that_has_room_says_that_the_ledgers_disk_is_full(tmp_path):
    on_a_small_disk("sqlite", tmp_path, "explain_while_full")


def on_a_small_disk(*arguments):
    if os.geteuid() or not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mounting a small file system needs root and a mount namespace")
    command = ["unshare", "--mount", sys.executable, "-m", "tests.support.full_disk", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
