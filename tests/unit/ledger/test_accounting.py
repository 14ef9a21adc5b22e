"""Accounting in both kinds of ledger, on a clock that the tests set."""

import csv
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from berth.cli.output import print_csv
from berth_api.v1.accounting_pb2 import GetAccountingRequest
from berth_core.errors import InputError
from berth_core.model import GPU, GPU_SHARE, EndReason, Phase, RecordedUse, Rules, RunStatus, Template
from berth_ledger.db import accounts
from berth_ledger.idempotency import Request
from berth_ledger.jobs import retention, runs, writes
from berth_submit.records.accounting import answer
from tests.support.core import make_shape

HOUR, DAY = 3600, 86_400
MARCH = datetime(2026, 3, 1, tzinfo=UTC).timestamp()


def at(books, now, work, *arguments):
    def then(transaction):
        transaction.now = MARCH + now
        return work(transaction, *arguments)

    return books.write(then)


def record(transaction, owner="ada", person=None, labels=({},), **requests):
    shapes = [make_shape(Rules("main", labels=tuple(sorted(each.items()))), **requests) for each in labels]
    templates = [Template(b"{}", shape) for shape in shapes]
    submission = writes.Submission(Request(owner, "", b""), ["job"] * len(shapes), templates, person=person)
    ids = list(writes.submit(transaction, submission))
    runs.record(transaction, runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), list(map(str, ids))))
    return ids


def place(books, now, **job):
    return at(books, now, lambda transaction: record(transaction, **job))


def tell(books, now, ids, start=None, end=None, use=None):
    times = {name: MARCH + time for name, time in (("started_at", start), ("ended_at", end)) if time is not None}
    state = (Phase.RUNNING,) if end is None else (Phase.ENDED, EndReason.COMPLETED)
    at(books, now, runs.apply_reports, "east", [(RunStatus(*state, **times, use=use), ids, list(map(str, ids)))])


def ask(books, now, *by, owner="", size=1000, first_day="1970-01-01", **fields):
    def pages(transaction):
        request = GetAccountingRequest(first_day=first_day, by=by, **fields)
        found = [answer(transaction, request, owner, size)]
        while found[-1].next_page_token:
            request.page_token = found[-1].next_page_token
            found.append(answer(transaction, request, owner, size))
        return found

    found = at(books, now, pages)
    rows = [row for page in found for row in page.rows]
    assert sum(row.cpu_hours for row in rows) == pytest.approx(found[0].total.cpu_hours)
    return rows


def cpu_hours(books, now, *by, **options):
    rows = ask(books, now, *by, **options)
    hours = {tuple(getattr(row, key.partition(":")[0]) for key in by): row.cpu_hours for row in rows}
    assert len(hours) == len(rows)
    return hours


def test_a_run_counts_while_it_runs_and_then_once_on_each_of_its_days_for_good(books):
    ids = place(books, 21 * HOUR, cpu=2000, memory=2**29, **{GPU_SHARE: 250})
    assert ask(books, 22 * HOUR, "day") == []
    tell(books, 22 * HOUR, ids, start=22 * HOUR)
    assert cpu_hours(books, 25 * HOUR, "day") == {("2026-03-01",): 4, ("2026-03-02",): 2}
    assert cpu_hours(books, 25 * HOUR, "user", last_day="2026-03-01") == {("ada",): 4}
    for _ in range(2):
        tell(books, 30 * HOUR, ids, start=22 * HOUR, end=28 * HOUR)
    at(books, 40 * HOUR, retention.remove_jobs, 1)
    assert books.read(lambda transaction: transaction.value("SELECT count(*) FROM runs")) == 0
    rows = [(row.day, row.cpu_hours, row.gpu_hours, row.memory_gib_hours) for row in ask(books, 9 * DAY, "day")]
    assert rows == [("2026-03-01", 4, 0.5, 1), ("2026-03-02", 8, 1, 2)]
    assert ask(books, 9 * DAY, "day", pool="other") == ask(books, 9 * DAY, "day", owner="bo") == []


def test_odd_runs_count_for_the_time_that_they_had(books):
    tell(books, HOUR, place(books, 0, owner="never-started", cpu=1000), end=HOUR)
    for owner, skew in (("ahead", 400 * DAY), ("behind", -400 * DAY)):
        tell(books, 2 * HOUR, place(books, 0, owner=owner, cpu=1000), start=skew, end=skew + HOUR)
    tell(books, 2 * HOUR, place(books, 0, owner="stepped", cpu=1000), start=-400 * DAY, end=HOUR)
    tell(books, 2 * HOUR, place(books, 0, owner="backwards", cpu=1000), start=HOUR, end=0)
    devices = {GPU: 1, "amd.com/gpu": 2, "nvidia.com/mig-1g.5gb": 4, "example.com/fpga": 8}
    tell(books, 0, place(books, 0, owner="given-up", cpu=1000, **devices), start=0)
    at(books, 3 * HOUR, runs.give_up, Request("root", "", b""), "east", "")
    expected = {"ahead": 1, "behind": 1, "stepped": 2, "given-up": 3}
    assert cpu_hours(books, 9 * DAY, "day", "user") == {("2026-03-01", user): n for user, n in expected.items()}
    assert ask(books, 9 * DAY, "pool")[0].gpu_hours == 3 * 7


def test_what_was_measured_stands_beside_the_requests_of_the_same_runs(books):
    for owner, use in [
        ("ada", RecordedUse(HOUR, 2**30)),
        ("ada", None),
        ("ada", RecordedUse(float("nan"), 2**31)),
        ("bo", None),
    ]:
        tell(books, 2 * HOUR, place(books, 0, owner=owner, cpu=4000, memory=2**32), 0, 2 * HOUR, use)
    ada, bo = ask(books, DAY, "user")
    assert (ada.cpu_hours, ada.measured_cpu_hours, ada.measured_cpu_request_hours) == (24, 1, 8)
    assert (ada.memory_gib_hours, ada.measured_memory_gib_hours, ada.measured_memory_request_gib_hours) == (24, 6, 16)
    assert [field.name for field, _ in bo.ListFields()] == ["user", "cpu_hours", "memory_gib_hours"]


def test_a_value_or_a_key_for_each_job_makes_no_row_for_each_and_spares_other_labels(books):
    for first in (0, 150):
        labels = [{"project": "p", "trial": str(n), f"z{n}": "x"} for n in range(first, first + 150)]
        tell(books, HOUR, place(books, 0, labels=labels, cpu=1000), 0, HOUR)
    trials = cpu_hours(books, DAY, "label:trial")
    assert trials.pop(("(other)",)) == 200
    assert list(trials.values()) == [1] * 100
    assert cpu_hours(books, DAY, "label:project") == {("p",): 300}
    keys = books.read(lambda transaction: transaction.value("SELECT count(DISTINCT label) FROM accounts"))
    assert keys == 1 + accounts.MOST_KEYS


def test_many_long_runs_that_end_together_never_leave_the_transaction_silent_for_long(books, monkeypatch):
    ids = place(books, 0, labels=[{"project": "p", "trial": str(n)} for n in range(30)], cpu=1000)
    end = RunStatus(Phase.ENDED, EndReason.COMPLETED, started_at=MARCH, ended_at=MARCH + 10 * DAY)
    monkeypatch.setattr(accounts, "DAYS_AT_ONCE", 25)

    def count_sums_between_queries(transaction):
        counts, query, add_to = [0], transaction.query, accounts.add_to
        with monkeypatch.context() as patch:
            patch.setattr(transaction, "query", lambda *given: counts.append(0) or query(*given))
            patch.setattr(accounts, "add_to", lambda *given: counts.append(counts.pop() + 1) or add_to(*given))
            runs.apply_reports(transaction, "east", [(end, ids, list(map(str, ids)))])
        return counts

    counts = at(books, 10 * DAY, count_sums_between_queries)
    assert max(counts) < sum(counts) / 8
    assert cpu_hours(books, 11 * DAY, "label:trial") == {(str(n),): 240 for n in range(30)}
    assert cpu_hours(books, 11 * DAY, "label:project") == {("p",): 30 * 240}


def test_any_period_keys_and_size_of_page_give_the_sums_of_the_runs(books):
    draw, hours, now = random.Random(1), [], 60 * DAY
    for _ in range(25):
        start = draw.randrange(50 * 24)
        end = start + draw.randrange(1, 100) if draw.random() < 0.8 else None
        user, person, team = draw.choice(["ada", "Bo", "_cy"]), draw.choice(["", "é", "z"]), draw.choice(["", "a", "B"])
        ids = place(books, 0, owner=user, person=person or None, labels=[{"team": team} if team else {}], cpu=100)
        tell(books, now, ids, start * HOUR, end and end * HOUR)
        keys = {"user": user, "person": person, "label:team": team, "pool": "main", "cluster": "east"}
        hours += [keys | {"day": date_of(hour // 24)} for hour in range(start, end or now // HOUR)]
    for _ in range(25):
        by, owner = draw.sample(list(hours[0]), draw.randint(1, 4)), draw.choice(["", "", "ada"])
        first, last = sorted(date_of(draw.randrange(-9, 70)) for _ in range(2))
        counted = [hour for hour in hours if first <= hour["day"] <= last and owner in ("", hour["user"])]
        expected = {key: n / 10 for key, n in Counter(tuple(hour[key] for key in by) for hour in counted).items()}
        size = draw.choice([2, 1000]) * (10 if "day" in by else 1)
        found = cpu_hours(books, now, *by, owner=owner, size=size, first_day=first, last_day=last)
        assert found == pytest.approx(expected), (by, owner, first, last)


def date_of(day):
    return datetime.fromtimestamp(MARCH + day * DAY, UTC).date().isoformat()


@pytest.mark.parametrize("books", ["sqlite"], indirect=True)
def test_a_bad_question_is_refused_with_its_cause(books):
    for by, fields, words in [
        ([], {}, "name 1 to 6 keys"),
        (["users"], {}, "cannot sum by"),
        (["label"], {}, "label:KEY"),
        (["label:"], {}, "not a valid key"),
        (["label:a", "label:b"], {}, "one label"),
        (["day"], {"first_day": "March"}, "not a day"),
        (["day"], {"first_day": "2026-03-02", "last_day": "2026-03-01"}, "before it begins"),
        (["day"], {"page_token": '["x"]'}, "page token"),
    ]:
        with pytest.raises(InputError, match=words):
            ask(books, 0, *by, **fields)


def test_exported_text_stays_text_in_a_spreadsheet(capsys):
    print_csv(["person", "hours"], [(f"{start}1", -1.5) for start in "=+-@\t\r"])
    rows = list(csv.reader(capsys.readouterr().out.splitlines()))
    assert rows[1:] == [[f"'{start}1", "-1.5"] for start in ("=", "+", "-", "@", "\\t", "\\r")]
