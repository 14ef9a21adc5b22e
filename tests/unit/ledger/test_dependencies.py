import pytest

from berth_core.errors import InputError, NotFoundError, RefusedError
from berth_core.lifecycle.dependencies import Dependency, DependencyKind
from berth_core.model import EndReason, GroupPolicy, JobState, Phase, Template
from berth_ledger.events import event_log
from berth_ledger.files import references
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, groups, job_files, retention, writes
from berth_ledger.jobs.dependencies import gates, reads
from tests.support.core import make_shape

SUCCESS, FAILURE, ANY, EACH = DependencyKind


def submit_all(books, dependencies, count, **more):
    templates = [Template(b"{}", make_shape(cpu=1))] * count
    submission = writes.Submission(Request("team", ""), ["job"] * count, templates, dependencies=dependencies, **more)
    return list(books.write(writes.submit, submission))


def after(books, kind, *ids, group=None):
    return submit_all(books, {0: [Dependency(kind, ids)]}, 1, groups={0: group} if group else {})[0]


def run(books, job_id, reason=EndReason.COMPLETED):
    uid = f"{job_id}.{books.job(job_id).row.runs}"
    assert books.record(job_id, uid).started == {job_id}
    books.report(job_id, uid, Phase.ENDED, reason)


def retry(books, job_id):
    return books.write(writes.retry, Request("team", ""), job_id, False)


def sql(books, statement):
    return books.read(lambda transaction: transaction.query(statement))


def test_the_last_end_releases_a_job_and_tells_its_queue(books):
    first, second = books.submit(2)
    last = after(books, SUCCESS, first, second)
    run(books, first)
    assert books.read(reads.blocked, [first, last]) == {last: (True, False)}
    assert books.read(reads.unmet, last) == [(SUCCESS, 2, 1, [second])]
    assert books.read(reads.upstream, [last], 9) == [(first, last, SUCCESS), (second, last, SUCCESS)]
    assert books.read(reads.downstream, [first], 9) == [(first, last, SUCCESS)]
    cursor = books.read(event_log.latest)
    run(books, second)
    assert books.read(event_log.after, cursor, 9)[-1][1:] == (event_log.RELEASED, (last,))
    assert books.read(reads.blocked, [last]) == {}


@pytest.mark.parametrize("books", ["sqlite"], indirect=True)
def test_a_long_chain_is_cancelled_with_its_cause_and_comes_back_up_to_what_a_user_cancelled(books):
    chain = submit_all(books, {at: [Dependency(SUCCESS, (), [at - 1])] for at in range(1, 1000)}, 1000)
    run(books, chain[0], EndReason.FAILED)
    assert books.job(chain[1]).row.message == f"it waited for the success of job {chain[0]}, which failed"
    assert books.read(writes.unfinished)[0] == {}
    with pytest.raises(RefusedError, match=f'Run "berth retry {chain[0]}" first'):
        retry(books, chain[-1])
    books.write(cancels.cancel, [chain[990]], "team", "")
    retry(books, chain[0])
    assert books.read(writes.unfinished)[0] == {"team": 990}
    assert len(books.read(reads.blocked, chain)) == 989


def test_a_dependency_that_is_refused_queues_nothing(books):
    (theirs,), (own,) = books.submit(owner="other"), books.submit()
    (sweep,) = books.submit(group=GroupPolicy(2, 2))
    for job_id in (theirs, sweep + 3, 2**62):  # The second would be the new job's own id.
        with pytest.raises(NotFoundError, match=f'team has no job "{job_id}" to wait for'):
            after(books, ANY, job_id)
    with pytest.raises(InputError, match="waits for itself"):
        submit_all(books, {0: [Dependency(ANY, (), [1])], 1: [Dependency(ANY, (), [0])]}, 2)
    with pytest.raises(InputError, match="is waited for is not a sweep"):
        after(books, EACH, own, group=GroupPolicy(2, 2))
    with pytest.raises(InputError, match="one of 3 members waits for one of 2"):
        after(books, EACH, sweep, group=GroupPolicy(3, 3))
    assert books.read(writes.unfinished) == ({"team": 3, "other": 1}, sweep + 2)


def test_members_follow_their_counterparts_through_one_edge(books):
    (first,) = books.submit(group=GroupPolicy(3, 3))
    second = after(books, EACH, first, group=GroupPolicy(3, 1))
    run(books, first + 3)
    run(books, first + 2, EndReason.FAILED)
    assert [books.job(second + at).row.gated for at in (1, 3)] == [2, 0]
    assert books.job(second + 2).row.state == JobState.CANCELLED
    assert books.read(reads.unmet, second + 1) == [(EACH, 1, 1, [first + 1])]
    assert books.read(reads.unmet, second) == [(EACH, 3, 1, [first])]
    assert books.read(reads.root_cause, second + 2) == first + 2
    assert sql(books, "SELECT count(*) FROM edges") == [(1,)]
    books.write(cancels.cancel, [second + 1, second + 3], "team", "")
    assert books.read(reads.root_cause, after(books, SUCCESS, second)) == first + 2
    retry(books, first)
    assert books.read(reads.blocked, [second + 2]) == {second + 2: (True, False)}


@pytest.mark.parametrize("gang", [False, True])
def test_a_group_that_was_cancelled_by_its_condition_comes_back_whole(books, gang):
    (first,) = books.submit()
    group = after(books, SUCCESS, first, group=GroupPolicy(2, 2, gang=gang))
    ids = [group, group + 1, group + 2]
    books.write(writes.reject, [first], "a cluster")
    assert {books.job(each).row.state for each in ids} == {JobState.CANCELLED}
    retry(books, first)
    assert books.read(reads.blocked, ids) == dict.fromkeys(ids, (True, False))
    run(books, first)
    assert [books.job(each).row.gated for each in ids] == ([0, 1, 1] if gang else [1, 0, 0])


@pytest.mark.parametrize(("kind", "gang"), [(SUCCESS, False), (SUCCESS, True), (EACH, False)])
def test_a_deadline_does_not_count_while_its_group_waits_or_is_held(books, kind, gang):
    (first,) = books.submit(group=GroupPolicy(1, 1))
    group = after(books, kind, first, group=GroupPolicy(1, 1, deadline_seconds=60, gang=gang))

    def counts():
        return bool(books.read(groups.sizes_and_deadlines, [group])[group][1])

    assert not counts()
    run(books, first + 1)
    assert counts()
    assert (books.write(gates.suspend, [group]), counts()) == ([group], False)
    assert books.read(reads.blocked, [group + 1]) == {group + 1: (False, True)}
    assert (books.write(gates.resume, [group]), counts()) == ([group], True)


@pytest.mark.parametrize("offset", [pytest.param(0, id="a sweep"), pytest.param(1, id="its member")])
def test_a_job_and_its_files_are_kept_until_its_dependents_have_ended(books, offset):
    (sweep,) = books.submit(group=GroupPolicy(1, 1))
    dependent = after(books, SUCCESS, sweep + offset)
    run(books, sweep + 1)
    books.write(references.record, sweep + 1, 1, references.Role.RESULTS, 7)
    books.write(retention.remove_jobs, -9)
    books.write(references.expire, -9)
    assert sql(books, "SELECT archive_id FROM job_files") == [(7,)]
    for job_id in (sweep, sweep + 1):
        with pytest.raises(RefusedError, match=f"job {dependent} depends on job {sweep + offset}"):
            books.write(job_files.delete, job_id, 0)
    run(books, dependent)
    books.write(references.expire, -9)
    assert sql(books, "SELECT archive_id FROM job_files") == [(None,)]
    books.write(retention.remove_jobs, -9)
    assert sql(books, "SELECT id FROM jobs UNION SELECT id FROM conditions UNION SELECT job_id FROM edges") == []
