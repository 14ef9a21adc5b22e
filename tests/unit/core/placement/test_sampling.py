import numpy as np
import pytest

from berth_core.framework.interface import Filter, Rejection
from berth_core.model import Ability, Rules
from berth_core.placement.diagnosis import diagnose, merge, remedy, summarise
from berth_core.placement.pipeline import Pipeline, Weighted
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.plugins.least_recently_used import LeastRecentlyUsedNode
from berth_core.plugins.node_health import RecentlyUnbound
from berth_core.plugins.pool_and_abilities import NodeAbilities
from berth_core.plugins.resources_fit import ResourcesFit
from berth_core.plugins.sampling_strategies import (
    RandomNodes,
    RemoteNodesSampler,
    RoundRobinNodes,
    clusters_to_sample,
    nodes_to_sample,
)
from tests.support.core import make_cache, make_node, make_shape

GPU = "nvidia.com/gpu"


def sample(cache, demand, options, pipeline=None):
    return take_sample(pipeline or Pipeline(), [demand], cache.view(0), options, np.random.default_rng(1)).names


@pytest.mark.parametrize(("percentage", "clusters", "expected"), [(33, 10, 4), (33, 3, 1), (50, 10, 5), (7, 100, 7)])
def test_the_share_of_clusters_to_sample_rounds_up(percentage, clusters, expected):
    count = clusters_to_sample(percentage, clusters)
    names = [f"c{number}" for number in range(clusters)]
    chosen = RemoteNodesSampler({}).choose_clusters(make_shape(), names, count, np.random.default_rng(0))
    assert len(set(chosen)) == len(chosen) == expected


@pytest.mark.parametrize(
    ("basis_points", "nodes", "expected"),
    [(200, 2000, 40), (400, 2000, 80), (200, 149, 2), (200, 10, 1), (2900, 100, 29)],
)
def test_the_share_of_nodes_to_sample_rounds_down_to_at_least_one(basis_points, nodes, expected):
    assert nodes_to_sample(basis_points, nodes) == expected
    cache = make_cache(make_node(f"n{number}", cpu=1) for number in range(nodes))
    options = SamplingOptions(RandomNodes({}), basis_points)
    assert len(set(sample(cache, Demand(make_shape(cpu=1), 1), options))) == expected
    assert len(set(sample(cache, Demand(make_shape(cpu=1), 3), options))) == 3 * expected


def test_a_sample_has_every_eligible_node_when_there_are_few():
    cache = make_cache(make_node(f"n{number}", cpu=2 if number in (7, 900) else 1) for number in range(1000))
    assert sample(cache, Demand(make_shape(cpu=2), 1), SamplingOptions(RandomNodes({}), 400)) == ["n7", "n900"]


def test_round_robin_walks_the_nodes_and_wraps_round():
    cache = make_cache(make_node(str(number), cpu=1) for number in range(5))
    options = SamplingOptions(RoundRobinNodes({}), 4000)
    samples = [set(sample(cache, Demand(make_shape(cpu=1), 1), options)) for _ in range(3)]
    assert samples == [{"0", "1"}, {"2", "3"}, {"4", "0"}]


def test_without_basis_points_only_the_best_nodes_travel():
    cache = make_cache(make_node(str(number), cpu=10) for number in range(10))
    cache.add(list("0123456789"), list("0123456789"), [make_shape(cpu=number) for number in range(10)])
    pipeline = Pipeline(room_scorers=[Weighted(ResourcesFit({}), 1)])
    options = SamplingOptions(RandomNodes({}), spare_nodes=1)
    assert sample(cache, Demand(make_shape(cpu=1), 2), options, pipeline) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("mode", "used", "expected"),
    [("LeastAllocated", (25, 50), 63), ("MostAllocated", (25, 50), 37), ("MostAllocated", (29, 29), 29)],
)
def test_resources_fit_scores_by_the_share_that_is_allocated(mode, used, expected):
    capacity = np.array([[100], [100], [110], [8]])
    free = capacity - np.array([[used[0]], [used[1]], [100], [8]])
    plugin = ResourcesFit({"scoringMode": mode})
    scores = plugin.score_room(("cpu", "memory", "pods", GPU), np.array([[1], [0], [1], [0]]), capacity, free)
    assert scores.tolist() == [[expected]]


@pytest.mark.parametrize(
    ("used", "requests", "fits"),
    [
        pytest.param({"cpu": 1}, {"cpu": 3}, True, id="an exact fit"),
        pytest.param({"cpu": 2}, {"cpu": 3}, False, id="one short"),
        pytest.param({"cpu": 9}, {"memory": 1}, True, id="an overbooked resource that is not asked for"),
        pytest.param({"pods": 110}, {}, False, id="no pod slot, even for a job with no requests"),
        pytest.param({}, {"example.com/fpga": 1}, False, id="a resource that no node lists"),
    ],
)
def test_a_node_is_sampled_only_if_every_request_fits(used, requests, fits):
    cache = make_cache([make_node("n", cpu=4, memory=4)])
    cache.add(["resident"], ["n"], [make_shape(**used)])
    assert sample(cache, Demand(make_shape(**requests), 1), SamplingOptions(RandomNodes({}))) == ["n"] * fits


@pytest.mark.parametrize(
    ("gpus", "advice"),
    [
        (
            8,
            "It starts when one node has 8 GPUs free. "
            "Wait for other jobs to end, ask for at most 4 GPUs, or add nodes.",
        ),
        (
            12,
            "It asks for 12 GPUs on one node, and the largest that it may use has 8. "
            "Ask for less, or add a larger node.",
        ),
    ],
)
def test_reasons_add_up_over_clusters(gpus, advice):
    east = make_cache([make_node("e1", **{GPU: 8}), make_node("e2", cpu=1)])
    west = make_cache([make_node("w1", **{GPU: 8}), make_node("w2", **{GPU: 2})], "west")
    east.add(["a"], ["e1"], [make_shape(**{GPU: 7})])
    west.add(["b"], ["w1"], [make_shape(**{GPU: 4})])
    shape = make_shape(**{GPU: gpus})
    views = [east.view(0), west.view(0)]
    rejection_counts = merge(
        each for view in views for each in diagnose(Pipeline().rejections(shape, view), view).counts
    )
    assert summarise(rejection_counts) == (
        "no room on 4 nodes: 3 have too few GPUs free (most free: 4, on w1; 7 free in all), 1 has no GPUs"
    )
    assert remedy(shape, rejection_counts) == advice


@pytest.mark.parametrize("ability", [each for each in Ability if each is not Ability.USER_ACCOUNTS])  # No job needs it.
def test_every_ability_that_a_node_lacks_has_a_reason_and_a_remedy(ability):
    view = make_cache([make_node("n")]).view(0)
    (found,), passing = diagnose(NodeAbilities({}).filter(make_shape(Rules(needs=(ability,))), view), view)
    assert (found.reason.startswith("do not"), bool(found.remedy), passing) == (True, True, 0)


def test_a_node_that_a_scheduler_did_not_bind_is_closed_to_that_job_alone():
    cache = make_cache([make_node("a"), make_node("b")])
    stuck, other = make_shape(Rules(labels=(("app", "stuck"),))), make_shape()
    cache.unbound[stuck.rules] = {"a"}
    pipeline, options = Pipeline(filters=[RecentlyUnbound({})]), SamplingOptions(RandomNodes({}), spare_nodes=9)
    assert [sample(cache, Demand(shape, 1), options, pipeline) for shape in (stuck, other)] == [["b"], ["a", "b"]]


@pytest.mark.parametrize(
    ("jobs", "basis_points", "details", "expected"),
    [(1, 5000, False, 2000), (3, 5000, False, 2000), (1500, 400, False, 1510), (1500, 400, True, 4000)],
)
def test_of_a_large_draw_only_the_best_nodes_travel(jobs, basis_points, details, expected):
    cache = make_cache(make_node(str(number), cpu=10) for number in range(4000))
    busy = [str(number) for number in range(0, 4000, 2)]
    cache.add(busy, busy, [make_shape(cpu=5)] * len(busy))
    pipeline = Pipeline(room_scorers=[Weighted(ResourcesFit({}), 1)])
    options = SamplingOptions(RandomNodes({}), basis_points, spare_nodes=10, details=details)
    names = sample(cache, Demand(make_shape(cpu=1), jobs), options, pipeline)
    assert len(set(names)) == expected
    assert set(busy).isdisjoint(names) == (jobs > 1 and not details)


def test_a_plugin_from_outside_is_asked_about_each_shape():
    class NoLargeJobs(Filter):
        def filter(self, shape, nodes):
            yield Rejection(np.full(len(nodes), dict(shape.requests)["cpu"] > 1), "take no large jobs")

    demands = [Demand(make_shape(cpu=1), 1), Demand(make_shape(cpu=2), 1)]
    nodes, options = make_cache([make_node("a", cpu=4)]).view(0), SamplingOptions(RandomNodes({}))
    taken = take_sample(Pipeline(filters=[NoLargeJobs({})]), demands, nodes, options, np.random.default_rng(1))
    assert taken.members.tolist() == [[True], [False]]


def test_shapes_that_differ_only_in_amounts_are_scored_among_their_own_nodes():
    cache = make_cache([make_node("small", cpu=1), make_node("large", cpu=4)])
    cache.view(0)
    cache.add(["run"], ["large"], [make_shape()], now=30)
    pipeline = Pipeline(scores=[Weighted(LeastRecentlyUsedNode({}), 1)])
    demands = [Demand(make_shape(cpu=1), 2), Demand(make_shape(cpu=2), 2)]
    taken = take_sample(pipeline, demands, cache.view(60), SamplingOptions(RandomNodes({})), np.random.default_rng(1))
    assert [scores.tolist() for scores in taken.fixed_scores] == [[100, 50], [0, 100]]
