"""A made-up history of finished jobs, written straight into a ledger, since running a million takes minutes."""

import asyncio
import itertools
import time
from pathlib import Path
from typing import NamedTuple

from berth_core.model import EndReason, GroupPolicy, JobState, Phase, Rules, Template
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.idempotency import Request
from berth_ledger.jobs import writes
from tests.support.core import make_shape

FEW = 5
ODD, SWEEP = 1, FEW + 2  # The groups' ids. They are the oldest, so a search from the newest passes all else first.
SUBMISSIONS, USERS, NODES = 200, 10, 1000
POD = b'{"spec": {"containers": [{"name": "main", "command": ["work"]}]}}'


class Past(NamedTuple):
    id: int
    name: str
    user: str
    pool: str
    team: str
    state: str
    cluster: str
    node: str
    submitted_at: int
    group: int | None = None


def history(size: int) -> list[Past]:
    """A few odd jobs, a sweep of a tenth, separate jobs that each have a name of their own, and a few last ones."""
    start = int(time.time()) - 3600
    jobs = [Past(ODD + 1 + at, f"odd-{at}", *["odd"] * 3, "failed", "odd", "odd", start, ODD) for at in range(FEW)]
    for at in range(size - FEW):
        job_id, group = SWEEP + 1 + at, SWEEP if at < size // 10 else None
        turn = 0 if group else SUBMISSIONS + 1 if at >= size - 2 * FEW else 1 + at * SUBMISSIONS // size
        who = f"user-{turn % USERS}", "default", f"team-{turn % USERS}"
        place = f"cluster-{at % 4}", f"node-{at % NODES}"
        name = f"sweep-{at}" if group else f"train-{at}"
        jobs.append(Past(job_id, name, *who, "succeeded", *place, start + 10 + turn, group))
    return jobs


def write_ledger(path: Path, jobs: list[Past]) -> None:
    async def write() -> None:
        ledger = SqliteLedger(path)
        for _, submitted in itertools.groupby(jobs, lambda job: job.submitted_at):
            await ledger.write(_store, list(submitted))
        await ledger.close()

    asyncio.run(write())


def _store(transaction: Transaction, jobs: list[Past]) -> None:
    first = jobs[0]
    transaction.now = now = first.submitted_at
    names = [first.name.removesuffix("-0")] if first.group else [job.name for job in jobs]
    template = Template(POD, make_shape(Rules(first.pool, labels=(("team", first.team), ("time", str(now))))))
    groups = {0: GroupPolicy(len(jobs), len(jobs))} if first.group else {}
    ids = writes.submit(
        transaction, writes.Submission(Request(first.user, "", b""), names, [template] * len(names), groups)
    )
    state, failed = int(JobState[first.state.upper()]), int(first.state == "failed")
    transaction.execute(
        "UPDATE jobs SET state = ?, finished_at = ?, runs = (id >= ?) WHERE id >= ?", state, now, first.id, ids[0]
    )
    transaction.execute("UPDATE job_counts SET unfinished = 0")
    ending = int(Phase.ENDED), now, now, now, int(EndReason.FAILED if failed else EndReason.COMPLETED), failed
    transaction.insert(
        "runs",
        ("id", "cluster", "node", "uid", "phase", "recorded_at", "placed_at", "ended_at", "end_reason", "exit_code"),
        [(job.id * RUNS_PER_JOB + 1, job.cluster, job.node, f"{job.id:032x}", *ending) for job in jobs],
    )
