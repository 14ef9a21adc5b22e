import random

import pytest

from berth_core.errors import RefusedError
from berth_core.model import EndReason, GroupPolicy, JobState, Phase, RunStatus, Template
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.events import event_log
from berth_ledger.idempotency import Request
from berth_ledger.jobs import admission, cancels, retention, runs, stops, writes
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.templates import TemplateCache
from berth_ledger.sharing import holds, usage
from berth_ledger.sharing.limits import LimitKind
from tests.support.core import make_shape


def sql(books, statement, *values):
    return books.read(lambda transaction: transaction.query(statement, *values))


def set_quota(books, amounts):
    def store(transaction):
        transaction.execute("INSERT INTO pools (name, purpose, dru_mode, is_default) VALUES ('main', '', 'default', 1)")
        columns = "kind", "pool", "owner", "amounts", "reason", "changed_by", "changed_at"
        transaction.insert("limits", columns, [(int(LimitKind.QUOTA), "main", "team", amounts, "", "admin", 0.0)])
        usage.follow_quotas(transaction, "main")

    books.write(store)


class Gang:
    def __init__(self, books, size=3, retries=0):
        self.books = books
        (self.id,) = books.submit(retries=retries, group=GroupPolicy(size, size, gang=True))
        self.members = list(range(self.id + 1, self.id + 1 + size))
        self.attempts = 0

    def record(self, members=None, fence=1):
        members = members or self.members
        uids = [f"{member}.{self.attempts + 1}" for member in members]
        reserved = runs.Reserved("main", fence, "east", 10, members, ["n"] * len(members), uids, [self.id])
        recorded = self.books.write(runs.record, reserved)
        self.attempts += bool(recorded.started)
        return recorded

    def end(self, rank, reason=EndReason.CANCELLED, code=None):
        member = self.members[rank]
        self.books.report(member, f"{member}.{self.attempts}", Phase.ENDED, reason, code)

    def preempt(self):
        self.books.write(stops.stop_runs, [(member, self.attempts) for member in self.members], EndReason.PREEMPTED)

    def to_stop(self):
        return sorted(
            run.job_id - self.members[0]
            for run in self.books.read(runs.open_runs, "east")
            if run.stop_reason and run.job_id in self.members
        )

    def waits(self):
        return bool(self.books.read(queries.queued_among, TemplateCache(), "main", [], [self.id])[0].ids)

    def failures(self):
        return sql(self.books, "SELECT failures FROM jobs WHERE id = ?", self.id)[0][0]

    def picture(self):
        """Return the gang's state, and the first letter of each member's, with X for cancelled."""
        own, *states = (JobState(self.books.job(each).row.state) for each in [self.id, *self.members])
        return own.name.lower(), "".join("X" if state is JobState.CANCELLED else state.name[0] for state in states)


def test_a_gang_is_recorded_whole_or_not_at_all(books):
    gang = Gang(books)
    assert books.read(writes.unfinished)[0] == {"team": 3}
    assert books.record(gang.members[0], "alone").started == books.record(gang.id, "own").started == set()
    assert gang.record(gang.members[:2]) == (set(), set())
    assert gang.record(fence=0) == (set(), set(gang.members))
    cursor = books.read(event_log.latest)
    assert gang.record().started == set(gang.members)
    assert (event_log.RELEASED, (gang.id, *gang.members)) in [
        each[1:] for each in books.read(event_log.after, cursor, 9)
    ]
    assert (gang.record(), gang.waits(), gang.picture()) == ((set(), set()), False, ("running", "CCC"))


def test_the_first_failure_stops_the_others_and_is_the_only_one(books):
    gang = Gang(books)
    gang.record()
    gang.end(1, EndReason.FAILED, 7)
    assert (gang.to_stop(), gang.picture()) == ([0, 2], ("running", "CFC"))
    gang.end(0, EndReason.FAILED, 1)  # It lost its peer.
    gang.end(2)
    assert gang.picture() == ("failed", "XFX")
    assert books.job(gang.members[2]).runs[0].end_reason == EndReason.GROUP_FAILED
    assert books.write(writes.retry, Request("team", ""), gang.members[2], True) == 3
    assert (gang.waits(), gang.picture(), gang.failures()) == (True, ("queued", "QQQ"), 0)


def test_a_member_whose_results_are_not_stored_fails_the_gang_but_stops_and_reruns_nobody(books):
    gang = Gang(books, size=2, retries=3)
    gang.record()
    gang.end(1, EndReason.RESULTS_NOT_STORED, 0)
    assert (gang.to_stop(), gang.picture()) == ([], ("running", "CF"))
    gang.end(0, EndReason.COMPLETED, 0)
    assert (gang.waits(), gang.picture()) == (False, ("failed", "SF"))


def test_a_retry_costs_one_and_waits_for_the_last_member(books):
    gang = Gang(books, retries=1)
    gang.record()
    gang.end(0, EndReason.COMPLETED)
    gang.end(1, EndReason.NODE_LOST)
    assert (gang.waits(), gang.to_stop()) == (False, [2])
    cursor = books.read(event_log.latest)
    gang.end(2, EndReason.FAILED, 1)
    assert (gang.waits(), gang.picture(), gang.failures()) == (True, ("queued", "QQQ"), 1)
    assert any(gang.id in event.job_ids for event in books.read(event_log.after, cursor, 9))
    gang.record()
    for rank in range(3):
        gang.end(rank, EndReason.FAILED, 1)
    assert gang.picture() == ("failed", "FXX")


def test_preemption_and_a_refused_launch_cost_nothing(books):
    gang = Gang(books, size=2)
    gang.record()
    gang.preempt()
    gang.end(0)
    gang.end(1, EndReason.FAILED, 1)
    assert gang.record().started
    gang.end(1, EndReason.REFUSED)
    gang.preempt()
    gang.end(0)
    assert (gang.waits(), gang.failures()) == (True, 0)
    assert [run.end_reason for run in books.job(gang.members[0]).runs] == [EndReason.PREEMPTED, EndReason.GROUP_FAILED]


@pytest.mark.parametrize("plan", [None, GroupPolicy(1, 1, max_failed_runs=0)])
def test_a_preempted_job_or_member_of_a_sweep_is_queued_again(books, plan):
    job_id = books.submit(group=plan)[0] + bool(plan)
    books.record(job_id, "u")
    books.write(stops.stop_runs, [(job_id, 1)], EndReason.PREEMPTED)
    books.report(job_id, "u", Phase.ENDED, EndReason.CANCELLED)
    assert sql(books, "SELECT state, held, failures, not_before FROM jobs WHERE id = ?", job_id) == [(1, 0, 0, 0)]


def test_cancelling_a_member_cancels_the_gang_and_frees_its_room(books):
    gang, (alone,) = Gang(books), books.submit()
    kept = [(member, gang.id) for member in gang.members] + [(alone, alone)]
    books.write(holds.put, [holds.Hold(*ids, 1, "main", "east", "n", 0.0) for ids in kept])
    assert books.read(writes.count_jobs, gang.members[:1]) == 3
    books.write(cancels.cancel, gang.members[:1], "team", "")
    assert (gang.picture(), gang.record()) == (("cancelled", "XXX"), (set(), set()))
    assert [hold.job_id for hold in books.read(holds.of_pool, "main")] == [alone]
    books.write(cancels.cancel, [alone], "team", "")
    assert books.read(holds.of_pool, "main") == []
    books.write(retention.remove_jobs, -1)
    assert sql(books, "SELECT id FROM jobs") == sql(books, "SELECT id FROM job_groups") == []


def test_a_rejected_gang_fails_whole(books):
    gang = Gang(books, retries=3)
    books.write(writes.reject_gangs, [gang.id], "no such namespace")
    assert (gang.picture(), books.job(gang.id).row.message) == (("failed", "FFF"), "no such namespace")


def test_a_quota_counts_the_whole_gang(books):
    set_quota(books, '{"cpu": 4}')
    small, large = (Template(b"{}", make_shape(cpu=cpu)) for cpu in (1, 4))
    for size, members in ((5, {}), (2, {0: [("a", small), ("b", large)]})):
        plans = {0: GroupPolicy(size, size, gang=True)}
        with pytest.raises(RefusedError, match="a gang needs cpu=5m"):
            books.write(
                admission.submit, writes.Submission(Request("team", ""), ["g"], [small], plans, members=members)
            )
    first, second = Gang(books), Gang(books)
    assert first.record().started
    assert (second.record(), second.waits()) == ((set(), set(second.members)), True)


def check_books(books, gangs):
    rows = {row[0]: row[1:] for row in sql(books, "SELECT id, state, held, runs FROM jobs")}
    open_runs = sql(books, "SELECT id, stop_reason FROM runs WHERE ended_at IS NULL")
    asked = {run_id // RUNS_PER_JOB: reason is not None for run_id, reason in open_runs}
    for gang in gangs:
        (state, held, _), members = rows[gang.id], [rows[member] for member in gang.members]
        live = [member for member in gang.members if member in asked]
        assert {member[2] for member in members} == {gang.attempts}
        assert (state == JobState.QUEUED) == (not held) == all(each[:2] == (JobState.QUEUED, 1) for each in members)
        assert (state == JobState.RUNNING) == bool(live)
        assert all(member[1] for member in members if member[0] == JobState.QUEUED)
        if state >= JobState.SUCCEEDED:
            assert all(member[0] >= JobState.SUCCEEDED for member in members)
        if any(rows[each][0] != JobState.SUCCEEDED for each in gang.members if each not in live):
            assert all(asked[member] for member in live)
    used = books.read(usage._load, "main", ["team"])["team"]
    assert (used["count"], used["cpu"]) == (len(open_runs), len(open_runs))
    assert len(open_runs) <= 6


@pytest.mark.parametrize("seed", range(2))
def test_no_gang_is_ever_partly_queued_and_usage_matches_open_runs(books, seed):
    chance = random.Random(seed)
    set_quota(books, '{"count": 6}')
    gangs = [Gang(books, size, retries=size % 3) for size in (1, 2, 3, 4)]
    reasons = [EndReason.COMPLETED, EndReason.COMPLETED, EndReason.FAILED, EndReason.REFUSED, EndReason.CANCELLED]
    for _ in range(200):
        gang, roll = chance.choice(gangs), chance.random()
        if roll < 0.25:
            gang.record()
        elif roll < 0.8:
            gang.end(chance.randrange(len(gang.members)), chance.choice(reasons))
        elif roll < 0.85:
            gang.preempt()
        elif roll < 0.88:
            books.write(cancels.cancel, [chance.choice([gang.id, *gang.members])], "team", "")
        elif roll < 0.9:
            books.write(writes.reject_gangs, [gang.id], "no")
        elif books.job(gang.id).row.state == JobState.SUCCEEDED:
            gangs[gangs.index(gang)] = Gang(books, len(gang.members), retries=1)
        elif not gang.to_stop():
            books.write(writes.retry, Request("team", ""), gang.id, False)
        check_books(books, gangs)
    assert len(sql(books, "SELECT id FROM runs")) > 15


def test_one_write_records_each_gang_whole_or_not_at_all_among_single_jobs(books):
    first, cancelled, too_large, last = (Gang(books, size) for size in (2, 2, 3, 1))
    (single,) = books.submit()
    books.write(cancels.cancel, [cancelled.id], "team", "")
    set_quota(books, '{"count": 4}')
    gangs = [gang.id for gang in (first, cancelled, too_large, last)]
    ids = [*first.members, *cancelled.members, *too_large.members, single, *last.members]
    reserved = runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), list(map(str, ids)), gangs)
    recorded = books.write(runs.record, reserved)
    assert (set(recorded.started), recorded.turned_back) == (
        {*first.members, single, *last.members},
        set(too_large.members),
    )
    assert too_large.waits()


def test_of_failures_that_are_stored_together_only_the_first_reported_counts(books):
    gang = Gang(books)
    gang.record()
    failed = [(RunStatus(Phase.ENDED, EndReason.FAILED, 1), [each], [f"{each}.1"]) for each in gang.members[::-1]]
    books.write(runs.apply_reports, "east", failed)
    assert gang.picture() == ("failed", "XXF")
