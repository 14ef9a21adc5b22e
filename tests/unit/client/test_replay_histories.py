import gzip

import pytest

from berth.replay.job_list import Needs, read_jobs
from berth.replay.timed.history import LoggedJob
from berth.replay.timed.job_table import read_job_table
from berth.replay.timed.swf import read_swf
from berth_core.errors import InputError

OWN = "name,cpu_milli,arrival_time,run_time"


def row(number=1, arrival=10, run=60, allocated=4, requested=8, estimate=90, status=1, user=7):
    return f" {number} {arrival} 5 {run} {allocated} -1 -1 {requested} {estimate} -1 {status} {user} 3 -1 -1 -1 -1 -1"


def swf(*rows, gangs=False):
    return read_swf("\r\n".join(["\ufeff; Computer: SP2", *rows, ""]).encode(), "log.swf", gangs=gangs)


def table(*rows):
    return read_job_table("\n".join(rows).encode(), "jobs.csv")


def test_a_row_of_a_log_is_one_job_or_a_gang_of_its_processors():
    assert swf(row()).jobs == [LoggedJob("1", "7", 10, 60, 90, Needs(8000, 0, 0, ()))]
    assert swf(row(), gangs=True).jobs == [LoggedJob("1", "7", 10, 60, 90, Needs(1000, 0, 0, ()), members=8)]


def test_a_log_may_lack_the_request_the_estimate_and_the_user():
    (job,) = swf(row(requested=-1, estimate=-1, user=-1)).jobs
    assert (job.needs.cpu_milli, job.time_limit, job.user) == (4000, 0, "(unknown)")


def test_jobs_are_sorted_by_arrival_and_ties_keep_their_order():
    assert [job.name for job in swf(row(9, 30), row(8, 20), row(7, 30)).jobs] == ["8", "9", "7"]


def test_unusable_rows_are_counted_by_cause_with_their_lines():
    bad = (row(run=0), row(run=-1), row(arrival=-1), row(allocated=0, requested=-1), row(status=2), row(run="nan"))
    history = swf(row(), *bad, "2 10 5")
    assert (len(history.jobs), history.skipped) == (1, 7)
    assert history.notes == [
        "2 rows skipped for having no run time: lines 3, 4.",
        "1 row skipped for having no arrival time: line 5.",
        "1 row skipped for having no processors: line 6.",
        "1 row skipped for being only a part of a job: line 7.",
        "1 row skipped for a field that is not a number: line 8.",
        "1 row skipped for not having 18 fields: line 9.",
    ]


def test_a_log_with_no_usable_row_is_refused_with_the_causes():
    with pytest.raises(InputError, match=r"no job that can be replayed.*18 fields: line 2"):
        swf("name,cpu_milli")


def test_a_logs_comments_may_be_in_any_encoding():
    log = f"; Installation: Tekniska högskolan\r\n{row()}\r\n"
    for encoding in ("latin-1", "utf-16"):
        assert read_swf(log.encode(encoding), "log.swf", gangs=False).jobs == swf(row()).jobs
    with pytest.raises(InputError, match="line 3: this is not UTF-8"):
        read_swf(f"{log}ö".encode("latin-1"), "log.swf", gangs=False)


def test_a_packed_log_is_read_unless_it_is_cut_short():
    packed = gzip.compress(row().encode())
    assert read_swf(packed, "log.SWF.gz", gangs=False).jobs == swf(row()).jobs
    with pytest.raises(InputError, match="cannot be unpacked"):
        read_swf(packed[:-9], "log.swf.gz", gangs=False)


def test_a_packed_log_is_not_unpacked_past_the_limit(monkeypatch):
    monkeypatch.setattr("berth.replay.timed.swf.MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(InputError, match="unpacks to over 1 MiB"):
        read_swf(gzip.compress(bytes(2**20)) * 2 + b"never reached", "log.swf.gz", gangs=False)


def test_a_log_without_timed_is_refused_with_the_remedy():
    with pytest.raises(InputError, match="add --timed"):
        read_jobs(row().encode(), "log.swf")


def test_csv_gives_every_field_of_a_job():
    history = table(f"{OWN},time_limit,user,members,priority,num_gpu", "a,500,7,60,90,vision,4,0,2", "b,1,9,1,,,,,")
    assert history.jobs == [
        LoggedJob("a", "vision", 7, 60, 90, Needs(500, 0, 2, ()), members=4, priority=0),
        LoggedJob("b", "(unknown)", 9, 1, 0, Needs(1, 0, 0, ())),
    ]


def test_alibabas_wait_is_no_part_of_the_run_and_a_job_that_never_started_is_skipped():
    history = table("name,cpu_milli,creation_time,deletion_time,scheduled_time", "a,1,10,100,40", "b,1,10,100,")
    assert [(job.arrival, job.run_time) for job in history.jobs] == [(10, 60)]
    assert history.notes[-1] == "1 row skipped for having no scheduled_time: line 3."
    assert table("name,cpu_milli,creation_time,deletion_time", "a,1,10,100").jobs[0].run_time == 90


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (("name,cpu_milli,arrival_time", "a,1,0"), "add the columns arrival_time and run_time"),
        ((OWN, "a,1,2024-01-02,5"), "line 2: arrival_time is"),
        ((OWN, "a,1,0,01:00:00"), "line 2: run_time is"),
        ((f"{OWN},members", "a,1,0,5,0"), "line 2: members is"),
    ],
)
def test_csv_that_would_be_misread_is_refused(rows, message):
    with pytest.raises(InputError, match=message):
        table(*rows)
