"""Long changes are written in pieces, with the same result."""

import asyncio
import threading

import pytest

from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.job_pb2 import JobFilter
from berth_core.errors import NotFoundError
from berth_core.model import GroupPolicy, JobState
from berth_ledger import idempotency
from berth_ledger.db.database import JOBS_PER_PIECE
from berth_ledger.events import event_log
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, retention, writes
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.config.schema import Config, Limits, Retention
from berth_runtime.rpc.identity import Caller, caller
from berth_submit import housekeeping
from berth_submit.api.cancel_retry import cancel_jobs, retry_job
from berth_submit.intake.job_limits import JobLimits
from berth_submit.store import Store

SIZE = 2 * JOBS_PER_PIECE + 300
TEAM = Caller("team", False, "laptop")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(cancels, "MEMBERS_PER_PIECE", JOBS_PER_PIECE)


def call(books, work):
    async def serve():
        caller.set(TEAM)
        return await work(Store(books.ledger, None, TemplateCache()))

    return books.run(serve())


def cancel(books, **conditions):
    request = pb.CancelJobsRequest(filter=JobFilter(**conditions), reason="wrong")
    return call(books, lambda store: cancel_jobs(store, request, TEAM))


def retry(books, job_id, request_id):
    request = pb.RetryJobRequest(id=str(job_id), request_id=request_id)
    return call(books, lambda store: retry_job(Config(), store, JobLimits(Limits(), books.ledger), request, TEAM)).count


def largest_change(books, cursor):
    return max(len(event.job_ids) for event in books.read(event_log.after, cursor, 1000))


def sweep(books):
    return books.submit(group=GroupPolicy(SIZE, 10))[0]


def test_a_large_cancel_writes_in_pieces_and_answers_for_all(books):
    ids, others = books.submit(SIZE), books.submit(owner="other")
    cursor = books.read(event_log.latest)
    answer = cancel(books, label_selector="!spot")
    assert (list(answer.ids), answer.count) == (list(map(str, ids)), SIZE)
    assert largest_change(books, cursor) == JOBS_PER_PIECE
    assert books.read(writes.unfinished)[0] == {"other": len(others)}


def test_a_job_that_leaves_the_asked_state_after_the_match_is_spared(books, monkeypatch):
    stays, starts = books.submit(2)
    write = books.ledger.write

    async def start_first(work, *arguments):
        await write(lambda each: each.execute("UPDATE jobs SET state = ? WHERE id = ?", int(JobState.RUNNING), starts))
        return await write(work, *arguments)

    monkeypatch.setattr(books.ledger, "write", start_first)
    answer = cancel(books, states=[JobState.QUEUED])
    assert (list(answer.ids), answer.count) == ([str(stays)], 1)
    assert not books.job(starts).row.stopping


def test_a_large_sweep_is_cancelled_and_retried_in_pieces(books):
    group_id = sweep(books)
    cursor = books.read(event_log.latest)
    assert cancel(books, ids=[str(group_id)]).count == SIZE
    assert books.job(group_id).row.state == JobState.CANCELLED
    for member in (books.job(group_id + 1).row, books.job(group_id + SIZE).row):
        assert (member.cancelled_by, member.cancel_reason, member.cancelled_with) == ("team", "wrong", "laptop")
    assert retry(books, group_id, "") == SIZE
    assert books.job(group_id).members.counts == {JobState.QUEUED: SIZE}
    assert largest_change(books, cursor) == JOBS_PER_PIECE


def test_the_cancel_of_a_sweep_can_be_finished_without_its_caller(books):
    group_id = sweep(books)
    books.write(cancels.cancel, [group_id], "team", "")
    assert books.read(cancels.unfinished) == [group_id]
    assert [books.write(cancels.go_on, group_id) for _ in range(3)] == [True, False, False]
    assert books.job(group_id).row.state == JobState.CANCELLED


def test_a_retry_that_was_cut_short_goes_on_and_queues_no_member_twice(books):
    group_id = sweep(books)
    cancel(books, ids=[str(group_id)])
    key = Request("team", "again", b"retry %d 0" % group_id)
    assert books.write(writes.retry, key, group_id, False) == JOBS_PER_PIECE
    cancel(books, ids=[str(group_id + 1)])
    assert [retry(books, group_id, "again") for _ in range(2)] == [SIZE, SIZE]
    assert books.job(group_id).members.counts == {JobState.QUEUED: SIZE - 1, JobState.CANCELLED: 1}


def test_a_cancel_during_a_retry_ends_the_retry(books):
    group_id, key = sweep(books), Request("team", "again")
    cancel(books, ids=[str(group_id)])
    books.write(writes.retry, key, group_id, False)
    cancel(books, ids=[str(group_id)])
    assert books.write(writes.retry, key, group_id, False) == JOBS_PER_PIECE
    assert books.read(idempotency.resume_at, key) is None
    assert books.job(group_id).members.counts == {JobState.CANCELLED: SIZE}


def test_an_old_sweep_is_removed_in_pieces(books):
    def left():
        return books.read(lambda each: each.value("SELECT count(*) FROM jobs"))

    group_id = sweep(books)
    cancel(books, ids=[str(group_id)])
    books.write(retention.remove_jobs, -1)
    assert left() == SIZE - JOBS_PER_PIECE
    with pytest.raises(NotFoundError, match="no longer kept"):
        retry(books, group_id + SIZE, "")
    books.run(housekeeping.prune(books.ledger, Retention()))
    assert left() == 0


def test_a_user_who_hangs_up_keeps_the_turn_until_their_piece_is_written(books):
    began, may_end, order = threading.Event(), threading.Event(), []

    async def scenario():
        left = asyncio.create_task(books.ledger.write_piece(lambda _: began.set() or may_end.wait()))
        await asyncio.to_thread(began.wait)
        left.cancel()
        again = asyncio.create_task(books.ledger.write_piece(lambda _: order.append("again")))
        for _ in range(10):
            await asyncio.sleep(0)
        small = asyncio.create_task(books.ledger.write(lambda _: order.append("small")))
        await asyncio.sleep(0)
        may_end.set()
        await asyncio.gather(again, small)

    books.run(scenario())
    assert order == ["small", "again"]


@pytest.mark.parametrize("as_sweep", [False, True], ids=["jobs", "a sweep"])
def test_a_large_cancel_frees_no_room_while_its_jobs_still_wait_for_some(books, monkeypatch, as_sweep):
    ids = books.submit(group=GroupPolicy(SIZE, SIZE)) if as_sweep else books.submit(SIZE)
    running, write, waiting_at_the_stop = ids[0] + as_sweep, books.ledger.write, []
    books.record(running, "uid")

    def note(transaction):
        if transaction.value("SELECT stopping FROM jobs WHERE id = ?", running):
            sql = "SELECT count(*) FROM jobs WHERE state = ? AND id > ?"
            waiting_at_the_stop.append(transaction.value(sql, int(JobState.QUEUED), running))

    async def write_and_look(work, *arguments):
        result = await write(work, *arguments)
        await books.ledger.read(note)
        return result

    monkeypatch.setattr(books.ledger, "write", write_and_look)
    assert cancel(books, ids=map(str, ids)).count == SIZE
    assert set(waiting_at_the_stop) == {0}


def test_cancelling_a_sweeps_members_releases_none_of_them(books):
    group_id = sweep(books)
    cursor = books.read(event_log.latest)
    assert cancel(books, group_id=str(group_id)).count == SIZE
    assert event_log.RELEASED not in {event.kind for event in books.read(event_log.after, cursor, 1000)}


def test_a_filter_may_repeat_its_states_any_number_of_times(books):
    books.submit(2)
    assert cancel(books, states=range(100, 20_000)).count == 0
    assert cancel(books, states=[JobState.QUEUED] * 20_000).count == 2
