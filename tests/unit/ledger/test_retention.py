import asyncio

import pytest

from berth_core.model import Axis, EndReason, Grid, GroupPolicy, JobState, Phase, Template
from berth_ledger.events import event_log
from berth_ledger.events.feed import EventFeed, EventsPrunedError
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, retention, writes
from berth_ledger.jobs.reads import queries
from berth_runtime.config.schema import Retention
from berth_submit.housekeeping import prune, sweep
from tests.support.core import make_shape

AT_ONCE = Retention(jobSeconds=1e-6, eventSeconds=1e-6)
TABLES = ("jobs", "runs", "job_groups", "grid_pieces", "events", "requests", "templates")


def clean(books, kept=AT_ONCE):
    """Return the counts of rows that are left, for the tables that have any."""
    books.run(prune(books.ledger, kept))
    books.run(sweep(books.ledger, kept))
    counts = books.read(lambda transaction: [transaction.value(f"SELECT count(*) FROM {name}") for name in TABLES])
    return {name: count for name, count in zip(TABLES, counts, strict=True) if count}


def finish(books, job_id):
    assert books.record(job_id, f"u{job_id}").started == {job_id}
    books.report(job_id, f"u{job_id}", Phase.ENDED, EndReason.COMPLETED)


def test_nothing_goes_before_its_time(books):
    finish(books, *books.submit(request_id="r"))
    assert clean(books, Retention()) == {"jobs": 1, "runs": 1, "events": 3, "requests": 1, "templates": 1}
    assert clean(books) == {}


def test_a_request_id_and_a_template_last_as_long_as_any_of_their_jobs_and_no_id_is_used_again(books):
    first, second = books.submit(2, request_id="r")
    template_id = books.job(first).row.template_id
    finish(books, first)
    assert clean(books) == {"jobs": 1, "requests": 1, "templates": 1}
    assert books.submit(2, request_id="r") == [first, second]
    finish(books, second)
    assert clean(books) == {}
    assert books.submit(request_id="r") == [second + 1]
    assert books.job(second + 1).row.template_id > template_id


def test_a_group_goes_whole_and_its_neighbours_stay(books):
    (group,) = books.submit(group=GroupPolicy(size=2, parallelism=2))
    (neighbour,) = books.submit()
    books.record(neighbour, "live")
    finish(books, group + 1)
    assert clean(books) == {"jobs": 4, "runs": 2, "job_groups": 1, "templates": 1}
    finish(books, group + 2)
    assert clean(books) == {"jobs": 1, "runs": 1, "templates": 1}


def test_a_grids_values_are_stored_apart_from_its_policy_and_go_with_it(books):
    (group,) = books.submit(group=GroupPolicy(2, 2, grid=Grid((Axis(("a",), 2),), (b'[["x"],["y"]]',))))
    assert books.job(group).members.group.policy.grid.pieces == ()
    finish(books, group + 1)
    assert clean(books)["grid_pieces"] == 1
    assert [books.job(group + at).values for at in (1, 2)] == [{"a": "x"}, {"a": "y"}]
    finish(books, group + 2)
    assert clean(books) == {}


def test_a_template_that_is_used_again_during_the_sweep_stays(books):
    finish(books, *books.submit())
    books.run(prune(books.ledger, AT_ONCE))
    used, last_job, _ = books.read(retention.templates_in_use, 0)
    assert used == set()
    (job_id,) = books.submit()
    books.write(retention.remove_templates, [1], last_job)
    assert books.job(job_id).template.pod == b"{}"


@pytest.mark.parametrize("later_events", [0, 1])
@pytest.mark.parametrize("feed_was_behind", [False, True])
def test_a_reader_whose_events_are_gone_is_told_so(books, later_events, feed_was_behind):
    feed = EventFeed(books.ledger)
    if feed_was_behind:
        feed._advance(0)
    books.submit()
    clean(books)
    for _ in range(later_events):
        books.submit()

    async def read():
        following = asyncio.create_task(feed.follow())
        async with asyncio.timeout(20):
            with pytest.raises(EventsPrunedError):
                await feed.after(0)
            await feed.change_to(99, 0)
            cursor = await books.ledger.read(event_log.latest)
            await books.ledger.write(event_log.emit, JobState.QUEUED, [7])
            assert [event.job_ids for event in await feed.after(cursor)] == [(7,)]
        following.cancel()

    books.run(read())


def test_rows_and_disk_use_level_off_and_the_waiting_job_stays(books, tmp_path):
    (waiting,) = books.submit(request_id="waits")
    pages = []
    for number in range(10):
        templates = [Template(b'{"n": %d}' % (number * 20 + i), make_shape(cpu=1)) for i in range(20)]
        ids = books.write(
            writes.submit, writes.Submission(Request("team", f"r{number}"), ["job"] * 1000, templates * 50)
        )
        finish(books, ids[0])
        books.write(cancels.cancel, list(ids), "team", "")
        assert clean(books) == {"jobs": 1, "requests": 1, "templates": 1}
        if (tmp_path / "ledger.db").exists():  # PostgreSQL reuses its space only after autovacuum has been by.
            pages.append(books.read(lambda transaction: transaction.value("PRAGMA page_count")))
    assert all(count <= 1.1 * pages[1] for count in pages)
    assert books.read(queries.states, [waiting]) == {waiting: JobState.QUEUED}
