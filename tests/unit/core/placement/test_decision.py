import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from berth_core.framework.interface import Filter, Score
from berth_core.model import Rules
from berth_core.placement.decision import Assumed, Source, decide, use_as_last_resort
from berth_core.placement.pipeline import Pipeline, Weighted
from berth_core.plugins.resources_fit import ResourcesFit
from berth_core.queue.in_flight_window import Window, follow_at
from tests.support.core import candidates, make_cache, make_node, make_shape, sample_all


class FromLabel(Score):
    def __init__(self, label):
        self._label = label

    def score(self, shape, nodes):
        return nodes.label(self._label).map(float, float)


def test_the_final_score_is_the_weighted_mean_of_the_agents_and_the_schedulers():
    cache = make_cache([make_node("P", {"x": "80", "y": "40"}), make_node("Q", {"x": "20", "y": "70"})])
    sample = sample_all(cache, Pipeline(scores=[Weighted(FromLabel("x"), 1)]), [make_shape()])
    scheduler = Pipeline(scores=[Weighted(FromLabel("y"), 3)])
    assert candidates([sample], [make_shape()], [0], scheduler) == [[("Q", 57.5), ("P", 50)]]


def test_with_no_score_plugin_all_score_0_and_ties_fall_at_random():
    sample = sample_all(make_cache(make_node(name) for name in "abcd"), Pipeline(), [make_shape()])
    firsts = {candidates([sample], [make_shape()], [0], seed=seed)[0][0] for seed in range(40)}
    assert firsts == {(name, 0) for name in "abcd"}


@pytest.mark.parametrize(("cpus", "placed"), [(32, 32), (33, 33), (31, 31)])
def test_a_batch_does_not_collide_with_itself(cpus, placed):
    shapes = [make_shape(cpu=1)]
    sample = sample_all(make_cache([make_node("n", cpu=cpus)]), Pipeline(), shapes)
    assert [bool(row) for row in candidates([sample], shapes, [0] * 33)] == [True] * placed + [False] * (33 - placed)


def test_room_that_an_earlier_batch_was_given_is_not_given_again():
    shapes = [make_shape(cpu=4)]
    sample = sample_all(make_cache([make_node("a", cpu=4), make_node("b", cpu=4)]), Pipeline(), shapes)
    assumed = [Assumed(["a", "elsewhere"], [make_shape(cpu=1)], np.array([0, 0]))]
    assert candidates([sample], shapes, [0, 0], assumed=assumed) == [[("b", 0)], []]


@pytest.mark.parametrize("mode", ["LeastAllocated", "MostAllocated"])
@pytest.mark.parametrize("seed", range(25))
def test_each_job_gets_a_best_node_as_a_slow_exact_scheduler_sees_it(seed, mode):
    dice = random.Random(seed)

    def amounts(most):
        return {"cpu": dice.randint(1, most), "memory": dice.randint(1, most), "gpu": dice.choice([0, 0, 1, most // 3])}

    size = 16 if seed % 2 else 100  # A large node wins many jobs in a row.
    capacity = {f"{cluster}{number}": amounts(size) for cluster in "ew" for number in range(dice.randint(1, 6))}
    asks = [amounts(6) for _ in range(4)]
    shapes, jobs = [make_shape(**ask) for ask in asks], [dice.randrange(4) for _ in range(40)]
    pipeline = Pipeline(room_scorers=[Weighted(ResourcesFit({"scoringMode": mode}), 2)])
    samples = []
    for cluster in "ew":
        nodes = [
            make_node(name, **{r: n for r, n in has.items() if n})
            for name, has in capacity.items()
            if name[0] == cluster
        ]
        samples.append(sample_all(make_cache(nodes, cluster), pipeline, shapes))
    used = {name: Counter() for name in capacity}

    def scores(ask):
        counted = [resource for resource, amount in ask.items() if amount]
        found = {}
        for name, has in capacity.items():
            if all(used[name][resource] + ask[resource] <= has[resource] for resource in counted):
                percent = 100 * sum(Fraction(used[name][r], has[r]) for r in counted) // len(counted)
                found[name] = percent if mode == "MostAllocated" else 100 - percent
        return found

    rows = candidates(samples, shapes, jobs, seed=seed)
    for job, row in zip(jobs, rows, strict=True):
        expected = scores(asks[job])
        assert bool(row) == bool(expected)
        if row:
            node, score = row[0]
            assert score == expected[node] == max(expected.values())
            used[node].update(asks[job])
    for job, row in zip(jobs, rows, strict=True):
        assert len(dict(row)) == len(row)
        assert dict(row[1:]).items() <= scores(asks[job]).items()
        assert [score for _, score in row[1:]] == sorted((score for _, score in row[1:]), reverse=True)


def test_a_job_that_breaks_a_plugin_waits_with_the_reason_and_its_batch_goes_on():
    class Picky(Filter):
        def filter(self, shape, nodes):
            float(dict(shape.rules.labels)["size"])
            return []

    shapes = [make_shape(Rules(labels=(("size", size),))) for size in ("large", "1")]
    pipeline = Pipeline(filters=[Picky({})], scores=[Weighted(FromLabel("missing"), 1)])
    cache = make_cache([make_node("n")])
    assert candidates([sample_all(cache, pipeline, shapes)], shapes, [0, 1]) == [[], [("n", 0)]]
    (rejection,) = pipeline.rejections(shapes[0], cache.view(0))
    assert "Picky fails on this job: ValueError" in rejection.reason


def test_a_slow_cluster_gets_only_the_jobs_that_can_go_nowhere_else():
    shapes = [make_shape(cpu=1), make_shape(cpu=8)]
    caches = [make_cache([make_node("small", cpu=4)], "quick"), make_cache([make_node("large", cpu=64)], "slow")]
    samples = [sample_all(cache, Pipeline(), shapes) for cache in caches]
    use_as_last_resort([Source(sample, [0, 1]) for sample in samples], {"slow"}, [False] * 2)
    assert candidates(samples, shapes, [0, 1]) == [[("small", 0)], [("large", 0)]]


def test_headroom_is_the_number_of_like_jobs_that_would_still_fit():
    shapes = [make_shape(cpu=2)]
    sample = sample_all(make_cache([make_node("a", cpu=9), make_node("b", cpu=20)]), Pipeline(), shapes)
    choices = decide(Pipeline(), shapes, [0] * 3, [Source(sample, [0])], 3, np.random.default_rng(0), measure=True)
    assert choices.headroom == 11


@pytest.mark.parametrize(
    ("headroom", "active", "waiting", "rivals", "expected"),
    [
        pytest.param(0, [1000], 9000, False, 1000, id="one Decision sees all its own choices"),
        pytest.param(0, [1, 1, 1], 9000, False, 0, id="three batches at most"),
        pytest.param(100_000, [1000], 9000, True, 1000, id="rivals with plenty of room"),
        pytest.param(4500, [300], 9000, True, 300, id="smaller batches as room runs out"),
        pytest.param(1000, [10], 9000, True, 0, id="then one at a time"),
        pytest.param(1000, [], 9000, True, 1000, id="which may be a full one"),
        pytest.param(1000, [10], 5, True, 66, id="a trickle need not wait"),
    ],
)
def test_the_next_batch_is_sized_by_headroom_and_rivals(headroom, active, waiting, rivals, expected):
    window = Window()
    window.headroom = headroom
    assert window.next_batch(active, sum(active), waiting, rivals=rivals) == expected


def test_only_a_small_batch_waits_for_the_one_before_and_not_for_long():
    assert 50.0 < follow_at(50.0, waiting=3) < 50.2
    assert follow_at(50.0, waiting=1000) <= 50.0


def test_jobs_that_all_differ_fall_back_on_their_best_nodes_that_have_room():
    sizes = {"a": 9, "b": 5, "c": 3, "d": 2}
    cache = make_cache(make_node(name, {"x": str(10 * cpus)}, cpu=cpus) for name, cpus in sizes.items())
    shapes = [make_shape(cpu=cpus) for cpus in (1, 4, 10)]
    sample = sample_all(cache, Pipeline(scores=[Weighted(FromLabel("x"), 1)]), shapes)
    assert candidates([sample], shapes, [0, 1, 2]) == [[("a", 90), ("b", 50), ("c", 30)], [("a", 90), ("b", 50)], []]
