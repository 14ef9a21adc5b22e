"""Past usage in both kinds of ledger, on a clock that the tests set."""

import pytest

from berth_core.model import EndReason, Phase, RunStatus
from berth_ledger.jobs import retention, runs
from berth_ledger.sharing import past_usage, pools
from berth_runtime.config.schema import Pool, Retention
from berth_submit.housekeeping import sweep


def at(books, now, work, *arguments):
    def then(transaction):
        transaction.now = now
        return work(transaction, *arguments)

    return books.write(then)


def configure(books, now, half_life):
    at(books, now, pools.store, [Pool(name="main", usageHalfLifeSeconds=half_life)], "main")


def start(books, now, ids):
    at(books, now, runs.record, runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), list(map(str, ids))))


def end(books, now, ids):
    at(
        books,
        now,
        runs.apply_reports,
        "east",
        [(RunStatus(Phase.ENDED, EndReason.COMPLETED), ids, list(map(str, ids)))],
    )


def cpus(books, now):
    return {user: mean["cpu"] for user, mean in at(books, now, past_usage.means, "main").items()}


def test_each_run_counts_once_through_repeats_restarts_and_retention(books):
    configure(books, 0, 100)
    ada, bo = books.submit(4, owner="ada"), books.submit(2, owner="bo")
    for _ in range(2):
        start(books, 0, ada + bo)
    configure(books, 50, 100)
    for _ in range(2):
        end(books, 100, ada)
    at(books, 150, retention.remove_jobs, 1)
    assert books.read(lambda transaction: transaction.value("SELECT count(*) FROM jobs")) == 2
    assert cpus(books, 200) == pytest.approx({"ada": 1, "bo": 1.5})


def test_a_record_goes_once_it_has_faded_unless_its_user_holds_something(books):
    def owners():
        return books.read(lambda transaction: transaction.query("SELECT owner FROM past_usage ORDER BY owner"))

    configure(books, 0, 100)
    ada, bo = books.submit(owner="ada"), books.submit(owner="bo")
    start(books, 0, ada)
    end(books, 100, ada)
    assert at(books, 1000, past_usage.faded) == {}
    start(books, 1000, bo)  # Its mean is still 0.
    at(books, 1000, past_usage.remove_faded, "main", ["ada", "bo"])
    assert owners() == [("ada",), ("bo",)]
    books.run(sweep(books.ledger, Retention()))
    assert owners() == [("bo",)]


def test_the_half_life_applies_from_when_it_is_set_changed_or_removed(books):
    configure(books, 0, None)
    ids = books.submit(8)
    start(books, 0, ids)
    assert not books.read(lambda transaction: transaction.query("SELECT * FROM past_usage"))
    configure(books, 1000, 100)
    configure(books, 1100, 1000)
    assert cpus(books, 1100) == pytest.approx({"team": 4})
    configure(books, 2100, None)
    assert cpus(books, 2100) == {}
    end(books, 2150, ids[:4])
    configure(books, 2200, 100)
    assert cpus(books, 2200) == pytest.approx({"team": 3})
    assert cpus(books, 2300) == pytest.approx({"team": 3.5})
