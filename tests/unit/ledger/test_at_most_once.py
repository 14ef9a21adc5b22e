import pytest

from berth_core.model import EndReason, GroupPolicy, JobState, Phase, RunReport, RunStatus, Template
from berth_ledger.idempotency import Request
from berth_ledger.jobs import runs, writes
from tests.support.core import make_shape

BEFORE_THE_START = (EndReason.REFUSED, EndReason.RESERVATION_LOST, EndReason.NOT_BOUND)


def submit(books, group=None, once=True):
    template = Template(b'{"once": %d}' % once, make_shape(cpu=1), retries=5, at_most_once=once)
    return books.write(
        writes.submit, writes.Submission(Request("team"), ["job"], [template], {0: group} if group else {})
    )[0]


def start_gang(books, once=True):
    gang = submit(books, GroupPolicy(2, 2, gang=True), once)
    members = [gang + 1, gang + 2]
    books.write(runs.record, runs.Reserved("main", 1, "east", 10, members, ["n", "m"], list(map(str, members)), [gang]))
    return gang, members


def state(books, job_id):
    return JobState(books.job(job_id).row.state)


def test_only_a_run_that_surely_never_began_is_followed_by_another(books):
    for reason in set(EndReason) - {EndReason.COMPLETED}:
        for seen_running in (False, True):
            job_id = submit(books)
            books.record(job_id, str(job_id))
            if seen_running:
                books.report(job_id, str(job_id), Phase.RUNNING)
            books.report(job_id, str(job_id), Phase.ENDED, reason)
            again = reason in BEFORE_THE_START and not seen_running
            assert state(books, job_id) is (JobState.QUEUED if again else JobState.FAILED), (reason, seen_running)


def test_a_gang_fails_if_one_member_is_turned_away_and_waits_again_if_all_are(books):
    gang, (first, second) = start_gang(books)
    books.report(first, str(first), Phase.ENDED, EndReason.REFUSED)
    books.report(second, str(second), Phase.ENDED, EndReason.CANCELLED)
    assert state(books, gang) is JobState.FAILED

    gang, members = start_gang(books)
    gone = RunReport(RunStatus(Phase.GONE), members, list(map(str, members)))
    books.write(runs.apply_reports, "east", [gone])
    assert state(books, gang) is JobState.QUEUED


@pytest.mark.parametrize(("fail", "expected"), [(False, JobState.QUEUED), (True, JobState.FAILED)])
def test_giving_up_one_node_of_a_gang_fails_the_gang_only_on_request(books, fail, expected):
    gang, (first, second) = start_gang(books, once=False)
    assert books.write(runs.give_up, Request("admin"), "east", "n", fail) == 1
    books.report(second, str(second), Phase.ENDED, EndReason.CANCELLED)
    assert state(books, gang) is expected

    books.report(first, str(first), Phase.ENDED, EndReason.GIVEN_UP)  # The agent only repeats the operator.
    assert books.job(first).runs[0].may_be_alive
    books.report(first, str(first), Phase.GONE)
    assert not books.job(first).runs[0].may_be_alive
