"""What both kinds of ledger keep of traced jobs."""

from berth_core.lifecycle.dependencies import Dependency
from berth_core.model import EndReason, GroupPolicy, Phase
from berth_ledger.jobs import cancels, retention, traces
from berth_ledger.jobs.traces import Progress
from tests.unit.ledger.test_dependencies import SUCCESS, submit_all

PARENT = f"00-{'a' * 32}-{'b' * 16}-01"


def test_only_traced_jobs_have_rows_and_their_runs_and_dependencies_are_read(books):
    (plain,) = books.submit()
    waits = {1: [Dependency(SUCCESS, (plain,))]}
    gang, dependent = submit_all(
        books, waits, 2, groups={0: GroupPolicy(2, 2, gang=True)}, traceparents={0: PARENT, 1: PARENT}
    )
    members = [dependent + 1, dependent + 2]
    assert books.read(traces.after, 0, 100) == [gang, dependent, *members]
    assert [job.id for job in books.read(traces.load, {plain, gang}) if job.in_gang] == members
    assert books.read(traces.load, {dependent})[0].dependencies_until == float("inf")
    for job_id in (plain, dependent):
        books.record(job_id, f"u{job_id}")
        books.report(job_id, f"u{job_id}", Phase.ENDED, EndReason.COMPLETED)
    books.write(traces.store, {gang: None, dependent: Progress(1, 5.5), members[0]: Progress(2, 6)})
    (job,) = books.read(traces.load, {dependent})
    assert (job.progress, job.may_go_on, job.runs[1].end_reason) == ((1, 5.5), False, EndReason.COMPLETED)
    assert job.dependencies_until == books.job(plain).row.finished_at
    assert books.read(traces.after, 0, 100) == [dependent, *members]


def test_a_trace_that_nobody_told_goes_with_its_job(books):
    *ended, waiting = submit_all(
        books, {}, 3, groups={0: GroupPolicy(3, 1)}, traceparents=dict.fromkeys(range(3), PARENT)
    )
    books.write(cancels.cancel, ended, "team", "")
    books.write(retention.remove_jobs, -1)
    assert books.read(traces.after, 0, 100) == [waiting]
