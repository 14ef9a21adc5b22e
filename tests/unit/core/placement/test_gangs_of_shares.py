import itertools
import random

import numpy as np
import pytest

from berth_core.framework.fit import request_matrix
from berth_core.framework.gpu_shares import settle, with_slots
from berth_core.model import GPU, GPU_SHARE, Shape
from berth_core.placement.batch_gangs import Gang, GangNeed, decide_with_gangs
from berth_core.placement.decision import NONE, Source
from berth_core.placement.gang_packing import Space, assignments, is_valid_assignment
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.reserve import take_room_together
from tests.support.core import REAL_FILTERS, make_cache, sample_all
from tests.support.devices import accepts, free_on_devices, gpu_node, gpu_shape

RESOURCES = with_slots([GPU], 3)
SIZES = [200, 300, 400, 500, 700, 1000]


def space_of(nodes, sizes):
    """A node is what is free on each of its devices, and a member its thousandths."""
    kinds = sorted(set(sizes))
    shapes = [Shape(((GPU, 1) if size == 1000 else (GPU_SHARE, size),)) for size in kinds]
    free = np.array([[node.count(1000), 0, *node, *[1000] * (3 - len(node))] for node in nodes]).T
    members, eligible = np.array(list(map(kinds.index, sizes))), np.ones((len(kinds), len(nodes)), dtype=bool)
    requests, domains = request_matrix(shapes, RESOURCES)[0], np.zeros(len(nodes), dtype=np.int64)
    return Space(members, requests, eligible, settle(RESOURCES, free.copy()), [], domains, RESOURCES)


def is_accepted(nodes, sizes, rows):
    placed = list(zip(rows, sizes, strict=True))
    return all(accepts(node, [size for at, size in placed if at == row]) for row, node in enumerate(nodes))


def pack(space):
    return next(assignments(space, lambda columns, _: np.zeros((len(space.eligible), len(columns)))), None)


@pytest.mark.parametrize(("sizes", "fits"), [([400, 300, 200], True), ([300, 400, 200], False)])
def test_shares_are_judged_in_the_order_of_their_ranks(sizes, fits):
    assert (pack(space_of([[500, 400]], sizes)) is not None) == fits


def test_a_gang_gets_an_assignment_just_if_there_is_one_that_the_agent_accepts():
    dice, placed = random.Random(0), 0
    for _ in range(150):
        nodes = [dice.choices([0, 300, 400, 500, 700, 1000], k=dice.randint(1, 3)) for _ in range(dice.randint(1, 3))]
        sizes = dice.choices(SIZES, k=dice.randint(2, 5))
        space, every = space_of(nodes, sizes), list(itertools.product(range(len(nodes)), repeat=len(sizes)))
        rows = pack(space)
        assert (rows is not None) == any(is_accepted(nodes, sizes, each) for each in every), (nodes, sizes)
        assert rows is None or is_accepted(nodes, sizes, rows)
        some = dice.choice(every)
        assert is_valid_assignment(space, np.array(some)) == is_accepted(nodes, sizes, some)
        placed += rows is not None
    assert 30 < placed < 120


@pytest.mark.parametrize("seed", range(20))
def test_the_agent_accepts_every_gang_of_a_batch_and_no_device_is_overfilled(seed):
    dice, shapes = random.Random(seed), list(map(gpu_shape, SIZES))
    gpus = {f"n{number}": dice.choice([1, 2, 4]) for number in range(3)}
    cache = make_cache([gpu_node(name, count) for name, count in gpus.items()])
    for batch in range(3):
        cache.expect(shapes)
        needs = [GangNeed(tuple(dice.choices(range(len(SIZES)), k=dice.randint(2, 4)))) for _ in range(3)]
        jobs = [shape for need in needs for shape in need.members]
        gangs = list(map(Gang, itertools.accumulate((len(need.members) for need in needs), initial=0), needs))
        sources = [Source(sample_all(cache, REAL_FILTERS, shapes), range(len(shapes)))]
        found = decide_with_gangs(Pipeline(), shapes, jobs, gangs, sources, 1, np.random.default_rng(seed))
        for gang in gangs:
            if NONE not in (nodes := found.candidates[gang.places, 0].tolist()):
                keys = [f"{batch}/{gang.start}/{rank}" for rank in range(len(nodes))]
                names, asked = [found.nodes[node] for node in nodes], [shapes[shape] for shape in gang.need.members]
                assert take_room_together(cache, REAL_FILTERS, keys, names, asked, 0) == {}
        assert cache.locate_all()
        assert all(min(free_on_devices(cache, name, count)) >= 0 for name, count in gpus.items())
