import itertools
import random

import numpy as np
import pytest

from berth_core.framework.fit import request_matrix
from berth_core.framework.gpu_shares import settle, with_slots
from berth_core.model import GPU, GPU_SHARE, Shape
from berth_core.placement.gang_packing import Space, assignments, is_valid_assignment
from tests.support.devices import accepts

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
