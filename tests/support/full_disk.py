"""Fills a ledger's disk and frees it again. It mounts a file system, so run it in a mount namespace of its own."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

import berth
from berth_ledger.db.postgres import migrate
from tests.support.mesh import Mesh, wait_until
from tests.support.postgres import Postgres
from tests.support.simulated import reach, simulated


def database_on(server, disk):
    os.chown(disk, server.home.stat().st_uid, -1)
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
        connection.execute("CREATE DATABASE small TABLESPACE small")
    migrate(server.url("small"))
    return server.url("small")


def fill_and_free(mesh, disk):
    client = mesh.client(retry_seconds=0)
    waiting = [berth.JobSpec(["work"], node_selector="no=node")] * 500
    acknowledged = list(client.submit_many(waiting).ids)
    with contextlib.suppress(OSError):
        (disk / "ballast").write_bytes(bytes(32 * 2**20))
    with pytest.raises(berth.BerthError, match=r"nothing was submitted.*is full"):  # noqa: PT012
        for number in range(200):
            acknowledged += client.submit_many(waiting, request_id=f"r{number}").ids
    assert [job.id for job in client.list()] == acknowledged

    (disk / "ballast").unlink()
    client = mesh.client(retry_seconds=30)
    acknowledged += client.submit_many(waiting, request_id=f"r{number}").ids
    acknowledged.append(client.submit(berth.JobSpec(["work"])))
    reach(client, acknowledged[-1], "running")
    mesh.kill_all()
    mesh.up()
    assert [job.id for job in mesh.client().list()] == acknowledged


def explain_while_full(mesh, disk):
    """A job is stored, and then the disk fills before its run can be recorded."""
    client, decision = mesh.client(retry_seconds=0), mesh.pids()["decision"]
    os.kill(decision, signal.SIGSTOP)
    try:
        job_id = client.submit(berth.JobSpec(["work"]))
        with contextlib.suppress(OSError):
            (disk / "ballast").write_bytes(bytes(32 * 2**20))
        with pytest.raises(berth.BerthError, match="is full"):  # noqa: PT012
            for number in range(10_000):  # The smallest of writes, to use up what is left of the write-ahead log.
                client.set_limit("share", "filler", amounts={"cpu": number + 1}, reason="a test")
    finally:
        os.kill(decision, signal.SIGCONT)
    why = wait_until(lambda: "is full" in (why := client.explain(job_id)).summary and why, interval=0.1)
    assert "the disk that holds the ledger" in why.summary
    assert "free space on the ledger's disk" in why.remedy
    (disk / "ballast").unlink()
    reach(client, job_id, "running")


def main(kind, folder, scenario="fill_and_free"):
    config = {"clusters": [simulated(folder, "sim", [("a", {"cpu": 4})])]}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Postgres(folder)) if kind == "postgres" else None
        disk = server.home / "small" if server else folder / "state"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "tmpfs", disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        env = {"BERTH_LEDGER": database_on(server, disk)} if server else {}
        if scenario == "explain_while_full":  # The agent keeps its state on another disk.
            (folder / "clusters").mkdir()
            (disk / "clusters").symlink_to(folder / "clusters")
        globals()[scenario](stack.enter_context(Mesh(folder, config, env, kind)), disk)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
