import math

from msgspec.structs import replace

from berth_core.placement.dry_run import Room
from berth_core.placement.soonest import soonest_cluster
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.limits import Limits
from berth_core.queue.room_keeper import RoomKeeper
from tests.support.core import make_shape

PATIENCE = 300


def key(cpu, seconds=0):
    return SchedulingKey((replace(make_shape(cpu=cpu), seconds=seconds).encode(),))


def keeper_of(waiting, running=(), policy=None):
    """Jobs are (user, CPUs). The waiting ones have ids from 1, and were first seen at time 0. The others are older."""
    queue = JobQueue()
    queue.set_policy(policy or Policy())
    for job_id, (user, cpu) in [*enumerate(running, -100), *enumerate(waiting, 1)]:
        queue.add(job_id, user, 0, key(cpu))
    queue.start(range(-100, 0))
    keeper = RoomKeeper(queue, PATIENCE)
    keeper.look(0, [])
    return queue, keeper


def due(keeper, now, holders=()):
    keeper.look(now, holders)
    return keeper.due(now)


def test_no_job_gets_a_hold_before_the_patience_has_run_out():
    _, keeper = keeper_of([("ada", 8)])
    assert due(keeper, PATIENCE - 1) == []
    assert keeper.next_due(PATIENCE - 1) == PATIENCE
    assert due(keeper, PATIENCE) == [1]


def test_the_job_that_has_waited_longest_gets_the_hold_though_another_ranks_first():
    _, keeper = keeper_of([("ada", 8), ("bo", 4)], running=[("ada", 1)])
    assert [entry.job_id for entry in keeper.firsts] == [2, 1]
    assert due(keeper, PATIENCE) == [1, 2]


def test_an_old_backlog_gets_no_hold_while_its_user_runs_more_than_those_who_wait():
    _, keeper = keeper_of([("ada", 2), ("bo", 1)], running=[("ada", 2)] * 4)
    assert due(keeper, PATIENCE) == [2]


def test_a_users_own_later_jobs_do_not_keep_a_large_one_from_its_hold():
    queue, keeper = keeper_of([("ada", 8), ("bo", 1), *[("ada", 1)] * 6])
    queue.start(range(3, 9))
    assert due(keeper, PATIENCE) == [1, 2]


def test_users_with_jobs_of_one_size_still_take_turns():
    _, keeper = keeper_of([("ada", 4), ("bo", 4)], running=[("ada", 4)])
    assert due(keeper, PATIENCE) == [2]


def test_a_user_who_is_further_into_their_share_than_the_others_gets_no_hold():
    shares = Policy(shares=Limits({"default": {"cpu": 10_000}}))
    _, keeper = keeper_of([("ada", 8), ("bo", 4)], running=[("ada", 1)], policy=shares)
    assert due(keeper, PATIENCE) == [2]


def test_a_job_over_a_quota_gets_no_hold():
    for user in ("ada", ""):
        _, keeper = keeper_of([("ada", 8)], running=[("ada", 1)], policy=Policy(quotas=Limits({user: {"count": 1}})))
        assert due(keeper, PATIENCE) == []


def test_the_pools_first_job_gets_a_hold_however_many_older_ones_are_behind_the_pools_quota():
    crowd = [(f"user-{number}", 1) for number in range(40)]
    capped = Policy(quotas=Limits({"": {"count": len(crowd) + 1}}))
    _, keeper = keeper_of([*crowd, ("ada", 8)], running=crowd, policy=capped)
    assert due(keeper, PATIENCE) == [len(crowd) + 1]


def test_a_users_next_job_needs_no_patience_only_if_the_last_one_had_a_hold():
    for holders, expected in (([1], [2]), ([], [])):
        queue, keeper = keeper_of([("ada", 8), ("ada", 8)])
        keeper.look(PATIENCE, holders)
        queue.start([1])
        assert due(keeper, PATIENCE + 1) == expected


def test_beside_a_hold_only_the_pools_first_job_gets_another():
    queue, keeper = keeper_of([("ada", 8), ("bo", 4), ("cy", 2)], running=[("ada", 1)])
    queue.set_has_hold(1, True)
    assert due(keeper, PATIENCE, [1]) == [2]
    queue.set_has_hold(2, True)
    assert due(keeper, PATIENCE, [1, 2]) == []


def test_beside_a_hold_the_shortest_limit_wins_a_tie_and_nothing_else():
    def order(hold):
        queue = JobQueue()
        jobs = [("ada", 0), ("bo", 0), ("cy", 900), ("di", 60), ("cy", 1)]
        for job_id, (user, seconds) in enumerate(jobs, 1):
            queue.add(job_id, user, 0, key(1, seconds))
        queue.set_has_hold(1, hold)
        batches = queue.take(0, 100, 100)
        assert all(
            batch.demands[index].key.seconds() == ((hold and jobs[job_id - 1][1]) or math.inf)
            for batch in batches
            for job_id, index in zip(batch.job_ids, batch.demand_indexes, strict=True)
        )
        return [job_id for batch in batches for job_id in batch.job_ids]

    assert order(hold=False) == [1, 2, 3, 4, 5]
    assert order(hold=True) == [1, 4, 3, 2, 5]


def test_time_limits_do_not_split_a_batch_while_no_room_is_kept():
    queue = JobQueue()
    for job_id in range(1, 101):
        queue.add(job_id, "ada", 0, key(1, job_id))
    (batch,) = queue.take(0, 100, 1)
    assert batch.demands == [(key(1), 100, False)]


def test_a_hold_goes_to_the_cluster_with_the_earliest_start_and_stays_on_a_tie():
    unknown, later, sooner = Room(["a"], (), 0.1), Room(["b"], (), 0.5, 60.01), Room(["c"], (), 1.0, 60)
    assert soonest_cluster({"a": unknown, "b": later, "c": sooner, "d": Room()}, "a") == "c"
    assert soonest_cluster({"b": later, "c": sooner}, "b") == "b"
    assert soonest_cluster({"a": unknown, "b": Room(["b"], (), 0.5)}, "b") == "a"
    assert soonest_cluster({"d": Room()}, "d") is None
