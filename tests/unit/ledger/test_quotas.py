"""Pools, shares, quotas and usage in both kinds of ledger."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from berth_core.errors import RefusedError
from berth_core.model import GPU, GPU_SHARE, EndReason, GroupPolicy, Phase, Template
from berth_core.queue.limit_parsing import read_amounts
from berth_core.queue.limits import WHOLE_POOL
from berth_ledger.db.postgres import PostgresLedger
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.events import event_log
from berth_ledger.idempotency import Request
from berth_ledger.jobs import admission, cancels, runs, writes
from berth_ledger.sharing import limit_changes, limits, pools
from berth_ledger.sharing.limit_changes import Change
from berth_ledger.sharing.limits import NO_POOL, LimitKind
from berth_ledger.sharing.pools import PoolState
from berth_runtime.config.schema import Pool
from tests.support.books import Books
from tests.support.core import make_shape
from tests.support.postgres import shared_postgres

POOLS = [Pool(name="main"), Pool(name="other")]
QUOTA = LimitKind.QUOTA


@pytest.fixture
def books(books):
    books.write(pools.store, POOLS, "main")
    return books


def set_limit(books, owner, pool="main", kind=QUOTA, **amounts):
    return books.write(limit_changes.merge, Change(kind, pool, owner, "ops", "a test"), amounts)


def delete_quota(books, owner, pool="main", resources=()):
    return books.write(limit_changes.delete, Change(QUOTA, pool, owner, "ops", "a test"), resources)


def limit_of(books, owner, pool="main", kind=QUOTA):
    return books.read(limits.in_force, kind, pool, [owner]).of(owner)


def submission(owner, count=1, plan=None, retries=0, **requests):
    templates = [Template(b"{}", make_shape(**requests), retries=retries)] * count
    return writes.Submission(Request(owner, "", b""), ["job"] * count, templates, {0: plan} if plan else {})


def submit(books, *arguments, **settings):
    return list(books.write(admission.submit, submission(*arguments, **settings)))


def record(books, ids):
    return books.write(runs.record, runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), list(map(str, ids))))


def end(books, job_id, reason=EndReason.COMPLETED):
    books.report(job_id, str(job_id), Phase.ENDED, reason)


def stored_usage(books):
    rows = books.read(lambda transaction: transaction.query("SELECT owner, amounts FROM usage"))
    return {owner: json.loads(amounts) for owner, amounts in rows}


@pytest.mark.parametrize("kind", LimitKind)
def test_each_resource_falls_back_on_the_default_user_and_then_on_unlimited(books, kind):
    set_limit(books, "a", kind=kind, cpu=10)
    set_limit(books, "default", kind=kind, cpu=5, memory=64)
    assert limit_of(books, "a", kind=kind) == {"cpu": 10, "memory": 64}
    assert limit_of(books, "b", kind=kind) == {"cpu": 5, "memory": 64}
    assert limit_of(books, "a", "other", kind) == {}


@pytest.mark.parametrize("named", [NO_POOL, "main"])
def test_a_record_that_names_the_default_pool_wins_and_a_delete_removes_both(books, named):
    set_limit(books, "a", NO_POOL, cpu=5)
    assert limit_of(books, "a") == {"cpu": 5}
    set_limit(books, "a", "main", cpu=8)
    assert (limit_of(books, "a"), limit_of(books, "a", "other")) == ({"cpu": 8}, {})
    assert set_limit(books, "a", NO_POOL, cpu=6), "the caller is told that it is overridden"
    assert delete_quota(books, "a", named)
    assert limit_of(books, "a") == {}
    assert not delete_quota(books, "a", named)


def test_a_record_with_no_pool_moves_with_the_default_and_a_state_stays(books):
    set_limit(books, "a", NO_POOL, cpu=5)
    record(books, submit(books, "a", cpu=1))
    books.write(pools.set_state, "other", PoolState.PAUSED)
    books.write(pools.store, POOLS, "other")
    assert (limit_of(books, "a"), limit_of(books, "a", "other")) == ({}, {"cpu": 5})
    assert stored_usage(books) == {}
    assert books.read(pools.state, "other") is PoolState.PAUSED
    assert books.write(pools.store, POOLS[1:], "other") == {"main": 1}


def test_each_change_is_signalled_once(books):
    before = books.read(event_log.latest)
    set_limit(books, "a", cpu=1)
    set_limit(books, "a", kind=LimitKind.SHARE, cpu=1)
    for _ in range(2):  # The repeats change nothing.
        delete_quota(books, "a")
        books.write(pools.set_state, "main", PoolState.STOPPED)
    assert [event.kind for event in books.read(event_log.after, before, 10)] == [event_log.POLICY_CHANGED] * 4


def test_work_that_could_never_start_is_refused(books):
    def refusal(*arguments, **settings):
        with pytest.raises(RefusedError) as caught:
            submit(books, *arguments, **settings)
        return caught.value.reason

    set_limit(books, "a", cpu=10)
    set_limit(books, "banned", count=0)
    set_limit(books, WHOLE_POOL, memory=8)
    assert refusal("a", cpu=11) == refusal("banned") == refusal("b", memory=9) == "EXCEEDS_QUOTA"
    assert refusal("a", plan=GroupPolicy(3, 3, indexed=True, gang=True), cpu=4) == "EXCEEDS_QUOTA"
    assert submit(books, "a", 2, cpu=10) == [1, 2]
    assert submit(books, "a", plan=GroupPolicy(3, 3), cpu=4) == [3]
    books.write(pools.set_state, "main", PoolState.STOPPED)
    assert refusal("b") == "POOL_STOPPED"
    assert record(books, [1]).turned_back == {1}


def test_a_gang_of_unlike_members_counts_as_their_sum(books):
    def gang(*cpus):
        members = [("member", Template(b"{}", make_shape(cpu=cpu))) for cpu in cpus]
        return submission("a", plan=GroupPolicy(2, 2, indexed=True, gang=True), cpu=cpus[0])._replace(
            members={0: members}
        )

    set_limit(books, "a", cpu=10)
    with pytest.raises(RefusedError, match="a gang needs cpu=11m"):
        books.write(admission.submit, gang(1, 10))
    assert list(books.write(admission.submit, gang(9, 1))) == [1]


def test_a_first_quota_counts_the_jobs_that_already_run(books):
    first, second, third = submit(books, "a", 3, cpu=4)
    record(books, [first, second])
    assert stored_usage(books) == {}
    set_limit(books, "a", cpu=8)
    assert record(books, [third]).turned_back == {third}
    end(books, first)
    assert set(record(books, [third]).started) == {third}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_quotas_hold_against_writers_with_connections_of_their_own(kind, tmp_path):
    url = shared_postgres().new_database() if kind == "postgres" else None
    writers, together = 4, Barrier(4, timeout=60)

    def with_books(work, *arguments):
        with asyncio.Runner() as runner:
            books = Books(runner, lambda: PostgresLedger(url) if url else SqliteLedger(tmp_path / "ledger.db"))
            try:
                return work(books, *arguments)
            finally:
                runner.run(books.ledger.close())

    def prepare(books):
        books.write(pools.store, POOLS, "main")
        set_limit(books, "a", cpu=21)
        set_limit(books, WHOLE_POOL, count=30)
        return submit(books, "a", 40, cpu=3), submit(books, "b", 40, cpu=1)

    def race(books, ids):
        together.wait()
        return [started for job_id in ids for started in record(books, [job_id]).started]

    of_a, of_b = with_books(prepare)
    with ThreadPoolExecutor(writers) as threads:
        races = [threads.submit(with_books, race, (of_a + of_b)[n::writers]) for n in range(writers)]
    started = [job_id for each in races for job_id in each.result()]
    assert Counter(job_id in of_a for job_id in started) == {True: 7, False: 23}
    assert with_books(stored_usage)[WHOLE_POOL] == {"count": 30, "cpu": 44}


@pytest.mark.parametrize("seed", range(2))
def test_usage_is_always_the_sum_over_the_open_runs(books, seed):
    rng, asks, quotas, compared = random.Random(seed), {}, {}, 0

    def open_usage():
        totals = defaultdict(Counter)
        for run in books.read(runs.open_runs, "east"):
            owner, requests = asks[run.job_id]
            for whose in (owner, WHOLE_POOL):
                totals[whose].update({"count": 1, **requests})
        return totals

    for _ in range(120):
        step = rng.choices(["submit", "record", "end", "cancel", "set", "delete", "restart"], [3, 5, 4, 1, 1, 2, 1])[0]
        some = rng.sample(sorted(asks), min(len(asks), 5))
        if step == "submit":
            owner, requests = rng.choice("ab"), {rng.choice(["cpu", "memory"]): rng.randint(1, 4)}
            ids = books.write(writes.submit, submission(owner, 3, retries=1, **requests))
            asks |= dict.fromkeys(ids, (owner, requests))
        elif step == "record" and some:
            started, used = record(books, some).started, open_usage()
            for whose in {asks[job_id][0] for job_id in started} | ({WHOLE_POOL} if started else set()):
                assert all(used[whose][name] <= most for name, most in quotas.get(whose, {}).items())
        elif step == "end":
            for job_id in some:  # Some have no run, as with a late or repeated report.
                end(books, job_id, rng.choice([EndReason.COMPLETED, EndReason.FAILED, EndReason.PREEMPTED]))
        elif step == "cancel" and some:
            books.write(cancels.cancel, some[:1], "ops", "")
        elif step == "set":
            owner, amounts = rng.choice(["a", "b", WHOLE_POOL]), {rng.choice(["cpu", "count"]): rng.randint(2, 9)}
            set_limit(books, owner, **amounts)
            quotas.setdefault(owner, {}).update(amounts)
        elif step == "delete":
            owner = rng.choice(["a", "b", WHOLE_POOL])
            delete_quota(books, owner)
            quotas.pop(owner, None)
        elif step == "restart":
            books.write(pools.store, POOLS, "main")
        expected = open_usage() if quotas else {}
        assert stored_usage(books) == expected
        compared += bool(expected)
    assert compared >= 10


def test_amounts_stored_without_their_origins_keep_their_records_last_change(books):
    set_limit(books, "ada", cpu=1000)
    books.write(lambda transaction: transaction.execute("UPDATE limits SET origins = NULL"))
    books.write(limit_changes.merge, Change(QUOTA, "main", "ada", "another"), {"count": 2})
    origins = books.read(limits.records, QUOTA, "main", "ada")["main"].origins
    assert {name: each[:2] for name, each in origins.items()} == {"cpu": ("a test", "ops"), "count": ("", "another")}


def test_shares_and_whole_gpus_are_charged_to_one_quota(books):
    set_limit(books, "a", **{GPU: 2})
    (whole,), quarters = submit(books, "a", **{GPU: 1}), submit(books, "a", 5, **{GPU_SHARE: 250})
    record(books, [whole])
    assert stored_usage(books)["a"] == {"count": 1, GPU: 1}, "as the first release stored it"
    record(books, quarters)
    assert stored_usage(books)["a"] == {"count": 5, GPU: 1, GPU_SHARE: 1000}
    end(books, whole)
    record(books, quarters[4:])
    assert stored_usage(books)["a"] == {"count": 5, GPU_SHARE: 1250}


def test_a_limit_with_a_part_of_a_gpu_is_replaced_and_deleted_as_one_amount(books):
    set_limit(books, "default", **read_amounts({"gpu": "0.5"}))
    with pytest.raises(RefusedError, match=r"needs nvidia.com/gpu=0\.75, .* is nvidia.com/gpu=0\.5, .* Ask for less"):
        submit(books, "a", plan=GroupPolicy(3, 3, gang=True), **{GPU_SHARE: 250})
    for quantity, stored in (("2.25", {GPU: 2, GPU_SHARE: 250}), ("1", {GPU: 1}), ("1.1", {GPU: 1, GPU_SHARE: 100})):
        set_limit(books, "a", **read_amounts({"gpu": quantity, "count": "9"}))
        assert limit_of(books, "a") == {**stored, "count": 9}
    delete_quota(books, "a", resources=[GPU])
    assert limit_of(books, "a") == {GPU: 0, GPU_SHARE: 500, "count": 9}
