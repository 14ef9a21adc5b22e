import random

import pytest

from berth_core.queue.backoff import Outcome, SchedulingKey
from berth_core.queue.job_queue import JobQueue
from tests.support.core import make_shape, take

KEYS = [SchedulingKey((make_shape(cpu=cpu).encode(),)) for cpu in range(1, 5)]
A, B, SMALL, BIG = KEYS


def queue_of(*jobs):
    queue = JobQueue()
    for job_id, (priority, shape) in enumerate(jobs):
        queue.add(job_id, "ada", -priority, shape)
    return queue


def attempt(queue, outcome, now=0.0, limit=1000, setback=False):
    batch = take(queue, now, limit, 100)
    queue.settle(batch.job_ids, outcome, batch.capacity_generation, now, setback=setback)
    if outcome is Outcome.LEFT_QUEUE:
        queue.start(batch.job_ids)
    return batch.job_ids


def test_higher_priority_goes_first_and_then_the_older_job():
    batch = take(queue_of((50, A), (90, B), (50, B), (90, A)), 0, 10, 10)
    assert (batch.job_ids, batch.demand_indexes) == ([1, 3, 0, 2], [0, 1, 1, 0])
    assert batch.demands == [(B, 2, False), (A, 2, False)]


def test_a_parked_shape_costs_nothing_until_there_is_room_and_then_goes_a_few_at_a_time():
    queue = queue_of(*[(50, BIG)] * 100)
    attempt(queue, Outcome.NO_ROOM)
    queue.add(100, "ada", -50, SMALL)
    queue.add(101, "ada", -50, BIG)
    assert attempt(queue, Outcome.LEFT_QUEUE, now=1e6) == [100]
    assert queue.next_due() is None
    queue.backoff.note_room()
    assert [len(attempt(queue, Outcome.LEFT_QUEUE, now=1e6)) for _ in range(5)] == [1, 4, 16, 64, 16]


def test_room_that_appears_during_an_attempt_is_not_missed():
    queue = queue_of((50, A))
    batch = take(queue, 0, 10, 10)
    queue.backoff.note_room()
    take(queue, 0, 10, 10)
    queue.settle([0], Outcome.NO_ROOM, batch.capacity_generation, 0)
    assert take(queue, 0, 10, 10).job_ids == [0]


def test_a_timeout_pauses_a_shape_and_never_parks_it():
    queue = queue_of((50, A))
    attempt(queue, Outcome.BACK_OFF)
    assert take(queue, 0, 10, 10).job_ids == []
    assert take(queue, queue.next_due(), 10, 10).demands == [(A, 1, True)]


@pytest.mark.parametrize(
    ("last", "setback", "sent"),
    [
        pytest.param(Outcome.LEFT_QUEUE, False, 42, id="a start"),
        pytest.param(Outcome.BACK_OFF, True, 41, id="a timeout"),
        pytest.param(Outcome.BACK_OFF, False, 1, id="room given to others"),
        pytest.param(Outcome.CROWDED, False, 1, id="no room in the sample"),
    ],
)
def test_a_shape_with_no_room_slows_only_the_rivals_whose_own_room_has_lately_run_out(last, setback, sent):
    queue = queue_of(*[(50, SMALL)] * 500)
    attempt(queue, Outcome.BACK_OFF)
    queue.backoff.note_room()
    attempt(queue, Outcome.LEFT_QUEUE, now=1, limit=40)
    attempt(queue, last, now=1, limit=1, setback=setback)
    queue.add(500, "ada", -90, BIG)
    assert attempt(queue, Outcome.NO_ROOM, now=2, limit=1) == [500]
    assert len(take(queue, 2, 1000, 10).job_ids) == sent


def test_a_job_that_is_queued_again_before_its_outcome_arrives_is_kept():
    queue = queue_of((50, A))
    batch = take(queue, 0, 10, 10)
    queue.add(0, "ada", -50, A, not_before=5)
    queue.settle([0], Outcome.LEFT_QUEUE, batch.capacity_generation, 0)
    assert (take(queue, 4, 10, 10).job_ids, take(queue, 5, 10, 10).job_ids) == ([], [0])


@pytest.mark.parametrize("seed", range(60))
def test_no_job_is_lost_or_in_flight_twice(seed):
    dice, users = random.Random(seed), 1 + seed % 5
    queue, queued, flights, now = JobQueue(), set(), [], 0.0
    for _ in range(400):
        now += dice.random() * 0.02
        job_id, step = dice.randrange(40), dice.random()
        if step < 0.35:
            queue.add(job_id, f"user{job_id % users}", job_id % 3, KEYS[job_id % 4], dice.choice([0, 0, now + 0.1]))
            queued.add(job_id)
            for _, _, requeued in flights:
                requeued.add(job_id)
        elif step < 0.45:
            queue.remove([job_id])
            queued.discard(job_id)
        elif step < 0.5:
            queue.backoff.note_room()
        elif step < 0.75:
            batch = take(queue, now, dice.randint(1, 8), 3)
            assert set(batch.job_ids) <= queued - {each for job_ids, _, _ in flights for each in job_ids}
            flights.append((batch.job_ids, batch.capacity_generation, set()))
        elif flights:
            job_ids, capacity_generation, requeued = flights.pop(dice.randrange(len(flights)))
            outcome = dice.choice(list(Outcome))
            queue.settle(job_ids, outcome, capacity_generation, now)
            if outcome is Outcome.LEFT_QUEUE:
                queued -= set(job_ids) - requeued
                queue.start(set(job_ids) - requeued)
    for job_ids, capacity_generation, _ in flights:
        queue.settle(job_ids, Outcome.CONFLICT, capacity_generation, now)
    queue.backoff.note_room()
    drained = [job_id for turn in range(1, 12) for job_id in attempt(queue, Outcome.LEFT_QUEUE, now + 10 * turn)]
    assert sorted(drained) == sorted(queued)
    assert len(queue) == 0


def test_an_attempt_that_stalls_does_not_hold_up_the_rest_of_its_shape():
    queue = queue_of(*[(50, A)] * 3)
    attempt(queue, Outcome.NO_ROOM)
    queue.backoff.note_room()
    assert [take(queue, 0, 10, 10).job_ids for _ in range(2)] == [[0], []]
    queue.note_stalled([0])
    assert take(queue, 0, 10, 10).job_ids == [1]


def test_lower_ranks_go_past_an_attempt_at_a_far_cluster_but_do_not_take_new_room_from_its_shape():
    queue = queue_of(*[(90, A)] * 3)
    attempt(queue, Outcome.NO_ROOM)
    queue.backoff.note_room()
    assert take(queue, 1, 10, 10).job_ids == [0]
    queue.add(3, "ada", -50, B)
    assert take(queue, 1, 10, 10).job_ids == []
    queue.note_far([0])
    assert attempt(queue, Outcome.NO_ROOM, now=1) == [3]
    queue.backoff.note_room()
    assert take(queue, 2, 10, 10).job_ids == [1, 2, 3]


def test_a_new_job_does_not_wait_for_the_outcome_of_one_that_a_far_cluster_is_starting():
    queue = queue_of((50, A))
    queue.note_far(take(queue, 0, 10, 10).job_ids)
    queue.start([0])
    assert not queue.has_more
    queue.add(1, "ada", -50, B)
    assert queue.has_more


def test_gangs_travel_in_rank_order_among_single_jobs_and_count_as_their_members():
    gang = SchedulingKey(A.shapes, (0, 0), gang=True)
    queue = queue_of((50, gang), (50, A), (50, gang), (50, B), (50, gang), (50, A))
    assert [batch.job_ids for batch in queue.take(0, 7, 10)] == [[0, 1, 2, 3]]
    assert [batch.job_ids for batch in queue.take(0, 1, 10)] == [[4]]
