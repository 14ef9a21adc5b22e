"""Drives the queue through all its operations at random, and recounts it after each."""

import math
import random
from collections import Counter

import pytest

from berth_core.queue.backoff import KeyState, Outcome, SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.limits import WHOLE_POOL, Limits
from tests.support.core import make_shape

SHAPES = [make_shape(cpu=cpu, memory=5 - cpu).encode() for cpu in range(1, 5)]
PLAIN = [SchedulingKey((shape,)) for shape in SHAPES]
GANGS = [SchedulingKey((SHAPES[0],), (0, 0, 0), gang=True), SchedulingKey(tuple(SHAPES[:2]), (0, 1), True, "zone")]


class Driver:
    """Stands for Submit and the ledger, and keeps its own account of where each job is."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.users = ["ada", "bo", "cy", "di"][: 1 + seed % 4]
        self.queue, self.now = JobQueue(), 0.0
        self.waiting, self.running = set(), set()
        self.left_queue = set()  # Their outcome has come, and the ledger's event has not.
        self.batches = []  # In flight, each with those of its jobs that have been queued again since.
        self.seen = Counter()

    def step(self):
        weights = {
            self.add: 8,
            self.take: 5,
            self.settle: 5,
            self.start: 2,
            self.remove: 2,
            self.queue.backoff.note_room: 1,
            self.stall: 1,
            self.go_far: 1,
            self.set_has_hold: 1,
            self.set_infeasible: 1,
            self.set_policy: 0.5,
            self.set_past_usage: 0.5,
        }
        self.now += self.dice.random() * 0.02
        self.dice.choices(list(weights), list(weights.values()))[0]()
        self.queue.validate_state(self.left_queue)
        assert (self.queue.ranking.waiting.keys(), self.queue.ranking.running.keys()) == (self.waiting, self.running)
        assert self.queue.in_flight == len(self.in_flight())
        self.seen.update(each.state for each in self.queue.key_queues.values())
        self.seen.update(user_quota=len(self.queue.over_quota), pool_quota=bool(self.queue.over_pool_quota))

    def in_flight(self):
        return {job_id for batch, _ in self.batches for job_id in batch.job_ids}

    def some(self, job_ids):
        return self.dice.sample(sorted(job_ids), min(len(job_ids), self.dice.randint(1, 3)))

    def add(self):
        job_id, dice = self.dice.randrange(30), self.dice
        key, not_before = dice.choice(PLAIN * 3 + GANGS), dice.choice([0, 0, 0, self.now + 0.1])
        self.queue.add(job_id, self.users[job_id % len(self.users)], dice.randrange(3), key, not_before)
        self.queued_again(job_id)

    def queued_again(self, job_id):
        self.waiting.add(job_id)
        self.running.discard(job_id)
        self.left_queue.discard(job_id)
        for _, requeued in self.batches:
            requeued.add(job_id)

    def take(self):
        for batch in self.queue.take(self.now, self.dice.randint(1, 8), self.dice.randint(1, 4)):
            ready = self.waiting - self.in_flight() - self.left_queue - self.queue.not_before.keys()
            assert len(ready.intersection(batch.job_ids)) == len(batch.job_ids)
            if any(demand.key.holder for demand in batch.demands):
                assert len(batch.job_ids) == 1
                self.seen["holder"] += 1
            self.seen["gang"] += any(demand.key.gang for demand in batch.demands)
            self.batches.append((batch, set()))

    def settle(self, outcome=None):
        if self.batches:
            batch, requeued = self.batches.pop(self.dice.randrange(len(self.batches)))
            outcome = outcome or self.dice.choice([*Outcome, Outcome.LEFT_QUEUE])
            self.queue.settle(batch.job_ids, outcome, batch.capacity_generation, self.now)
            if outcome is Outcome.LEFT_QUEUE:
                self.left_queue |= self.waiting.intersection(batch.job_ids) - requeued

    def start(self):
        """The ledger's event may come before the outcome, or be about a job that the queue never sent."""
        job_ids = self.some(self.dice.choice([self.left_queue, self.left_queue, self.in_flight(), range(30)]))
        self.queue.start(job_ids)
        self.running |= self.waiting.intersection(job_ids)
        self.waiting -= set(job_ids)
        self.left_queue -= set(job_ids)

    def remove(self):
        job_ids = self.some(self.dice.choice([self.running, range(30)]))
        self.queue.remove(job_ids)
        for jobs in (self.waiting, self.running, self.left_queue):
            jobs.difference_update(job_ids)

    def stall(self):
        self.queue.note_stalled(self.some(self.in_flight()))

    def go_far(self):
        self.queue.note_far(self.some(self.in_flight()))

    def set_has_hold(self):
        for job_id in self.some(self.waiting):
            self.queue.set_has_hold(job_id, self.dice.random() < 0.4)
            self.queued_again(job_id)

    def set_infeasible(self):
        self.queue.set_infeasible([(each, self.dice.random() < 0.3) for each in self.queue.key_queues.values()])

    def set_policy(self):
        def limits(owners, resources, most):
            chosen = [owner for owner in owners if self.dice.random() < 0.5]
            return Limits({owner: {self.dice.choice(resources): self.dice.randint(1, most)} for owner in chosen})

        shares = limits(["default", *self.users], ["cpu", "memory"], 10)
        self.queue.set_policy(Policy(shares, limits([WHOLE_POOL, *self.users], ["cpu", "memory", "count"], 40)))

    def set_past_usage(self):
        users = self.some(self.users)
        means = {user: {name: self.dice.uniform(0.1, 9) for name in ("count", "cpu", "memory")} for user in users}
        self.queue.set_policy(self.queue.ranking.policy._replace(past_usage=means))

    def drain(self):
        """Lift every quota, let every attempt succeed, and return the jobs that are handed out."""
        while self.batches:
            self.settle(Outcome.CONFLICT)
        self.queue.set_policy(Policy())
        self.queue.backoff.note_room()
        drained = []
        while batches := self.queue.take(self.now + 10, 100, 100):
            for batch in batches:
                self.queue.settle(batch.job_ids, Outcome.LEFT_QUEUE, batch.capacity_generation, self.now)
                self.queue.start(batch.job_ids)
                drained += batch.job_ids
            self.queue.validate_state(self.left_queue)
        return drained


def driven(seed, steps=300):
    driver = Driver(seed)
    for _ in range(steps):
        driver.step()
    return driver


@pytest.mark.parametrize("seed", range(24))
def test_the_queue_adds_up_after_every_step_and_loses_no_job(seed):
    driver = driven(seed)
    assert sorted(driver.drain()) == sorted(driver.waiting - driver.left_queue)


def test_random_steps_reach_every_state_and_both_kinds_of_quota():
    seen = driven(seed=2, steps=800).seen
    assert set(+seen) == {*KeyState, "user_quota", "pool_quota", "gang", "holder"}


def busy_queue():
    """Job 0 runs, 1 is parked, 2 is in flight, 3 and 4 are ready, 5 is delayed, and 6 is over its user's quota."""
    queue = JobQueue()
    queue.set_policy(Policy(Limits({"default": {"cpu": 4}}), Limits({"bo": {"cpu": 1}})))
    queue.add(0, "ada", 0, PLAIN[0])
    queue.start([0])
    queue.add(1, "ada", 0, PLAIN[3])
    queue.take(0, 1, 1)
    queue.settle([1], Outcome.NO_ROOM, 0, 0)
    for job_id in (2, 3, 4):
        queue.add(job_id, "ada", 0, PLAIN[0])
    queue.add(5, "ada", 0, PLAIN[0], not_before=9)
    queue.add(6, "bo", 0, PLAIN[1])
    queue.take(0, 1, 1)
    return queue


def queue_of(queue, job_id):
    return queue.ranking.waiting[job_id].claim


CORRUPTIONS = {
    "a miscounted user queue": (lambda q: setattr(queue_of(q, 3), "jobs", 9), "jobs in each user queue"),
    "a job lost from its heap": (lambda q: queue_of(q, 3).heap.pop(), "jobs that are ready"),
    "a job twice in its heap": (lambda q: queue_of(q, 3).heap.append(q.ranking.waiting[4]), "jobs that are ready"),
    "a heap out of order": (lambda q: queue_of(q, 3).heap.reverse(), "order of a heap"),
    "a forgotten attempt": (lambda q: q._in_flight.clear(), "jobs that are ready"),
    "a delay that never ends": (lambda q: q._delayed.clear(), "delayed jobs"),
    "a parked job that nothing wakes": (lambda q: q._passed_over.clear(), "a user queue is lost"),
    "a parked key that is not listed": (lambda q: q.backoff.parked.clear(), "parked keys"),
    "a pause with no end": (lambda q: setattr(queue_of(q, 3).key_queue, "state", KeyState.PAUSED), "paused keys"),
    "a parked key that may send": (lambda q: setattr(queue_of(q, 1).key_queue, "allowance", math.inf), "open keys"),
    "half a verdict": (lambda q: setattr(queue_of(q, 3).key_queue, "infeasible", True), "infeasibility"),
    "a user with no next job": (lambda q: q._next_of.clear(), "next job of ada"),
    "a stale rank": (lambda q: setattr(q._next_jobs[0], "dru", 0.0), "next job of ada"),
    "an unnoticed quota": (lambda q: q.over_quota.clear(), "bo is over quota"),
    "a stale quota": (lambda q: q.ranking.accounts["bo"].quota.clear(), "limits of bo"),
    "usage that is off by one": (lambda q: setattr(q.ranking.accounts["ada"].running, "total", 1), "sums of weights"),
    "usage of a job that has gone": (lambda q: q.ranking.running.clear(), "items of a sorted list"),
    "an account with no jobs": (lambda q: q.ranking.account("cy"), "accounts"),
}


@pytest.mark.parametrize(("corrupt", "finding"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_the_recount_finds_planted_corruption(corrupt, finding):
    queue = busy_queue()
    queue.validate_state()
    corrupt(queue)
    with pytest.raises(AssertionError, match=finding):
        queue.validate_state()
