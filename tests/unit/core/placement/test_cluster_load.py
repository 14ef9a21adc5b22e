"""Capacity, the room test and the order of clusters."""

import itertools
import random

import pytest

from berth_agent.cluster import Cluster
from berth_api.v1.attempt_pb2 import AttemptBatch, Demand
from berth_api.v1.decision_pb2 import COVERAGE_ALL, COVERAGE_SOME
from berth_core.model import Node, Rules, Shape
from berth_core.placement.cluster_load import Load, leading_clusters
from berth_core.scale_up.capacity import growth
from berth_core.syntax.selectors import parse_selector
from berth_runtime.config.schema import Config, LocalCluster
from berth_sampler.agents import Agent
from berth_sampler.cluster_selection import Chooser

GI = 2**30
GROUPS = [
    {"name": "small", "cpu": 2, "memory": "7500Mi", "min": 1, "max": 3},
    {"name": "large", "cpu": 4, "memory": "15Gi", "min": 1, "max": 2},
]


def asks(cpu=0, gib=0):
    return tuple(each for each in (("cpu", cpu * 1000), ("memory", gib * GI), ("pods", 1)) if each[1])


def node(name, cpu, gib=64, **labels):
    return Node(name, {"cpu": int(cpu * 1000), "memory": int(gib * GI), "pods": 110}, labels)


def settings(name="a", **keys):
    return LocalCluster.model_validate({"name": name, "connector": "local", **keys})


def summary(name, cpus, used=(), **keys):
    cluster = Cluster(settings(name, **keys), "default", 1)
    cluster.cache.set_nodes(node(f"n{index}", cpu) for index, cpu in enumerate(cpus))
    for index, cpu in enumerate(used):
        cluster.cache.add([f"run{index}"], [f"n{index}"], [Shape(asks(cpu))])
    return cluster.summary()


def agent(name, cpus, used=(), **keys):
    class Unconnected:
        def __getattr__(self, _):
            return lambda *_, **__: None

    found = Agent(name, Unconnected(), Unconnected())
    found.set_summary(summary(name, cpus, used, **keys))
    found.problem, found.labels = "", keys.get("labels", {})
    return found


def choose(agents, shape, jobs=1, wide=False, ahead=0, **config):
    class Known:
        all = {each.name: each for each in agents}  # noqa: RUF012

    demand = Demand(shape=shape.encode(), count=jobs, wide=wide)
    batch = AttemptBatch(pool="default", demands=[demand], job_ids=range(jobs), jobs_ahead=ahead)
    choice = Chooser(Config.model_validate(config), Known()).choose(batch)
    return sorted(choice.asked), choice.coverage[0]


@pytest.mark.parametrize(
    ("cpus", "used", "keys", "cpu", "fits"),
    [
        pytest.param([4], [4], {"totalCapacity": {"cpu": 14}}, 2, True, id="full, with a total to grow into"),
        pytest.param([4], [4], {}, 2, False, id="full, with no total"),
        pytest.param([4], [2], {}, 2, True, id="an exact fit"),
        pytest.param([4, 4, 4], [2, 2, 2], {}, 4, False, id="room in all, but on no node"),
        pytest.param([4], [4], {"totalCapacity": {"cpu": 14}}, 6, False, id="larger than the largest node"),
        pytest.param([4], [4], {"totalCapacity": {"cpu": 7}}, 2, False, id="no whole node fits the total"),
        pytest.param([], [], {"workerGroups": GROUPS}, 4, True, id="a group with no nodes yet"),
        pytest.param([], [], {"workerGroups": GROUPS}, 5, False, id="larger than any group's machine"),
        pytest.param([8], [3], {"totalCapacity": {"cpu": 4}}, 2, False, id="a total below the nodes"),
    ],
)
def test_a_cluster_has_room_only_for_what_it_could_hold(cpus, used, keys, cpu, fits):
    assert agent("a", cpus, used, **keys).outline().has_room(asks(cpu)) is fits


def test_capacity_is_chosen_for_each_resource():
    grouped = summary("a", [2], workerGroups=GROUPS).cluster.total_capacity
    assert (grouped["cpu"], grouped["memory"]) == (14_000, 53_220 * 2**20)
    both = summary("a", [2], workerGroups=GROUPS, totalCapacity={"cpu": 10}).cluster.total_capacity
    assert (both["cpu"], both["memory"]) == (10_000, 53_220 * 2**20)
    partial = summary("a", [4, 2], [1], totalCapacity={"cpu": 14}).cluster
    assert (partial.total_capacity["memory"], partial.allocatable["cpu"]) == (128 * GI, 13_000)
    assert partial.largest_room["cpu"] == 3000


def test_a_group_at_its_maximum_cannot_grow():
    gpus = {"name": "gpu", "cpu": 4, "memory": "15Gi", "labels": {"kind": "gpu"}, "max": 2}
    nodes = [node("a", 3.9, 13), node("b", 3.9, 13), node("c", 1.9, 6), node("d", 4, 15, kind="gpu")]
    found = growth({}, settings(workerGroups=[*GROUPS, gpus]).groups(), nodes)
    assert [(each.machine.name, each.nodes) for each in found] == [("small", 2), ("gpu", 1)]


@pytest.mark.parametrize(
    ("clusters", "requests", "best"),
    [
        pytest.param([("a", 9, 9, 1), ("b", 0, 0, 0), ("c", 9, 9, 1)], asks(), "b", id="no requests: fewest instances"),
        pytest.param([("x", 8, 4, 0), ("y", 6, 16, 0)], asks(1, 1), "y", id="the smallest ratio"),
        pytest.param([("x", 8, 4, 0), ("y", 9, 4, 0)], asks(1, 1), "y", id="the second ratio"),
        pytest.param([("x", 8, 4, 2), ("y", 8, 4, 1)], asks(1, 1), "y", id="then fewer instances"),
        pytest.param([("x", 8, 4, 1), ("y", 8, 4, 1)], asks(1, 1), "x", id="then the name"),
    ],
)
def test_the_best_cluster_in_any_order(clusters, requests, best):
    loads = [Load(name, dict(asks(cpu, gib)), instances) for name, cpu, gib, instances in clusters]
    for ordering in itertools.permutations(loads):
        assert leading_clusters(ordering, requests, count=1, jobs=1) == [best]


def test_a_small_burst_asks_exactly_the_clusters_that_single_jobs_would_take():
    draw = random.Random(1)
    for _ in range(200):
        loads = [Load(str(index), dict(asks(draw.randint(1, 20))), draw.randint(0, 3)) for index in range(6)]
        jobs = draw.randint(1, 24)
        asked, taken = leading_clusters(loads, asks(1), 1, jobs), set()
        for _ in range(jobs):
            best = min(loads, key=lambda load: load.rank(asks(1)))
            best.charge(asks(1))
            taken.add(best.name)
        assert set(asked) == taken


@pytest.mark.parametrize(("selector", "asked"), [("plan!=a", ["b", "c"]), ("plan=c", []), ("", ["a", "b", "c"])])
def test_only_clusters_that_match_the_selector_are_asked(selector, asked):
    agents = [agent("a", [4], labels={"plan": "a"}), agent("b", [4], labels={"plan": "b"}), agent("c", [4])]
    assert choose(agents, Shape(asks(1), Rules(cluster_selector=parse_selector(selector)))) == (asked, COVERAGE_ALL)


def test_a_summary_alone_never_proves_that_there_is_no_room():
    agents = [agent("full", [4], [4]), agent("free", [4]), agent("grows", [4], [4], totalCapacity={"cpu": 14})]
    assert choose(agents, Shape(asks(2))) == (["free", "grows"], COVERAGE_SOME)
    assert choose(agents, Shape(asks(2)), wide=True) == (["free", "full", "grows"], COVERAGE_ALL)
    assert choose(agents, Shape(asks(5))) == (["free", "full", "grows"], COVERAGE_ALL)


def test_a_burst_is_offered_to_more_than_one_cluster():
    agents, shape = [agent("a", [64]), agent("b", [60]), agent("c", [8])], Shape(asks(1))
    ranked = {"percentageOfClustersToSample": 1, "clusterStrategy": "most-allocatable"}
    assert choose(agents, shape, **ranked)[0] == ["a"]
    assert choose(agents, shape, jobs=10, **ranked)[0] == ["a", "b"]
    assert choose(agents, shape, ahead=10, **ranked)[0] == ["a", "b"]
    assert len(choose(agents, shape, percentageOfClustersToSample=1)[0]) == 1
    assert len(choose(agents, shape, jobs=10, percentageOfClustersToSample=1)[0]) == 2
