"""Submit's search for victims, with agents that answer from real node caches."""

import asyncio
import math
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.cache.what_if import Load
from berth_core.placement.dry_run import DryRun, PendingJobs, Victims
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import Limits
from berth_core.queue.preemption import JobUnit, Loss, Round
from berth_submit.pool.victim_search import Option, VictimSearch
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape

NODE_CPUS = 8
MIXED = [(1,) * 8, (2, 2, 2, 1, 1), (2, 2, 2, 1)]
NOW = 1000


class Fleet:
    """Two clusters, nearly filled by three users with jobs of one or two CPUs."""

    clusters = ("east", "west")

    def __init__(self, seed, nodes, quotas=(), users="ABC", loads=MIXED, timed=False):
        dice, units = random.Random(seed), []
        self.caches, self.shown, self.silent = {}, [], set()
        for cluster in self.clusters:
            names = [f"{cluster}-{number}" for number in range(nodes)]
            cache = self.caches[cluster] = make_cache([make_node(name, cpu=NODE_CPUS) for name in names], cluster)
            runs = [(name, cpu) for name in names for cpu in dice.choice(loads)]
            ids = range(len(units), len(units) + len(runs))
            cache.add(list(map(str, ids)), [name for name, _ in runs], [make_shape(cpu=cpu) for _, cpu in runs])
            for job_id, (node, cpu) in zip(ids, runs, strict=True):
                unit = JobUnit(0, dice.random(), job_id, dice.choice(users), {"cpu": cpu}, True, cluster, node)
                if timed:
                    unit = unit._replace(began=int(unit.since * NOW), checkpoints=dice.random() < 0.2)
                units.append(unit)
        shares = Limits({"default": {"cpu": 1}, "new": {"cpu": 100}})
        self.state = Round(Policy(shares, Limits(dict(quotas))), 1, 0.5, units, NOW)
        self.search = VictimSearch(self.state, {unit.id: [SimpleNamespace(uid=str(unit.id))] for unit in units}, self)

    def room(self, cluster, cpu, uids):
        nodes = self.caches[cluster].actual(0)
        load = Load.of(list(self.caches[cluster].locate(uids).values()), nodes.resources)
        dry_run = DryRun(REAL_FILTERS, PendingJobs([make_shape(cpu=cpu)], [0]), nodes)
        return dry_run.preempting(Victims(load, np.arange(len(uids))))

    async def ask_one(self, cluster, question):
        self.shown.append((cluster, len(question.victims)))
        if cluster in self.silent:
            return None
        room = self.room(cluster, self.cpu, [victim.uids[0] for victim in question.victims])
        return pb.FindRoomResponse(rooms=[pb.Room(nodes=room.nodes, victims=room.victims)])

    def best(self, cpu):
        self.cpu, key = cpu, SchedulingKey((make_shape(cpu=cpu).encode(),))
        return asyncio.run(self.search.best(waiting(cpu), key, (), lambda _: pb.FindRoomRequest()))

    def options_given_all_victims(self, cpu):
        allowed = list(self.state.victims_for(waiting(cpu)))
        for cluster in self.clusters:
            here = [victim for victim in allowed if victim.unit.cluster == cluster]
            if (room := self.room(cluster, cpu, [str(victim.unit.id) for victim in here])).nodes:
                yield Option(cluster, room.nodes, [here[index] for index in room.victims])


def waiting(cpu):
    return JobUnit(0, math.inf, 10**6, "new", {"cpu": cpu})


@pytest.mark.parametrize("seed", range(8))
def test_the_front_of_the_list_gives_as_good_a_choice_as_all_of_it(seed):
    fleet = Fleet(seed, nodes=30)
    for cpu in range(1, NODE_CPUS + 1):
        best, options = fleet.best(cpu), list(fleet.options_given_all_victims(cpu))
        assert best.merit == max(option.merit for option in options)
        assert best._replace(nodes=list(best.nodes)) in options


def seconds_lost(units):
    return tuple(sum(NOW - each.began for each in units if each.checkpoints == saved) for saved in (False, True))


@pytest.mark.parametrize("seed", range(8))
def test_among_like_jobs_the_node_of_any_cluster_that_loses_least_is_chosen(seed):
    fleet = Fleet(seed, nodes=6, users="A", loads=[(1,) * 8, (1,) * 8, (1,) * 7], timed=True)
    by_node = {}
    for unit in sorted(fleet.state.units, key=lambda unit: seconds_lost([unit])):
        by_node.setdefault(unit.node, []).append(unit)
    for cpu in range(2, NODE_CPUS + 1):
        chosen = [each.unit for each in fleet.best(cpu).victims]
        ways = [units[: cpu - NODE_CPUS + len(units)] for units in by_node.values()]
        assert seconds_lost(chosen) == min(seconds_lost(way) for way in ways if len(way) <= len(chosen))


def test_sparing_work_never_takes_more_from_any_user_than_the_order_of_drus_would():
    def kinds(option):
        return Counter((each.unit.user, each.unit.amounts["cpu"]) for each in option.victims)

    spared = 0
    for seed in range(4):
        fleet = Fleet(seed, nodes=12, users="AAAB", timed=True)
        for cpu in range(1, NODE_CPUS + 1):
            best, fairest = fleet.best(cpu), max(fleet.options_given_all_victims(cpu), key=lambda each: each.merit)
            assert kinds(best) <= kinds(fairest)
            assert Loss.of(best.victims) <= Loss.of(fairest.victims)
            assert fleet.room(best.cluster, cpu, [str(each.unit.id) for each in best.victims]).nodes
            spared += Loss.of(best.victims) < Loss.of(fairest.victims)
    assert spared


def test_the_soonest_way_past_a_least_run_time_has_the_oldest_victims():
    fleet = Fleet(0, nodes=6, users="A", loads=[(1,) * 8], timed=True)
    fleet.cpu, units = 3, fleet.state.units
    options = asyncio.run(fleet.search.longest_running(waiting(3), lambda _: pb.FindRoomRequest()))
    thirds = [sorted(unit.began for unit in units if unit.node == node)[2] for node in {unit.node for unit in units}]
    assert min(max(each.unit.began for each in option.victims) for option in options) == min(thirds)


def test_agents_are_shown_few_of_many_victims():
    fleet = Fleet(0, nodes=300)
    assert fleet.best(2).victims
    assert sum(count for _, count in fleet.shown) < len(fleet.state.units) / 20


def test_the_whole_list_is_not_shown_again_for_a_like_job_that_it_cannot_help():
    fleet = Fleet(0, nodes=30)
    assert fleet.best(NODE_CPUS + 1) is None
    assert sum(dict(fleet.shown).values()) == len(fleet.state.units)
    fleet.shown.clear()
    assert (fleet.best(NODE_CPUS + 1), fleet.shown) == (None, [])


def test_agents_are_not_asked_about_a_job_that_no_victims_would_bring_within_its_quota():
    fleet = Fleet(0, nodes=30, quotas={"new": {"cpu": 2}})
    assert (fleet.best(3), fleet.shown) == (None, [])
    assert fleet.best(2).victims


def test_a_silent_cluster_is_waited_for_once_for_a_job():
    fleet = Fleet(0, nodes=30)
    fleet.silent.add("east")
    assert fleet.best(NODE_CPUS).cluster == "west"
    asked = [cluster for cluster, _ in fleet.shown]
    assert asked.count("east") == 1 < asked.count("west")
