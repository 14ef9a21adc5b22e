"""The default scores where jobs share GPUs."""

import numpy as np
import pytest

from berth_core.framework.fit import request_matrix
from berth_core.model import GPU, GPU_SHARE, Requirement, Rules
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.plugins.gpu_fragments import never_filled
from berth_core.plugins.least_stranded import LeastStranded
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from tests.support.core import candidates, make_cache, make_node, make_shape


def node(name, cpus=96, gpus=2, gib=1024, **labels):
    return make_node(name, labels, cpu=1000 * cpus, memory=gib * 2**30, **{GPU: gpus})


def job(gpus, cpus=1, gib=1, rules=None):
    asked = {GPU_SHARE: round(1000 * gpus)} if gpus < 1 else {GPU: gpus}
    return make_shape(rules, cpu=1000 * cpus, memory=gib * 2**30, **asked)


def choice(nodes, shape, earlier=(), beside=(), running=()):
    """Place a job after some earlier batches, and as the first of its own. Both are pairs of shape and count."""
    cache, pipeline = make_cache(nodes), Plugins(Config()).sampling()
    for number, (name, resident) in enumerate(running):
        cache.add([str(number)], [name], [resident])
    for batch in [*([each] for each in earlier), [(shape, 1), *beside]]:
        shapes, counts = zip(*batch, strict=True)
        cache.expect(shapes)
        options, demands = SamplingOptions(RandomNodes({}), spare_nodes=100), [Demand(*each) for each in batch]
        sample = take_sample(pipeline, demands, cache.view(0), options, np.random.default_rng(0))
        best = candidates([sample], shapes, [0])[0]
        pipeline.learn(shapes, counts)
    assert best[0][1] > best[1][1], "a tie"
    return best[0][0]


def test_a_remainder_is_lost_as_far_as_the_shares_seen_cannot_fill_it():
    lost = never_filled({300: 10, 450: 10})
    assert lost[0] == lost[1000] == 0
    assert lost[299] == 0.299
    assert lost[300] < 0.01
    assert lost[400] == pytest.approx(0.1, abs=0.01)


def test_a_remainder_that_only_a_rare_share_fits_is_mostly_lost():
    assert never_filled({100: 1, 800: 999})[100] > 0.08
    assert never_filled({100: 500, 800: 500})[100] < 0.01


@pytest.mark.parametrize("when", ["earlier", "beside"])
@pytest.mark.parametrize(("usual", "best"), [(0.3, "0.5 left"), (0.4, "0.6 left")])
def test_a_share_leaves_a_remainder_that_the_usual_shares_fill(when, usual, best):
    nodes = [node("0.5 left", gpus=1), node("0.6 left", gpus=1)]
    running = [("0.5 left", job(0.5)), ("0.6 left", job(0.4))]
    assert choice(nodes, job(0.2), running=running, **{when: [(job(usual), 200)]}) == best


def test_a_share_begins_a_device_sooner_than_spoil_a_remainder():
    nodes, running = [node("begun", gpus=1), node("untouched", gpus=1)], [("begun", job(0.6))]
    assert choice(nodes, job(0.2), [(job(0.4), 500)], running=running) == "untouched"
    assert choice(nodes, job(0.4), [(job(0.4), 500)], running=running) == "begun"


def test_the_sizes_follow_a_change_in_the_jobs():
    nodes = [node("0.5 left", gpus=1), node("0.6 left", gpus=1)]
    running = [("0.5 left", job(0.5)), ("0.6 left", job(0.4))]
    assert choice(nodes, job(0.2), [(job(0.3), 50), (job(0.4), 5000)], running=running) == "0.6 left"


@pytest.mark.parametrize("amount", ["cpus", "gib"])
@pytest.mark.parametrize(("brought", "best"), [(10, "roomy"), (1, "tight")])
def test_a_job_with_no_gpu_leaves_what_the_rest_of_a_shared_device_needs(amount, brought, best):
    nodes = [node("tight", **{"cpus": 90, amount: 36}, gpus=1), node("roomy", **{amount: 96}, gpus=1)]
    running = [("tight", job(0.5)), ("roomy", job(0.5))]
    assert choice(nodes, job(0, **{amount: 30}), [(job(0.5, **{amount: brought}), 200)], running=running) == best


def test_whole_gpu_jobs_from_before_the_first_share_still_count():
    nodes = [node("tight", 40, 4), node("roomy", 100, 4)]
    assert choice(nodes, job(0, cpus=30), [(job(0.5), 1)]) == "tight"
    assert choice(nodes, job(0, cpus=30), [(job(1, cpus=10), 500), (job(0.5), 1)]) == "roomy"


def test_a_pool_whose_shares_are_long_past_packs_whole_gpus_as_if_it_had_none():
    nodes, fours = [node("four", gpus=4), node("five", gpus=5)], (job(4), 60_000)
    assert choice(nodes, job(1), [fours, (job(0.5), 1)]) == "four"
    assert choice(nodes, job(1), [(job(0.5), 1), *[fours] * 5]) == "five"


def test_shares_leave_whole_nodes_to_large_jobs():
    nodes = [node("empty", gpus=8), node("begun", gpus=8)]
    assert choice(nodes, job(0.5), running=[("begun", job(1))]) == "begun"


def test_a_share_stays_off_the_only_node_for_a_rare_size():
    nodes = [node("rare", 128, 4), *(node(f"usual {gpus}", 64, gpus) for gpus in (5, 6, 7))]
    assert choice(nodes, job(0.5), [(job(4, cpus=120), 5), (job(0.5), 100)]) != "rare"


def test_a_scarce_model_is_kept_for_the_shares_that_name_it():
    nodes = [node("rare", gpus=2, model="rare"), node("common", gpus=8, model="common")]
    choosy = job(0.5, rules=Rules("main", node_selector=(Requirement("model", "In", ("rare",)),)))
    assert choice(nodes, job(0.5), [(job(0.5), 100)]) == "rare"
    assert choice(nodes, job(0.5), [(job(0.5), 100)], [(choosy, 10)]) == "common"


def test_a_node_scores_alike_alone_and_among_many_even_if_overbooked():
    random = np.random.default_rng(1)
    shapes = [job(int(part) / 1000, int(cpus)) for part, cpus in random.integers((1, 0), (1000, 20), (200, 2))]
    shapes += [job(0), job(1), job(4)]
    cache = make_cache([node(str(number), 48, number % 5) for number in range(200)])
    names = [str(number) for number in random.integers(200, size=600)]
    cache.add([str(key) for key in range(600)], names, [shapes[index] for index in random.integers(203, size=600)])
    nodes, plugin = cache.view(0), LeastStranded({})
    plugin.see_batch(shapes, [1] * len(shapes))
    requests, _ = request_matrix(shapes, nodes.resources)
    together = plugin.score_room(nodes.resources, requests, nodes.capacity, nodes.free)
    alone = [plugin.score_room(nodes.resources, requests, nodes.capacity, room[:, None]) for room in nodes.free.T]
    assert np.allclose(together, np.hstack(alone))
    assert 0 <= together.min() < together.max() <= 100
