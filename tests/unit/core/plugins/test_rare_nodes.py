"""LeastStranded keeps the few largest nodes for the jobs that fit nowhere else."""

import numpy as np
import pytest

from berth_api.v1.attempt_pb2 import ClusterSample
from berth_core.model import GPU
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.plugins.least_stranded import LeastStranded
from berth_core.plugins.rare_nodes import KeptRoom, node_kinds, rooms_to_keep
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from berth_runtime.proto_codec import read_sample, write_sample
from tests.support.core import candidates, make_cache, make_node, make_shape


def nodes(kind, count, cpus, gpus=8, gib=1024):
    return [make_node(f"{kind}-{n}", cpu=1000 * cpus, memory=gib << 30, **{GPU: gpus}) for n in range(count)]


def job(cpus, gpus=0, gib=1):
    return make_shape(cpu=1000 * cpus, memory=gib << 30, **{GPU: gpus})


def sample(cluster, shapes, name="east", spare_nodes=1000):
    demands, message = [Demand(shape, 1) for shape in shapes], ClusterSample()
    agent, options = Plugins(Config()).sampling(), SamplingOptions(None, spare_nodes=spare_nodes)
    view = make_cache(cluster, name).view(0)
    write_sample(take_sample(agent, demands, view, options, np.random.default_rng(0)), message)
    return message


def kinds_chosen(messages, shapes, jobs):
    decision = Plugins(Config())
    rows = candidates([read_sample(each, decision) for each in messages], shapes, jobs)
    return [row[0][0].split("-")[0] if row else None for row in rows]


def test_the_largest_nodes_are_kept_before_any_job_has_needed_them():
    cluster, shapes = nodes("usual", 38, 96) + nodes("large", 2, 128), [job(32)]
    assert kinds_chosen([sample(cluster, shapes)], shapes, [0, 0]) == ["usual", "usual"]


def test_large_nodes_that_are_common_are_not_kept():
    cluster, shapes = nodes("usual", 25, 96) + nodes("large", 15, 128), [job(32)]
    assert kinds_chosen([sample(cluster, shapes)], shapes, [0, 0]) == ["large", "large"]


def test_rare_nodes_are_kept_when_they_fill_a_cluster_of_their_own():
    shapes = [job(32)]
    messages = [sample(nodes("usual", 38, 96), shapes), sample(nodes("large", 2, 128), shapes, "west")]
    assert kinds_chosen(messages, shapes, [0]) == ["usual"]


def test_room_is_kept_for_a_rare_size_later_in_the_batch():
    cluster = nodes("usual", 40, 96, gib=256) + nodes("roomy", 1, 64, gpus=4)
    shapes = [job(1, 1), job(8, 4, gib=900)]
    assert kinds_chosen([sample(cluster, shapes)], shapes, [0, 1]) == ["usual", "roomy"]


def test_a_kept_node_is_used_once_the_others_are_full():
    cluster, shapes = nodes("usual", 5, 96) + nodes("large", 1, 128), [job(8, 8)]
    assert kinds_chosen([sample(cluster, shapes)], shapes, [0] * 6) == ["usual"] * 5 + ["large"]


def test_decision_judges_what_is_rare_by_the_cluster_and_not_by_its_best_nodes():
    cluster = nodes("small", 15, 16, gpus=2) + nodes("usual", 40, 96)
    shapes = [job(1, 1), job(1, 2)]

    def price_of_a_usual_node(message):
        plugin = read_sample(message, Plugins(Config())).room_scorers[0].plugin
        room = np.array([[96_000], [1024 << 30], [8]])
        return -plugin.score_room(("cpu", "memory", GPU), np.array([[1000], [1], [1]]), room, room).item()

    whole, best = sample(cluster, shapes), sample(cluster, shapes, spare_nodes=15)
    assert len(best.nodes) == 16
    assert price_of_a_usual_node(best) == pytest.approx(price_of_a_usual_node(whole))
    best.room_scorers[0].usual_nodes[0].ClearField("kinds")
    assert price_of_a_usual_node(best) > price_of_a_usual_node(whole)


def test_sizes_that_fit_the_same_nodes_add_up_to_one_price():
    kinds = node_kinds(np.array([[8] * 20, [96] * 19 + [128], [100] * 20]))
    kept = rooms_to_keep(kinds, [(8, 124, 10), (8, 100, 99), (8, 90, 10), (8, 129, 10)], [16, 16, 500, 500], 4000)
    assert kept == [KeptRoom((8, 124, 99), pytest.approx(8 * (16 + 16 + 8) / 4000 / 0.05))]


@pytest.mark.parametrize("count", [0, 1, 64, 65, 3000])
def test_kinds_are_few_and_keep_every_device_and_the_largest_node(count):
    capacity = np.random.default_rng(count).integers(1, [[9], [1000], [1000]], (3, count))
    kinds = node_kinds(np.hstack([capacity, [[0], [5000], [5000]]]))
    assert kinds.shape[1] <= 64
    assert kinds[3].sum() == capacity[0].sum()
    assert max(kinds[:3].T.tolist(), default=None) == max(capacity.T.tolist(), default=None)


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_node_scores_the_same_alone_as_among_others(seed):
    dice, plugin, resources = np.random.default_rng(seed), LeastStranded({}), ("cpu", "memory", GPU)
    capacity = np.array([[96] * 27 + [128] * 3, [100] * 30, [8] * 30])
    free, requests = capacity - dice.integers(0, [[8], [4], [1]], (3, 30)), dice.integers(0, [[9], [3], [2]], (3, 9))
    together = plugin.score_room(resources, requests, capacity, free)
    alone = [plugin.score_room(resources, requests, capacity[:, [n]], free[:, [n]]) for n in range(30)]
    assert together == pytest.approx(np.hstack(alone))
