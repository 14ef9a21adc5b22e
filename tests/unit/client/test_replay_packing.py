import random

import pytest

from berth.replay.job_list import Needs
from berth.replay.packing import MAX_POINTS, packing_curve
from berth_core.model import CPU, GPU, MEMORY, PODS, Node, Taint
from berth_core.syntax.node_files import GPU_MODEL_LABEL


def node(name, cpus, gpus, model="T4", pods=110, **more):
    return Node(name, {CPU: cpus * 1000, MEMORY: 64 << 30, GPU: gpus, PODS: pods}, {GPU_MODEL_LABEL: model}, **more)


def test_a_job_that_takes_the_last_cpu_strands_the_gpus():
    jobs = [Needs(1000, 1, 1, ()), Needs(7000, 1, 0, ()), Needs(1000, 1, 4, ())]
    curve = packing_curve([node("a", 8, 4)], jobs, ["a", "a", None])
    assert [point[:3] for point in curve] == [(0, 0, 0), (1, 1, 1.5), (1, 1, 3), (5, 1, 3)]


def test_a_fragment_is_stranded_for_the_jobs_that_need_more_of_a_device():
    jobs = [Needs(1, 1, 0, (), 600), Needs(1, 1, 0, (), 300), Needs(1, 1, 1, ()), Needs(1, 1, 0, (), 100)]
    curve = packing_curve([node("a", 8, 2)], jobs, ["a"] * 4, [(1,), (1,), (0,), (1,)])
    assert [(each.gpus_allocated, each.gpus_shared, each.gpus_in_fragments, each.gpus_stranded) for each in curve] == [
        (0, 0, 0, 0),
        (0.6, 1, 0.4, 0.2),
        (0.9, 1, 0.1, 0.075),
        (1.9, 1, 0.1, 0.075),
        (2, 1, 0, 0),
    ]


def test_closed_nodes_strand_all_their_gpus():
    nodes = [
        node("cordoned", 8, 1, cordoned=True),
        node("tainted", 8, 2, taints=(Taint("a", "", "NoSchedule"),)),
        node("open", 8, 4, taints=(Taint("a", "", "PreferNoSchedule"),)),
    ]
    assert packing_curve(nodes, [Needs(1, 1, 1, ())], [None])[0].gpus_stranded == 3


def test_a_long_list_without_gpu_jobs_has_few_points_and_strands_nothing():
    curve = packing_curve([node("a", 8, 4)], [Needs(1000, 1, 0, ())] * 1001, ["a"] * 8 + [None] * 993)
    assert len(curve) <= MAX_POINTS + 1
    assert curve[-1] == (0, 0, 0, 1001, 8, 0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_stranding_agrees_with_its_definition(seed):
    draw = random.Random(seed)
    nodes = [node(str(n), draw.randint(2, 16), draw.choice([0, 2, 8]), draw.choice("AB"), pods=4) for n in range(8)]
    jobs = [
        Needs(draw.randint(1, 4000), draw.randint(1, 30_000), draw.choice([0, 1, 1, 4]), draw.choice([(), ("A",)]))
        for _ in range(40)
    ]
    free = {each.name: dict(each.capacity) for each in nodes}

    def requests(job):
        return {CPU: job.cpu_milli, MEMORY: job.memory_mib << 20, GPU: job.gpus, PODS: 1}

    def could_start(job, where):
        suits = not job.gpu_models or where.labels[GPU_MODEL_LABEL] in job.gpu_models
        return suits and all(free[where.name][name] >= amount for name, amount in requests(job).items())

    placed_on, expected = [], []
    for job in jobs:
        placed_on.append(draw.choice([each.name for each in nodes if could_start(job, each)] or [None]))
        for name, amount in requests(job).items() if placed_on[-1] else ():
            free[placed_on[-1]][name] -= amount
        counts = [sum(free[n.name][GPU] for n in nodes if not could_start(j, n)) for j in jobs if j.gpus]
        expected.append(sum(counts) / len(counts))
    assert [point.gpus_stranded for point in packing_curve(nodes, jobs, placed_on)[1:]] == pytest.approx(expected)
