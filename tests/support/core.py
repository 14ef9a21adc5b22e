"""Builders for tests of the scheduling core."""

import numpy as np

from berth_core.cache.node_cache import NodeCache
from berth_core.model import GPU, GPU_SHARE, Node, Rules, Shape
from berth_core.placement.decision import NONE, Source, decide
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.plugins.registry import REQUIRED_FILTERS
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_core.queue.job_queue import Batch

REAL_FILTERS = Pipeline(filters=[plugin({}) for plugin in REQUIRED_FILTERS])


def make_shape(rules=None, **requests):
    return Shape(
        tuple(sorted({"pods": 1, **{name: n for name, n in requests.items() if n}}.items())), rules or Rules("main")
    )


def make_node(name, labels=None, **capacity):
    return Node(name, {"pods": 110, **capacity}, labels or {})


def make_cache(nodes, name="east"):
    cache = NodeCache(name, "main")
    cache.set_nodes(nodes)
    return cache


def fit_on_devices(shapes, used, devices):
    """Say, by trying every way, whether these fit so many GPUs, of which some have these thousandths in use."""

    def fit(parts, loads):
        if not parts:
            return max(loads) <= 1000
        ways = (at for at, load in enumerate(loads) if load + parts[0] <= 1000)
        return any(fit(parts[1:], [load + parts[0] * (at == way) for at, load in enumerate(loads)]) for way in ways)

    asked, used = [dict(shape.requests) for shape in shapes], [load for load in used if load]
    used += [1000] * sum(each.get(GPU, 0) for each in asked)
    parts = [each[GPU_SHARE] for each in asked if GPU_SHARE in each]
    return len(used) <= devices and fit(parts, used + [0] * (devices - len(used)))


def sample_all(cache, pipeline, shapes, seed=0):
    options = SamplingOptions(RandomNodes({}), spare_nodes=10**6, details=True)
    return take_sample(
        pipeline, [Demand(shape, 1) for shape in shapes], cache.view(0), options, np.random.default_rng(seed)
    )


def candidates(samples, shapes, jobs, pipeline=None, assumed=(), seed=0):
    """Return each job's candidates, as pairs of node and score."""
    sources = [Source(sample, range(len(shapes)), assumed) for sample in samples]
    choices = decide(pipeline or Pipeline(), shapes, jobs, sources, 3, np.random.default_rng(seed))
    return [
        [(choices.nodes[node], score) for node, score in zip(row, scores, strict=True) if node != NONE]
        for row, scores in zip(choices.candidates.tolist(), choices.scores.tolist(), strict=True)
    ]


def take(queue, *limits):
    """Return the one batch of a queue with no gangs, which may be empty."""
    (batch,) = queue.take(*limits) or [Batch([], [], [], 0)]
    return batch
