"""The states of the fleet's map, its compact form, and the plot of hours."""

import random
import re
from collections import Counter

import numpy as np
import pytest

from berth_agent.node_states import count_gpus, node_states
from berth_api.v1.fleet_pb2 import Gpu, Node, NodeState
from berth_console.pages.fleet.node_map import STATES, cell_of, strokes
from berth_console.pages.sharing.hours import plot
from berth_core import model
from berth_core.cache.free_room import free_room
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, PODS, Shape
from tests.support.core import make_cache


@pytest.mark.parametrize(
    ("requests", "silent", "closed", "states"),
    [
        ({CPU: 10}, False, False, "free free free"),
        ({CPU: 10, GPU: 1}, False, False, "partial full free"),
        ({CPU: 10, GPU: 2}, False, False, "full full full"),
        ({CPU: 10, GPU_SHARE: 500}, False, False, "partial partial free"),
        ({CPU: 990, GPU: 1}, False, False, "stranded full stranded"),
        ({CPU: 10, GPU: 1}, False, True, "cordoned full cordoned"),
        ({CPU: 10, GPU: 1}, True, True, "silent silent silent"),
    ],
)
def test_a_node_and_each_of_its_gpus_have_one_state_in_its_tile_and_in_the_totals(requests, silent, closed, states):
    cache = make_cache([model.Node("a", {CPU: 1000, MEMORY: 1000, GPU: 2, PODS: 100})])
    cache.add(["run"], ["a"], [Shape(tuple(sorted(requests.items())))])
    nodes = cache.actual(0)
    room = free_room(nodes, cache.resident_shapes(), cache.kept())
    found = node_states(nodes, room, np.array([silent]), np.array([closed]))
    taken = [1000] * requests.get(GPU, 0) or [requests.get(GPU_SHARE, 0)]
    gpus = [Gpu(used_thousandths=each) for each in [*taken, 0][:2]]
    used = {GPU: sum(map(bool, taken))}
    cell = cell_of(Node(state=found.item(), used=used, gpus=gpus, stranded_gpus=room.stranded.item()))
    assert [cell.state, *cell.gpus] == states.split()
    totals = Counter(dict(zip(NodeState.keys(), count_gpus(nodes, room, found), strict=True)))
    assert +totals == Counter(f"NODE_STATE_{state.upper()}" for state in cell.gpus)


@pytest.mark.parametrize("seed", range(5))
def test_strokes_mark_each_place_once_with_its_state(seed):
    states = random.Random(seed).choices(list(STATES), [20, 1, 5, 1, 1, 1, 1], k=193)
    marked = [
        (int(row) * 20 + column, state)
        for state, path in strokes(states, 20).items()
        for first, row, length in re.findall(r"M(\d+) (\d+)h(\d+)", path)
        for column in range(int(first), min(int(first) + int(length), 20))
    ]
    assert sorted(marked) == list(enumerate(states))


@pytest.mark.parametrize("seed", range(20))
def test_a_plot_loses_no_hours_and_fits_its_axis(seed):
    chance = random.Random(seed)
    hours = {f"team-{n}": [chance.random() * 10.0 ** (seed - 8) for _ in "abc"] for n in range(seed + 1)}
    drawn = plot(list("abc"), hours)
    assert len(drawn.series) == min(len(hours), 6)
    assert drawn.totals == pytest.approx([sum(day) for day in zip(*hours.values(), strict=True)])
    assert drawn.ticks[-2] < max(drawn.totals) <= drawn.ticks[-1]
    assert len(drawn.ticks) <= 6
