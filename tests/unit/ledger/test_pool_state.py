"""What a forecast reads of a pool, in both kinds of ledger."""

import random

import pytest

from berth_core.model import GroupPolicy, Template
from berth_ledger.idempotency import Request
from berth_ledger.jobs import writes
from berth_ledger.jobs.reads import pool_state
from tests.support.core import make_shape


def test_a_long_queue_is_cut_to_each_users_first_jobs(books, monkeypatch):
    monkeypatch.setattr(pool_state, "MOST_WAITING", 9)
    draw, queues = random.Random(3), {}
    for owner, count in [("ann", 20), ("bob", 12), ("ann", 11), ("cat", 1), ("bob", 9)]:
        templates = [Template(b"{}", make_shape(cpu=1), draw.choice([0, 50, 50, 50, 50, 90])) for _ in range(count)]
        ids = books.write(writes.submit, writes.Submission(Request(owner, "", b""), ["job"] * count, templates, {}))
        queues.setdefault(owner, []).extend((-each.priority, at) for each, at in zip(templates, ids, strict=True))
    ann, bob, cat = ([job_id for _, job_id in sorted(queue)[:4]] for queue in queues.values())
    state = books.read(pool_state.read, "main")
    assert {job.id for job in state.waiting} == {*ann, *bob, *cat}
    assert (state.last_known, state.queue_is_whole) == ({ann[-1], bob[-1]}, False)


def test_gangs_are_whole_and_sweeps_have_their_next_members(books, monkeypatch):
    monkeypatch.setattr(pool_state, "MOST_WAITING", 3)
    (gang,) = books.submit(group=GroupPolicy(2, 2, gang=True))
    (sweep,) = books.submit(group=GroupPolicy(9, 1))
    books.record(sweep + 1, "uid")
    state = books.read(pool_state.read, "main")
    assert [(job.id, job.key.shape_indexes) for job in state.waiting] == [(gang, (0, 0))]
    assert [(run.job.id, run.cluster, run.nodes) for run in state.running] == [(sweep + 1, "east", ["n"])]
    ((parallelism, under_way, following),) = state.sweeps
    assert (parallelism, under_way) == (1, [sweep + 1])
    assert ([job.id - sweep for job in following], state.last_known) == ([2, 3, 4], {sweep + 4})
    assert [books.read(pool_state.next_to_start, each) for each in (gang + 2, sweep)] == [gang, sweep + 2]
    assert books.read(pool_state.endless_runs, "main") == {"team": sweep + 1}

    monkeypatch.setattr(pool_state, "MOST_RUNS", 0)
    with pytest.raises(pool_state.TooLargeError):
        books.read(pool_state.read, "main")
