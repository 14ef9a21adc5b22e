import asyncio
import random
from collections import Counter

import pytest

from berth_core.model import EndReason, GroupPolicy, JobState, Phase, RunStatus
from berth_ledger.db import schema
from berth_ledger.db.postgres import PostgresLedger, migrate
from berth_ledger.db.schema import Kind
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, gangs, retention, runs, writes
from berth_ledger.sharing import job_counts, pools
from tests.support.books import Books
from tests.support.postgres import shared_postgres

GROUPS = [None, None, GroupPolicy(5, 2), GroupPolicy(4, 4, max_failed_runs=0), GroupPolicy(3, 3, gang=True)]


def check_counts(transaction):
    jobs = transaction.query(f"SELECT owner, state FROM jobs WHERE finished_at IS NULL AND kind != {Kind.GROUP:d}")
    assert job_counts.by_owner(transaction) == Counter(owner for owner, _ in jobs)
    queued = sum(state == JobState.QUEUED for _, state in jobs)
    assert pools.count_jobs(transaction, ["main"]) == {"main": (queued, len(jobs) - queued)}
    return len(jobs)


def start(transaction, job_id, uid):
    members = gangs.waiting_members(transaction, gangs.among(transaction, [job_id]), "main")
    ids = list(members.get(job_id, [job_id]))
    reserved = runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), [f"{uid}-{each}" for each in ids], members)
    runs.record(transaction, reserved)


def take_a_step(transaction, dice, step):
    if not (rows := transaction.query("SELECT id, kind FROM jobs ORDER BY id")):
        return
    job_id, kind = dice.choice(rows)
    match dice.choice(["start"] * 5 + ["end"] * 3 + ["cancel", "retry", "retry", "reject"]):
        case "start":
            for job_id, _ in dice.sample(rows, min(len(rows), 4)):
                start(transaction, job_id, step)
        case "end":
            for run in sorted(runs.open_runs(transaction, "east"))[:: dice.randint(1, 3)]:
                status = RunStatus(Phase.ENDED, dice.choice([EndReason.COMPLETED, EndReason.FAILED, EndReason.MOVED]))
                runs.apply_reports(transaction, "east", [(status, [run.job_id], [run.uid])])
        case "cancel":
            cancels.cancel(transaction, [job_id], "ops", "")
        case "retry":
            try:
                writes.retry(transaction, Request("ops", str(step)), job_id, False)
            except writes.StillStoppingError:
                retention.remove_jobs(transaction, -1)
        case "reject" if kind != Kind.GROUP and gangs.widen(transaction, [job_id]) == [job_id]:
            writes.reject(transaction, [job_id], "never")


@pytest.mark.parametrize("seed", [1, 2])
def test_the_kept_counts_equal_a_recount(books, seed):
    dice, seen = random.Random(seed), set()
    for step in range(150):
        if step % 12 == 0:
            books.submit(2, retries=dice.randrange(2), owner=dice.choice("abc"), group=GROUPS[step // 12 % len(GROUPS)])
        books.write(take_a_step, dice, step)
        seen.add(books.read(check_counts))
    assert len(seen) > 10


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_migration_counts_the_jobs_of_the_first_format(database, tmp_path, monkeypatch):
    url = shared_postgres().new_database(migrated=False) if database == "postgres" else None

    def open_ledger():
        if url:
            migrate(url)
        return PostgresLedger(url) if url else SqliteLedger(tmp_path / "ledger.db")

    columns = ("id", "name", "owner", "pool", "template_id", "submitted_at", "kind", "finished_at")
    jobs = [("a", 0, None), ("a", 0, 1.0), ("a", 3, None), ("a", 1, None), ("b", 0, None), ("done", 0, 1.0)]
    rows = [(number, "job", owner, "main", 1, 0.0, *rest) for number, (owner, *rest) in enumerate(jobs, 1)]

    async def store():
        ledger = open_ledger()
        await ledger.write(lambda transaction: transaction.insert("jobs", columns, rows))
        await ledger.close()

    with monkeypatch.context() as earlier:
        earlier.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
        earlier.setattr(schema, "VERSION", 1)
        asyncio.run(store())
    with asyncio.Runner() as runner:
        books = Books(runner, open_ledger)
        assert books.read(job_counts.by_owner) == {"a": 2, "b": 1}
        assert [books.read(job_counts.has_submitted, user) for user in ("done", "other")] == [True, False]
        runner.run(books.ledger.close())
