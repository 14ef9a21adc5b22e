"""Fills a ledger's disk and frees it again. It mounts a file system, so run it in a mount namespace of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

import berth
from berth_ledger.db.postgres import migrate
from tests.support.mesh import Mesh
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


def main(kind, folder):
    config = {"clusters": [simulated(folder, "sim", [("a", {"cpu": 4})])]}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Postgres(folder)) if kind == "postgres" else None
        disk = server.home / "small" if server else folder / "state"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m,mode=700", "tmpfs", disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        env = {"BERTH_LEDGER": database_on(server, disk)} if server else {}
        fill_and_free(stack.enter_context(Mesh(folder, config, env, kind)), disk)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
