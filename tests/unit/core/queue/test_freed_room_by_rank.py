"""Room that frees all at once is split by share, whatever the earlier attempts of each user's key came to."""

from collections import Counter

import pytest

from berth_core.queue.backoff import KeyState, Outcome, SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.limits import Limits
from tests.support.core import make_shape, take

SHARES = {"ann": 1, "bob": 2, "cat": 5}


class FullPool:
    """Each user has a key of their own. They have just filled a pool in proportion to their shares."""

    def __init__(self):
        self.queue, self.now = JobQueue(), 0.0
        self.queue.set_policy(Policy(Limits({user: {"cpu": share} for user, share in SHARES.items()})))
        self.users = [user for user in SHARES for _ in range(400)]
        keys = {user: SchedulingKey((make_shape(cpu=1, memory=share).encode(),)) for user, share in SHARES.items()}
        for job_id, user in enumerate(self.users):
            self.queue.add(job_id, user, 0, keys[user])
        self.keys = {user: self.queue.key_queues[key] for user, key in keys.items()}
        self.place(self.take(), 160)

    def take(self):
        self.now += 2
        return take(self.queue, self.now, 1000, 100).job_ids

    def settle(self, job_ids, outcome):
        self.queue.settle(job_ids, outcome, self.queue.backoff.capacity_generation, self.now)

    def place(self, job_ids, room):
        self.settle(job_ids[:room], Outcome.LEFT_QUEUE)
        self.queue.start(job_ids[:room])
        self.settle(job_ids[room:], Outcome.NO_ROOM)
        return job_ids[:room]

    def fill(self, room, sent=()):
        """Let the jobs that were sent, and then all that follow, take so much room. Count them by user."""
        started = self.place(list(sent), room)
        while job_ids := self.take():
            started += self.place(job_ids, room - len(started))
        return Counter(self.users[job_id] for job_id in started)


def assert_by_share(started, room):
    assert all(abs(started[user] - room * share / 8) <= 1 for user, share in SHARES.items()), started


@pytest.mark.parametrize("room", [8, 64, 96, 160])
def test_finding_a_full_pool_many_times_does_not_cost_a_key_its_place(room):
    pool = FullPool()
    for _ in range(10):
        pool.queue.backoff.note_room()
        assert not pool.fill(0)
    pool.queue.backoff.note_room()
    assert_by_share(pool.fill(room), room)


@pytest.mark.parametrize("room", [8, 64, 96, 160])
def test_keys_whose_pause_ends_do_not_take_freed_room_from_a_parked_key_that_has_not_heard_of_it(room):
    pool = FullPool()
    pool.queue.backoff.note_room()
    sent = pool.take()
    for user, outcome in (("cat", Outcome.NO_ROOM), ("bob", Outcome.BACK_OFF), ("ann", Outcome.BACK_OFF)):
        pool.settle([job_id for job_id in sent if pool.users[job_id] == user], outcome)
    assert_by_share(pool.fill(room), room)


@pytest.mark.parametrize("room", [64, 96, 120])
def test_lower_ranks_do_not_rush_past_attempts_that_stall(room):
    pool = FullPool()
    pool.queue.backoff.note_room()
    sent = latest = pool.take()
    for _ in range(2):
        pool.queue.note_stalled(latest)
        latest = pool.take()
        sent = sent + latest
    assert_by_share(pool.fill(room, sent), room)


def test_a_key_that_the_freed_room_does_not_suit_soon_stops_holding_up_the_others():
    pool = FullPool()
    for _ in range(6):
        pool.queue.backoff.note_room()
        room = 1
        while job_ids := pool.take():
            pool.settle([job_id for job_id in job_ids if pool.users[job_id] == "cat"], Outcome.NO_ROOM)
            room -= len(pool.place([job_id for job_id in job_ids if pool.users[job_id] != "cat"], room))
    pool.queue.backoff.note_room()
    assert {pool.users[job_id] for job_id in pool.take()} == set(SHARES)
    assert pool.keys["cat"].state is KeyState.ACTIVE


def test_a_lone_key_whose_runs_free_several_slots_fills_them_with_one_batch():
    queue, key = JobQueue(), SchedulingKey((make_shape(cpu=1).encode(),))
    for job_id in range(200):
        queue.add(job_id, "ann", 0, key)
    sent = take(queue, 0, 1000, 100).job_ids
    queue.settle(sent[:16], Outcome.LEFT_QUEUE, 0, 0)
    queue.start(sent[:16])
    queue.settle(sent[16:], Outcome.NO_ROOM, 0, 0)
    queue.backoff.note_room()
    assert take(queue, 1, 1000, 100).job_ids[:16] == list(range(16, 32))


@pytest.mark.parametrize(
    ("unplaced", "told_first"),
    [
        pytest.param(Outcome.BACK_OFF, False, id="its own batch takes the last room"),
        pytest.param(Outcome.NO_ROOM, True, id="its starts are told after its lack of room"),
    ],
)
def test_starts_in_a_full_pool_do_not_let_a_key_take_freed_room_from_a_higher_rank(unplaced, told_first):
    queue, (low, high) = JobQueue(), (SchedulingKey((make_shape(cpu=1, memory=each).encode(),)) for each in (1, 2))
    for job_id in range(200):
        queue.add(job_id, "ann", 1, low)
    sent = take(queue, 0, 1000, 100).job_ids
    outcomes = [(sent[:40], Outcome.LEFT_QUEUE), (sent[40:], unplaced)]
    for job_ids, outcome in reversed(outcomes) if told_first else outcomes:
        queue.settle(job_ids, outcome, 0, 0)
    queue.start(sent[:40])
    for job_id in range(200, 220):
        queue.add(job_id, "ann", 0, high)
    queue.backoff.note_room()
    queue.settle(take(queue, 2, 20, 100).job_ids, Outcome.NO_ROOM, 1, 2)
    # Runs end, and the queue has not heard. The one job that goes wakes the higher rank if it starts.
    assert take(queue, 2, 1000, 100).job_ids == [40]
    queue.settle([40], Outcome.LEFT_QUEUE, 1, 2)
    queue.start([40])
    assert take(queue, 2, 1000, 100).job_ids[:20] == list(range(200, 220))
