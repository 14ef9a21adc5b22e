import itertools
import random
from collections import Counter
from fractions import Fraction

import pytest

from berth_core.model import GPU, GPU_SHARE
from berth_core.queue.backoff import Outcome, SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.limits import WHOLE_POOL, Excess, Limits
from berth_core.queue.prefix_sums import PrefixSums
from tests.support.core import make_shape, take


def scheduling_key(**requests):
    return SchedulingKey((make_shape(**requests).encode(),))


class Pool:
    """Jobs are named after their user's letter, as in a1."""

    def __init__(self, shares=None, quotas=None, mode="default"):
        self.queue, self.names = JobQueue(), []
        self.queue.set_policy(Policy(Limits(shares or {}), Limits(quotas or {}), mode))

    def add(self, name, running=False, priority=50, **requests):
        self.names.append(name)
        self.queue.add(len(self.names) - 1, name[0], -priority, scheduling_key(**requests))
        if running:
            self.queue.start([len(self.names) - 1])

    def take(self):
        return [self.names[job_id] for job_id in take(self.queue, 0, 1000, 100).job_ids]

    def position(self, name):
        return self.queue.ranking.position(self.names.index(name))

    def ranked(self):
        order = self.take()
        assert [self.position(name).place for name in order] == list(range(1, len(order) + 1))
        return [(name, self.position(name).dru) for name in order]


def test_the_lowest_dominant_resource_usage_goes_first():
    pool = Pool({"a": {"cpu": 10, "memory": 100}, "b": {"cpu": 20, "memory": 200}})
    pool.add("a0", running=True, cpu=4, memory=10)
    for name, cpu, memory in (("a1", 2, 50), ("a2", 4, 10), ("b1", 10, 20), ("b2", 6, 160)):
        pool.add(name, cpu=cpu, memory=memory, **{GPU: 100})
    assert pool.ranked() == [("b1", 0.5), ("a1", 0.6), ("b2", 0.9), ("a2", 1.0)]


def test_a_gpu_pool_counts_only_gpus():
    pool = Pool({"a": {GPU: 4, "cpu": 1}, "b": {GPU: 8}}, mode="gpu")
    for name, gpus in (("a1", 2), ("a2", 2), ("b1", 2), ("b2", 4)):
        pool.add(name, cpu=1000, **{GPU: gpus})
    assert pool.ranked() == [("b1", 0.25), ("a1", 0.5), ("b2", 0.75), ("a2", 1.0)]


def test_a_part_of_a_gpu_counts_as_that_part_of_a_users_share():
    pool = Pool({"a": {GPU: 2}, "b": {GPU: 0, GPU_SHARE: 500}}, mode="gpu")
    pool.add("a0", running=True, **{GPU: 1})
    for name in ("a1", "b1", "b2"):
        pool.add(name, **{GPU_SHARE: 200})
    assert pool.ranked() == [("b1", 0.4), ("a1", 0.6), ("b2", 0.8)]


@pytest.mark.parametrize("owner", ["a", WHOLE_POOL])
def test_ten_tenths_of_a_gpu_fill_a_quota_of_one_exactly(owner):
    pool = Pool(quotas={owner: {GPU: 1}})
    for number in range(10):
        pool.add(f"a{number}", **{GPU_SHARE: 100})
    pool.add("a-last", **{GPU_SHARE: 1})
    assert pool.position("a-last").excess == Excess(owner == WHOLE_POOL, GPU_SHARE, 1, 0, 1000, 1000)
    assert pool.take() == [f"a{number}" for number in range(10)]


def test_with_no_shares_users_take_turns():
    pool = Pool()
    for name in ("a1", "a2", "a3", "b1"):
        pool.add(name, cpu=1)
    assert pool.take() == ["a1", "b1", "a2", "a3"]


@pytest.mark.parametrize(("first", "started"), [(6, ["a1"]), (7, [])])
def test_a_job_must_fit_its_quota_with_those_ahead_of_it(first, started):
    pool = Pool(quotas={"a": {"cpu": 10}})
    pool.add("a0", running=True, cpu=4)
    pool.add("a1", cpu=first)
    pool.add("a2", cpu=1)
    assert pool.take() == started
    assert pool.position("a2").excess == Excess(False, "cpu", asked=1, used=4, ahead=first, limit=10)


def test_a_job_that_no_node_could_hold_keeps_nobody_from_the_quota():
    pool = Pool(quotas={"a": {"cpu": 10}})
    pool.add("a1", cpu=10)
    pool.add("a2", cpu=1)
    assert pool.take() == ["a1"]
    pool.queue.settle([0], Outcome.NO_ROOM, 0, 0)
    assert pool.take() == []
    pool.queue.set_infeasible([(pool.queue.key_queues[scheduling_key(cpu=10)], True)])
    assert pool.take() == ["a2"]


def test_the_pools_quota_counts_all_users_but_not_jobs_that_their_own_quota_keeps_back():
    pool = Pool(quotas={WHOLE_POOL: {"cpu": 10}, "c": {"cpu": 1}})
    pool.add("a0", running=True, cpu=4)
    for name in ("c1", "a1", "b1", "b2"):
        pool.add(name, cpu=3)
    assert pool.take() == ["b1", "a1"]
    assert pool.position("b2").excess == Excess(True, "cpu", asked=3, used=4, ahead=6, limit=10)


def test_freed_room_goes_by_rank_and_not_one_job_to_each_shape():
    pool = Pool({"a": {"cpu": 1}, "b": {"cpu": 9}})
    for number in range(200):
        pool.add(f"a{number}", cpu=1, memory=1)
        pool.add(f"b{number}", cpu=1, memory=2)
    pool.queue.settle(take(pool.queue, 0, 1000, 100).job_ids, Outcome.NO_ROOM, 0, 0)
    pool.queue.backoff.note_room()
    assert Counter(name[0] for name in pool.take()[:20]) == {"a": 2, "b": 18}


@pytest.mark.parametrize("seed", range(40))
def test_the_queue_agrees_with_the_rules_worked_out_in_full(seed):
    dice = random.Random(seed)
    shares = {user: {"cpu": dice.randint(1, 9), "memory": dice.randint(1, 9)} for user in "abc"}
    quotas = {user: {"cpu": dice.randint(10, 80)} for user in "bd"} | {WHOLE_POOL: {"count": dice.randint(30, 150)}}
    pool, jobs = Pool(), []
    for number in range(120):
        job = dice.choice("abcd"), dice.randint(1, 3), dice.random() < 0.2, dice.randint(1, 3), dice.randint(1, 3)
        pool.add(f"{job[0]}{number}", job[2], job[1], cpu=job[3], memory=job[4])
        jobs.append(job)
        if number == 60:
            pool.queue.set_policy(Policy(Limits(shares), Limits(quotas)))
    ranks, allowed = {}, set()
    for user in "abcd":
        own = sorted((-job[1], not job[2], n) for n, job in enumerate(jobs) if job[0] == user)
        total, charged = Counter(), sum(job[3] for job in jobs if job[0] == user and job[2])
        for before, (_, waits, number) in enumerate(own):
            total.update(cpu=jobs[number][3], memory=jobs[number][4])
            if waits:
                dru = max((Fraction(total[name], most) for name, most in shares.get(user, {}).items()), default=0)
                ranks[number] = dru, before, number
                charged += jobs[number][3]
                if user not in quotas or charged <= quotas[user]["cpu"]:
                    allowed.add(number)
    order = sorted(ranks, key=ranks.get)
    room = max(quotas[WHOLE_POOL]["count"] - sum(job[2] for job in jobs), 0)
    expected = [number for number in order if number in allowed][:room]
    positions = [pool.queue.ranking.position(number) for number in order]
    assert [each.place for each in positions] == list(range(1, len(order) + 1))
    assert [number for number, each in zip(order, positions, strict=True) if not each.excess] == expected
    assert take(pool.queue, 0, 1000, 100).job_ids == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_summed_list_agrees_with_a_plain_one(seed):
    dice, summed, weights = random.Random(seed), PrefixSums(), {}
    for number in range(4000):
        item = dice.randrange(3), number
        summed.add(item, weights.setdefault(item, dice.randint(1, 9)))
        if dice.random() < 0.3:
            summed.remove(gone := dice.choice(list(weights)))
            del weights[gone]
    items = sorted(weights)
    sums = [0, *itertools.accumulate(map(weights.get, items))]
    assert list(summed.walk(-1)) == list(zip(items, sums, strict=False))
    assert [summed.before(item) for item in [*items, (9,)]] == sums
    assert [summed[index] for index in range(len(summed))] == items
