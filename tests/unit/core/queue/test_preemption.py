"""Submit's choice of victims, joined to an agent's answer on which of them must go."""

import math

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
    state.admit(first, victims[:1])
    assert state.victims_for(waiting("B", 4, job_id=10)) == []
    assert ids(state.victims_for(waiting("C", 4, job_id=10))) == [3]


def test_a_job_over_its_quota_evicts_only_its_own_users_jobs_and_enough_of_them():
    assert round_of(quotas={"B": {"cpu": 3}}).victims_for(waiting("B", 4)) == []
    state, urgent = round_of(quotas={"A": {"cpu": 16}}), waiting("A", 5, priority=90)
    victims = state.victims_for(urgent)
    assert ids(state.within_quotas(urgent, victims[:1], victims)) == [4, 3]


def test_nobody_is_evicted_for_a_job_that_the_pools_quota_would_still_keep_out():
    state, job = round_of(quotas={WHOLE_POOL: {"cpu": 10}}), waiting("B", 4)
    victims = state.victims_for(job)
    assert state.within_quotas(job, victims[:1], victims) is None
