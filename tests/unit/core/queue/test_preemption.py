"""Submit's choice of victims, joined to an agent's answer on which of them must go."""

import itertools
import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from berth_core.cache.what_if import Load
from berth_core.model import GPU, GPU_SHARE
from berth_core.placement.dry_run import DryRun, PendingJobs, Victims
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import WHOLE_POOL, Limits
from berth_core.queue.preemption import JobUnit, Round
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape

SHARES = Limits({"default": {"cpu": 10}})
HOSTS = {1: "h1", 2: "h2", 3: "h2", 4: "h1"}


def round_of(threshold=1.0, difference=0.5, quotas=None):
    units = [JobUnit(-50, number, number, "A", {"cpu": 4}) for number in HOSTS]
    return Round(Policy(SHARES, Limits(quotas or {})), threshold, difference, units)


def waiting(user, cpu, priority=50, job_id=9):
    return JobUnit(-priority, math.inf, job_id, user, {"cpu": cpu})


def ids(victims):
    return [victim.unit.id for victim in victims]


def evict(state, job):
    cache = make_cache([make_node(name, cpu=8) for name in ("h1", "h2")])
    cache.add(list(map(str, HOSTS)), list(HOSTS.values()), [make_shape(cpu=4)] * 4)
    allowed, nodes = ids(state.victims_for(job)), cache.actual(0)
    load = Load.of(list(cache.locate(map(str, allowed)).values()), nodes.resources)
    dry_run = DryRun(REAL_FILTERS, PendingJobs([make_shape(**job.amounts)], [0], ""), nodes, frozenset())
    room = dry_run.preempting(Victims(load, np.arange(len(allowed))))
    return list(room.nodes), [allowed[index] for index in room.victims]


def test_the_victim_with_the_highest_dru_goes():
    assert evict(round_of(), waiting("B", 4)) == (["h1"], [4])


@pytest.mark.parametrize(("cpu", "threshold", "difference"), [(8, 1.0, 0.5), (4, 1.0, 1.2), (4, 2.0, 0.5)])
def test_nothing_is_preempted_in_vain_or_within_the_thresholds(cpu, threshold, difference):
    assert evict(round_of(threshold, difference), waiting("B", cpu)) == ([], [])


def test_drus_are_worked_out_again_after_each_choice():
    state, first = round_of(), waiting("B", 4)
    victims = state.victims_for(first)
    assert ids(victims) == [4, 3]
    state.admit(first, [victims[0]])
    assert not state.victims_for(waiting("B", 4, job_id=10))
    assert ids(state.victims_for(waiting("C", 4, job_id=10))) == [3]


def test_a_job_over_its_quota_evicts_only_its_own_users_jobs_and_enough_of_them():
    assert not round_of(quotas={"B": {"cpu": 3}}).victims_for(waiting("B", 4))
    state, urgent = round_of(quotas={"A": {"cpu": 16}}), waiting("A", 5, priority=90)
    victims = state.victims_for(urgent)
    assert ids(state.within_quotas(urgent, [victims[0]], victims)) == [4, 3]


def test_parts_of_gpus_count_in_victims_drus_and_in_the_quota_that_they_free():
    amounts = [{GPU: 1}, {GPU_SHARE: 250}, {GPU_SHARE: 250}, {GPU_SHARE: 500}]
    units = [JobUnit(-50, number, number, "A", each) for number, each in enumerate(amounts)]
    state = Round(Policy(Limits({"default": {GPU: 1}}), Limits({WHOLE_POOL: {GPU: 2}}), "gpu"), 1.0, 0.5, units)
    job = JobUnit(-50, math.inf, 9, "B", {GPU_SHARE: 750})
    victims = state.victims_for(job)
    assert [(each.unit.id, each.dru) for each in victims] == [(3, 2.0), (2, 1.5)], "1.25 is only just not enough"
    assert ids(state.within_quotas(job, [], victims)) == [3, 2]


def test_nobody_is_evicted_for_a_job_that_the_pools_quota_would_still_keep_out():
    state, job = round_of(quotas={WHOLE_POOL: {"cpu": 10}}), waiting("B", 4)
    victims = state.victims_for(job)
    assert state.within_quotas(job, [victims[0]], victims) is None


def timed_round(changes, least_run=0):
    """Six jobs of 4 CPUs, begun at 10, 20 and so on. It is now 100, and the first two are under the threshold."""
    units = [JobUnit(-50, n, n, "A", {"cpu": 4}, began=10 * n)._replace(**changes.get(n, {})) for n in range(1, 7)]
    return Round(Policy(SHARES), 1.0, 0.5, units, 100, least_run)


@pytest.mark.parametrize(
    ("changes", "order"),
    [
        ({}, [6, 5, 4, 3]),
        ({3: {"checkpoints": True}}, [3, 6, 5, 4]),
        ({4: {"began": 99}}, [4, 6, 5, 3]),
        ({2: {"checkpoints": True}}, [6, 5, 4, 3]),
        ({3: {"checkpoints": True, "evictable": False}}, [6, 5, 4]),
        ({3: {"checkpoints": True}, 5: {"sort_key": -10}}, [5, 3, 6, 4]),
    ],
    ids=["youngest", "checkpoint", "late start", "safe DRU", "at most once", "lower priority"],
)
def test_equally_fair_victims_go_in_order_of_the_work_that_they_lose(changes, order):
    assert ids(timed_round(changes).victims_for(waiting("B", 4))) == order


def test_of_two_users_with_one_dru_the_job_that_holds_less_for_as_long_goes_first():
    shares = Limits({"A": {"cpu": 1}, "B": {"cpu": 4}})
    units = [JobUnit(0, 1, 1, "A", {"cpu": 2}, began=0), JobUnit(0, 2, 2, "B", {"cpu": 8}, began=50)]
    assert ids(Round(Policy(shares), 1, 0.5, units, 100).victims_for(waiting("C", 1))) == [1, 2]


def test_a_run_is_no_victim_until_its_least_run_time():
    assert ids(timed_round({}, least_run=60).victims_for(waiting("B", 4))) == [4, 3]
    assert not timed_round({}, least_run=71).victims_for(waiting("B", 4))
    assert 6 in ids(timed_round({6: {"began": 105}}).victims_for(waiting("B", 4)))  # Its node's clock is ahead.


@pytest.mark.parametrize("seed", range(20))
def test_sparing_work_changes_neither_who_qualifies_nor_the_drus_that_each_kind_gives_up(seed):
    dice = random.Random(seed)
    shares, least_run = {user: {"cpu": dice.choice([5, 7, 11])} for user in "ABC"}, dice.choice([0, 30])
    units = [
        JobUnit(dice.randrange(2), dice.random(), number, dice.choice("ABC"), {"cpu": dice.randint(1, 2)})._replace(
            evictable=dice.random() < 0.9, began=dice.randrange(100), checkpoints=dice.random() < 0.3
        )
        for number in range(60)
    ]
    job = waiting("A", 1, priority=dice.choice([0, 1]), job_id=99)
    victims = list(Round(Policy(Limits(shares)), 1, 0.5, units, 100, least_run).victims_for(job))
    blind = [
        each._replace(evictable=each.evictable and each.began <= 100 - least_run, began=math.inf, checkpoints=False)
        for each in units
    ]
    plain = list(Round(Policy(Limits(shares)), 1, 0.5, blind).victims_for(job))
    assert sorted(ids(victims)) == sorted(victims_by_the_rules(blind, job, shares, 1, 0.5))
    assert [each.dru for each in victims] == [each.dru for each in plain]
    for kind in itertools.product("ABC", (0, 1), ({"cpu": 1}, {"cpu": 2})):
        own, before = (
            [each for each in some if (each.unit.user, each.unit.sort_key, each.unit.amounts) == kind]
            for some in (victims, plain)
        )
        assert [each.dru for each in own] == [each.dru for each in before]
        losses = [(not each.unit.checkpoints, -each.unit.began) for each in own]
        assert losses == sorted(losses)


@pytest.mark.parametrize("seed", range(20))
def test_evictions_come_to_rest(seed):
    """Three users compete for 12 slots. A victim waits again, and nothing but the DRUs keeps it from striking back."""
    dice = random.Random(seed)
    policy = Policy(Limits({user: {"cpu": dice.randint(1, 6)} for user in "ABC"}))
    jobs = [
        JobUnit(dice.randrange(2), n, n, user, {"cpu": 1}, began=n, checkpoints=dice.random() < 0.4)
        for n, user in enumerate("A" * 12 + "".join(dice.choices("ABC", k=12)))
    ]
    running, queued, evictions = jobs[:12], jobs[12:], []
    for now in range(100, 200):
        state = Round(policy, 1, dice.choice([0, 0.5]), running, now)
        job = next((each for each in queued if state.victims_for(each)), None)
        if job is None:
            break
        victim = state.victims_for(job)[0].unit
        assert (victim.id, job.id) not in evictions
        evictions.append((job.id, victim.id))
        running = [each for each in running if each is not victim] + [job._replace(since=now, began=now)]
        queued = [each for each in queued if each is not job] + [victim]
    assert 0 < len(evictions) < 24


def victims_by_the_rules(units, job, shares, threshold, difference):
    drus, ahead, held = {}, Fraction(0), {user: Counter() for user in shares}

    def dru_of(user, amounts):
        return max((Fraction(amounts[name], share) for name, share in shares[user].items()), default=0)

    for unit in sorted(units):
        held[unit.user].update(unit.amounts)
        drus[unit.id] = dru_of(unit.user, held[unit.user])
        if unit.user == job.user and unit.sort_key <= job.sort_key:
            ahead = drus[unit.id]
    least = ahead + dru_of(job.user, job.amounts) + Fraction(str(difference))
    found = [each for each in units if each.evictable and least < drus[each.id] >= Fraction(str(threshold))]
    return [each.id for each in sorted(found, key=lambda each: (drus[each.id], each.since, each.id), reverse=True)]


@pytest.mark.parametrize("seed", range(30))
def test_the_kept_order_of_victims_equals_one_worked_out_anew_after_each_choice(seed):
    dice = random.Random(seed)
    shares = {user: {"cpu": dice.choice([10, 20, 30]), "memory": dice.choice([10, 70])} for user in "ABC"} | {"D": {}}
    bounds = dice.choice([0, 0.3, 1]), dice.choice([0, 0.1, 0.2])

    def unit(number, since):
        amounts = {"cpu": dice.randint(0, 3), "memory": dice.randint(0, 3)}
        return JobUnit(dice.randrange(3), since, number, dice.choice("ABCD"), amounts, dice.random() < 0.9)

    units = [unit(number, dice.randrange(20)) for number in range(60)]
    state = Round(Policy(Limits(shares)), *bounds, units)
    for number in range(60, 80):
        job = unit(number, math.inf)
        victims = list(state.victims_for(job))
        assert ids(victims) == victims_by_the_rules(units, job, shares, *bounds)
        evicted = dice.sample(victims, min(len(victims), dice.randint(0, 2)))
        state.admit(job, evicted)
        units = [each for each in units if each.id not in ids(evicted)] + [job._replace(evictable=False)]
