"""The times that `berth list` takes, and what the client makes of the pages of a list."""

from datetime import UTC, datetime, timedelta

import pytest
import typer

from berth import BerthError, InvalidRequestError
from berth._listing import listing
from berth.cli.jobs.moments import parse_since, parse_until
from berth_api.v1.job_pb2 import Job
from berth_api.v1.submit_pb2 import ListJobsResponse

NO_SEARCH = {"name": None, "since": None, "until": None, "last": None, "newest_first": False}


def test_dates_times_and_ages_are_read():
    assert parse_since("2026-03-01") == datetime(2026, 3, 1).astimezone()
    assert parse_until("2026-03-01") == datetime(2026, 3, 2).astimezone()
    assert parse_until("2026-03-01 14:30") == datetime(2026, 3, 1, 14, 30).astimezone()
    assert parse_since("2026-03-01T14:30+02:00") == datetime(2026, 3, 1, 12, 30, tzinfo=UTC)
    assert parse_since("9:05Z").astimezone(UTC).strftime("%H:%M") == "09:05"
    assert datetime.now(UTC) - timedelta(days=30) <= parse_since("30d") <= datetime.now(UTC) - timedelta(days=30)


@pytest.mark.parametrize("text", ["", "2026", "yesterday", "2026-13-01", "25:00", "-1d", "9999999999d"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(typer.BadParameter, match="not a date, a time or an age"):
        parse_since(text)


@pytest.mark.parametrize("search", [{"name": "a"}, {"since": timedelta(1)}, {"until": timedelta(1)}, {"last": 1}])
def test_a_server_that_ignores_a_search_is_refused(search):
    made = listing({}, **NO_SEARCH | search)
    with pytest.raises(BerthError, match="too old"):
        made.take(made.requests[0], ListJobsResponse(jobs=[Job(id="1")]))


@pytest.mark.parametrize("search", [{"name": ""}, {"last": 0}, {"since": timedelta.max}])
def test_a_search_that_means_nothing_is_refused(search):
    with pytest.raises(InvalidRequestError):
        listing({}, **NO_SEARCH | search)
