"""Jobs with output, and waiting until a mesh has stored it."""

import sqlite3
from contextlib import closing

import psycopg

from berth import JobSpec
from berth_ledger.db.schema import RUNS_PER_JOB
from tests.support.mesh import wait_until


def shell(script, kind="here", **fields):
    return JobSpec(["sh", "-c", script], requests={"cpu": "100m"}, cluster_selector=f"kind={kind}", **fields)


def text(client, job_id, **options):
    return b"".join(chunk.data for chunk in client.logs(job_id, **options))


def is_recorded(mesh, job_id, run=1):
    """Whether the mesh's ledger has the run's log as stored."""
    url = mesh.env.get("BERTH_LEDGER") or (mesh.config or {}).get("ledger")
    file = f"file:{mesh.state_dir}/ledger.db?mode=ro"
    with closing(psycopg.connect(url) if url else sqlite3.connect(file, uri=True)) as ledger:
        run_id = int(job_id) * RUNS_PER_JOB + run
        return bool(ledger.execute(f"SELECT 1 FROM stored_logs WHERE id = {run_id}").fetchone())


def wait_for_store(mesh, *job_ids, run=1):
    wait_until(lambda: all(is_recorded(mesh, job_id, run) for job_id in job_ids), interval=0.1)
