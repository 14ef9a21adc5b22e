"""Reads what the API does not show straight from a fleet's ledger, with plain SQL."""

import asyncio
import json
import sqlite3
from contextlib import closing, suppress

import psycopg

from berth_core.model import EndReason
from berth_ledger.db.postgres import PostgresLedger
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.sharing.holds import HoldKind
from berth_runtime.config.schema import Retention
from berth_submit import housekeeping

_SECONDS_APART = 1
# One statement, so that all three are of one instant.
_BOOKS = f"""SELECT 'usage', owner, amounts FROM usage
    UNION ALL SELECT 'run', CAST(id / {RUNS_PER_JOB} AS TEXT), '' FROM runs WHERE ended_at IS NULL
    UNION ALL SELECT 'hold', CAST(job_id AS TEXT), '' FROM holds"""


async def read(fleet):
    rows = await asyncio.to_thread(_query, fleet, _BOOKS)
    return {
        "usage": {owner: json.loads(amounts) for table, owner, amounts in rows if table == "usage"},
        "open_runs": [job_id for table, job_id, _ in rows if table == "run"],
        "holds": [job_id for table, job_id, _ in rows if table == "hold"],
    }


async def keep_reading(fleet, readings):
    """At the end all is zero, which would hide a charge that was too small."""
    while True:
        with suppress(psycopg.OperationalError, sqlite3.OperationalError):  # A fault has the database down.
            readings.append(await read(fleet))
        await asyncio.sleep(_SECONDS_APART)


async def lending_hold(fleet, job_id):
    """Return what tells this hold of a job that was passed over from a later one. Empty if none can be read."""
    sql = f"SELECT made_at, node FROM holds WHERE job_id = {int(job_id)} AND kind = {HoldKind.PASSED_OVER:d}"
    for _ in range(20):
        with suppress(psycopg.OperationalError, sqlite3.OperationalError):
            return await asyncio.to_thread(_query, fleet, sql)
        await asyncio.sleep(0.25)
    return []


async def failures(fleet):
    """Return how many failures are counted against each job that has any."""
    rows = await asyncio.to_thread(_query, fleet, "SELECT id, failures FROM jobs WHERE failures > 0")
    return {str(job_id): count for job_id, count in rows}


async def victims(fleet):
    """Return the UIDs of the runs that were told to yield, also those that then ended by themselves."""
    rows = await asyncio.to_thread(_query, fleet, f"SELECT uid FROM runs WHERE stop_reason = {EndReason.PREEMPTED:d}")
    return [uid for (uid,) in rows]


async def may_be_alive(fleet, cluster):
    """Return whether the cluster has yet to confirm the end of a run that was given up, or that cannot be read now."""
    with suppress(psycopg.OperationalError, sqlite3.OperationalError):
        return (cluster,) in await asyncio.to_thread(_query, fleet, "SELECT DISTINCT cluster FROM given_up")
    return True


async def expire_jobs(fleet):
    """Run Submit's retention as if the time for which jobs are kept had passed."""
    ledger = PostgresLedger(fleet.ledger_url) if fleet.ledger_url else SqliteLedger(fleet.state_dir / "ledger.db")
    kept = Retention().model_copy(update={"job_seconds": 0})
    try:
        await housekeeping.prune(ledger, kept)
        await housekeeping.sweep(ledger, kept)
    finally:
        await ledger.close()
    if left := _query(fleet, "SELECT count(*) FROM runs")[0][0]:
        fleet.troubles.append(f"retention left {left} runs")


def _query(fleet, sql):
    if fleet.ledger_url:
        connection = psycopg.connect(fleet.ledger_url, autocommit=True, connect_timeout=10)
    else:
        connection = sqlite3.connect(f"{(fleet.state_dir / 'ledger.db').as_uri()}?mode=ro", uri=True)
    with closing(connection):
        return connection.execute(sql).fetchall()
