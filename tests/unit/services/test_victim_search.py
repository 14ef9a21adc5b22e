"""Submit's search for victims, with agents that answer from real node caches."""

import asyncio
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.cache.what_if import Load
from berth_core.placement.dry_run import DryRun, PendingJobs, Victims
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import Limits
from berth_core.queue.preemption import JobUnit, Round
from berth_submit.pool.victim_search import Option, VictimSearch
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape

NODE_CPUS = 8


class Fleet:
    """Two clusters, nearly filled by three users with jobs of one or two CPUs."""

    clusters = ("east", "west")

    def __init__(self, seed, nodes, quotas=()):
        dice, units = random.Random(seed), []
        self.caches, self.shown, self.silent = {}, [], set()
        for cluster in self.clusters:
            names = [f"{cluster}-{number}" for number in range(nodes)]
            cache = self.caches[cluster] = make_cache([make_node(name, cpu=NODE_CPUS) for name in names], cluster)
            runs = [(name, cpu) for name in names for cpu in dice.choice([(1,) * 8, (2, 2, 2, 1, 1), (2, 2, 2, 1)])]
            ids = range(len(units), len(units) + len(runs))
            cache.add(list(map(str, ids)), [name for name, _ in runs], [make_shape(cpu=cpu) for _, cpu in runs])
            for job_id, (_, cpu) in zip(ids, runs, strict=True):
                units.append(JobUnit(0, dice.random(), job_id, dice.choice("ABC"), {"cpu": cpu}, True, cluster))
        shares = Limits({"default": {"cpu": 1}, "new": {"cpu": 100}})
        self.state = Round(Policy(shares, Limits(dict(quotas))), 1, 0.5, units)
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
