import random

import pytest

from berth_core.model import EndReason, GroupPolicy, JobState, Phase
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, groups, writes
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.templates import TemplateCache


class Sweep:
    def __init__(self, books, retries=0, **plan):
        self.books = books
        (self.id,) = books.submit(retries=retries, group=GroupPolicy(indexed=True, **plan))
        self.first = self.id + 1

    def released(self):
        queued, _ = self.books.read(queries.queued_among, TemplateCache(), "main", range(1000))
        return list(queued.completion_indexes)

    def start(self, *indexes):
        for index in indexes:
            assert self.books.record(self.first + index, f"u{index}").started == {self.first + index}
            self.books.report(self.first + index, f"u{index}", Phase.RUNNING)

    def end(self, index, reason=EndReason.COMPLETED):
        self.books.report(self.first + index, f"u{index}", Phase.ENDED, reason, int(reason is not EndReason.COMPLETED))

    def run(self, index, reason=EndReason.COMPLETED):
        self.start(index)
        self.end(index, reason)

    def retry(self, failed_only=True, request_id=""):
        return self.books.write(writes.retry, Request("team", request_id), self.id, failed_only)

    def picture(self):
        """Return the group's state, and the first letter of each member's, with X for cancelled."""
        group = self.books.job(self.id)
        states = [JobState(self.books.job(self.first + i).row.state) for i in range(group.members.group.policy.size)]
        letters = "".join("X" if state is JobState.CANCELLED else state.name[0] for state in states)
        return JobState(group.row.state).name.lower(), letters


def test_parallelism_5_of_8_with_6_done_leaves_2_under_way(books):
    sweep = Sweep(books, size=8, parallelism=5)
    assert sweep.released() == [0, 1, 2, 3, 4]
    assert books.record(sweep.first + 5, "early").started == set()
    for index in range(6):
        sweep.run(index)
    assert (sweep.released(), sweep.picture()) == ([6, 7], ("running", "SSSSSSQQ"))


@pytest.mark.parametrize(("limit", "tries"), [(0, 1), (6, 7)])
def test_backoff_limit_is_the_number_of_further_tries(books, limit, tries):
    sweep = Sweep(books, retries=limit, size=1, parallelism=1, max_failed_runs=limit)
    for _ in range(tries):
        sweep.run(0, EndReason.FAILED)
    assert sweep.picture() == ("failed", "F")


def test_a_group_past_its_shared_limit_stops_the_rest_and_ends_when_they_have(books):
    sweep = Sweep(books, retries=1, size=5, parallelism=3, max_failed_runs=1)
    sweep.start(0)
    sweep.run(1, EndReason.REFUSED)
    sweep.run(1, EndReason.FAILED)
    sweep.run(2, EndReason.FAILED)
    assert sweep.picture() == ("running", "RFFXX")
    with pytest.raises(writes.StillStoppingError):
        sweep.retry()
    sweep.end(0, EndReason.CANCELLED)
    assert sweep.picture() == ("failed", "XFFXX")
    assert books.job(sweep.first).runs[0].end_reason == EndReason.GROUP_FAILED
    assert books.job(sweep.id).members.first_failure.row.member_index == 1
    assert (sweep.retry(failed_only=False), sweep.released()) == (5, [0, 1, 2])


def test_failed_indexes_do_not_stop_the_others_and_only_they_are_retried(books):
    sweep = Sweep(books, size=4, parallelism=1, max_failed_members=2)
    for index, reason in enumerate([EndReason.FAILED, EndReason.COMPLETED] * 2):
        sweep.run(index, reason)
    assert sweep.picture() == ("failed", "FSFS")
    assert (sweep.retry(request_id="r"), sweep.released()) == (2, [0])
    sweep.run(0, EndReason.FAILED)
    assert (sweep.retry(request_id="r"), sweep.picture()) == (2, ("running", "FSQS"))
    sweep.run(2)
    sweep.retry()
    sweep.run(0)
    assert sweep.picture() == ("succeeded", "SSSS")


def test_too_many_failed_indexes_fail_the_group(books):
    sweep = Sweep(books, size=4, parallelism=1, max_failed_members=1)
    sweep.run(0, EndReason.FAILED)
    sweep.run(1, EndReason.FAILED)
    assert sweep.picture() == ("failed", "FFXX")
    assert "maxFailedIndexes of 1" in books.job(sweep.id).row.message


def test_one_success_settles_a_work_queue(books):
    sweep = Sweep(books, retries=6, size=3, parallelism=3, max_failed_runs=6, one_success_is_enough=True)
    sweep.start(0, 1, 2)
    sweep.end(0, EndReason.FAILED)
    sweep.end(1)
    assert sweep.picture() == ("running", "FSR")
    sweep.end(2, EndReason.FAILED)
    assert sweep.picture() == ("succeeded", "FSF")


@pytest.mark.parametrize(("later", "expected"), [(59, ("running", "SQ")), (61, ("failed", "SX"))])
def test_a_deadline_fails_a_group_that_is_not_done(books, later, expected):
    sweep = Sweep(books, size=2, parallelism=1, deadline_seconds=60)
    sweep.run(0)

    def enforce(transaction):
        transaction.now = submitted_at + later
        groups.enforce_deadlines(transaction)

    submitted_at = books.job(sweep.id).row.submitted_at
    books.write(enforce)
    assert sweep.picture() == expected


def test_one_cancel_ends_a_group_and_its_history_outlasts_a_retry(books):
    sweep = Sweep(books, size=3, parallelism=1)
    sweep.start(0)
    assert books.read(writes.count_jobs, [sweep.id, sweep.first]) == 3
    books.write(cancels.cancel, [sweep.id], "admin", "wrong input")
    assert sweep.picture() == ("running", "RXX")
    sweep.end(0, EndReason.CANCELLED)
    assert (sweep.picture(), sweep.retry(), sweep.retry(failed_only=False)) == (("cancelled", "XXX"), 0, 3)
    row = books.job(sweep.first).row
    assert (row.state, row.stopping, row.cancelled_by, row.cancel_reason) == (
        JobState.QUEUED,
        0,
        "admin",
        "wrong input",
    )


@pytest.mark.parametrize("seed", range(3))
def test_as_many_are_under_way_as_may_be_and_no_more_whatever_happens(books, seed):
    dice = random.Random(seed)
    sweep, running = Sweep(books, retries=1, size=12, parallelism=3), []
    for _ in range(70):
        step = dice.random()
        if step < 0.4 and sweep.released():
            running.append(dice.choice(sweep.released()))
            sweep.start(running[-1])
        elif step < 0.8 and running:
            sweep.end(running.pop(dice.randrange(len(running))), dice.choice([EndReason.COMPLETED, EndReason.FAILED]))
        elif step < 0.93:
            books.write(cancels.cancel, [sweep.first + dice.randrange(12)], "team", "")
        else:
            sweep.retry(failed_only=dice.random() < 0.5)
        state, members = sweep.picture()
        unfinished = members.count("Q") + members.count("R")
        assert len(running) + len(sweep.released()) == min(3, unfinished)
        assert (state in ("queued", "running")) == bool(unfinished)
