"""The default scores: LeastStranded and ScarceNodes."""

import numpy as np
import pytest

from berth_api.v1.attempt_pb2 import ClusterSample
from berth_core.model import GPU, Requirement, Rules
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.plugins.least_stranded import LeastStranded
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.proto_codec import read_sample, write_sample
from tests.support.core import candidates, make_cache, make_node, make_shape, sample_all


def node(name, cpus, devices=0, resource=GPU, **labels):
    return make_node(name, labels, cpu=1000 * cpus, memory=2**40, **{resource: devices})


def job(cpus, devices=0, resource=GPU, rules=None):
    return make_shape(rules, cpu=1000 * cpus, memory=2**20, **{resource: devices})


def choice(nodes, shape, seen=(), running=()):
    cache, pipeline = make_cache(nodes), Plugins(Config()).sampling()
    for number, (name, resident) in enumerate(running):
        cache.add([str(number)], [name], [resident])
    for earlier, count in seen:
        candidates([sample_all(cache, pipeline, [earlier])], [earlier], [0])
        pipeline.learn([earlier], [count])
    return candidates([sample_all(cache, pipeline, [shape])], [shape], [0])[0][0][0]


@pytest.mark.parametrize("resource", [GPU, "example.com/fpga"])
def test_a_job_with_no_device_leaves_the_cpus_that_devices_need(resource):
    nodes = [node("tight", 40, 4, resource), node("roomy", 100, 4, resource)]
    assert choice(nodes, job(30), seen=[(job(10, 1, resource), 500)]) == "roomy"


def test_what_counts_as_stranded_follows_the_jobs_seen():
    nodes = [node("tight", 40, 4), node("roomy", 100, 4)]
    assert choice(nodes, job(30), seen=[(job(1, 1), 500)]) == "tight"


def test_a_shortage_of_cpus_is_shared_so_that_no_device_is_left_with_none():
    nodes = [node("small", 32, 4), node("large", 80, 8)]
    assert choice(nodes, job(32), seen=[(job(10, 1), 500)]) == "large"


def test_whole_nodes_are_kept_for_large_jobs():
    nodes = [node("empty", 96, 8), node("begun", 96, 8)]
    assert choice(nodes, job(1, 1), running=[("begun", job(1, 1))]) == "begun"
    plain = [node("empty", 96), node("begun", 96)]
    assert choice(plain, job(1), running=[("begun", job(1))]) == "begun"


def test_a_node_is_not_broken_up_below_a_size_that_jobs_ask_for():
    nodes = [node("four", 96, 4), node("five", 96, 5)]
    assert choice(nodes, job(1, 1), seen=[(job(1, 1), 100)]) == "four"
    assert choice(nodes, job(1, 1), seen=[(job(1, 4), 100)]) == "five"


def test_a_scarce_model_is_kept_for_the_jobs_that_name_it():
    nodes = [node("rare", 96, 2, model="rare"), node("common", 96, 8, model="common")]
    choosy = job(1, 1, rules=Rules("main", node_selector=(Requirement("model", "In", ("rare",)),)))
    assert choice(nodes, job(1, 1), seen=[(job(1, 1), 100)]) == "rare"
    assert choice(nodes, job(1, 1), seen=[(job(1, 1), 100), (choosy, 10)]) == "common"


def naming(model):
    return job(1, 1, rules=Rules("main", node_selector=(Requirement("model", "In", (model,)),)))


def test_a_scarce_model_is_kept_for_a_later_job_of_the_first_batch():
    cache = make_cache([node("rare", 96, 1, model="rare"), node("common", 96, 8, model="common")])
    shapes = [job(1, 1), naming("rare")]
    rows = candidates([sample_all(cache, Plugins(Config()).sampling(), shapes)], shapes, [0, 1])
    assert [row[0][0] for row in rows] == ["common", "rare"]


def test_other_jobs_use_up_no_model_while_another_has_plenty():
    cache = make_cache([node(f"{model}-{number}", 96, 1, model=model) for model in "ab" for number in range(20)])
    pipeline, shape = Plugins(Config()).sampling(), job(1, 1)
    sample_all(cache, pipeline, [shape])
    pipeline.learn([shape, naming("a"), naming("b")], [70, 10, 20])
    models = [row[0][0][0] for row in candidates([sample_all(cache, pipeline, [shape])], [shape], [0] * 28)]
    assert (20 - models.count("a"), 20 - models.count("b")) == (4, 8)


@pytest.mark.parametrize("begun", "ab")
def test_naming_the_only_model_does_not_disturb_packing(begun):
    nodes = [node(name, 96, 8, model="only") for name in "ab"]
    assert choice(nodes, job(1, 1), seen=[(naming("only"), 100)], running=[(begun, job(1, 1))]) == begun


def test_decision_learns_the_usual_node_from_the_agent_and_not_from_a_sample():
    nodes = [node(f"usual-{number}", 96, 8) for number in range(30)] + [node(name, 104, 2) for name in "abcd"]
    agent, message = Plugins(Config()).sampling(), ClusterSample()
    demands, options = [Demand(job(25), 4)], SamplingOptions(None)
    write_sample(take_sample(agent, demands, make_cache(nodes).view(0), options, np.random.default_rng(0)), message)
    chosen = [row[0][0] for row in candidates([read_sample(message, Plugins(Config()))], [job(25)], [0] * 4)]
    assert sorted(map(chosen.count, set(chosen))) == [1, 3]  # A fourth would take what the node's GPUs need.


@pytest.mark.parametrize("seed", range(20))
def test_a_node_scores_the_same_alone_as_among_others(seed):
    dice, plugin, resources = np.random.default_rng(seed), LeastStranded({}), ("cpu", "memory", GPU, "a.io/b")
    capacity = dice.integers(0, [[100_000], [2**40], [9], [1000]], (4, 30))
    free, requests = dice.integers(-2, capacity + 1), dice.integers(0, [[9000], [2**30], [3], [9]], (4, 5))
    plugin.score_room(resources, requests.copy(), capacity, free)
    plugin.learn([job(3, 1), job(20, 4)], [seed, 3])
    together = plugin.score_room(resources, requests, capacity, free)
    alone = [plugin.score_room(resources, requests, capacity[:, [n]], free[:, [n]]) for n in range(30)]
    assert together == pytest.approx(np.hstack(alone))
    assert 0 <= together.min() <= together.max() <= 100


def test_pools_learn_apart_and_settings_for_resources_fit_bring_it_back():
    packing = [{"name": "ResourcesFit", "config": {"scoringMode": "MostAllocated"}}]
    pools = [{"name": "default"}, {"name": "other"}, {"name": "old", "pluginsConfig": packing}]
    scorers = PerPool(Config.model_validate({"pools": pools}), lambda each: each.sampling().room_scorers[0])
    assert [scorers[pool["name"]].name for pool in pools] == ["LeastStranded", "LeastStranded", "ResourcesFit"]
    assert scorers["default"].plugin is not scorers["other"].plugin
