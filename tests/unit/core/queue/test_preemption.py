"""Submit's choice of victims, joined to an agent's answer on which of them must go."""

import math
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from berth_core.cache.what_if import Load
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


def test_nobody_is_evicted_for_a_job_that_the_pools_quota_would_still_keep_out():
    state, job = round_of(quotas={WHOLE_POOL: {"cpu": 10}}), waiting("B", 4)
    victims = state.victims_for(job)
    assert state.within_quotas(job, [victims[0]], victims) is None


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
