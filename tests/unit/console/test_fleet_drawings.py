"""The states of the fleet's map, its compact form, and the plot of hours."""

import random
import re

import pytest

from berth_api.v1.fleet_pb2 import Cluster, Node
from berth_console.pages.fleet.node_map import STATES, cell_of, strokes
from berth_console.pages.sharing.hours import plot
from berth_core.model import GPU, GPU_SHARE


def node(cpu=0, gpus=0, share=0, **fields):
    free = {"cpu": 1000 - cpu, GPU: 2 - gpus, GPU_SHARE: share}
    return Node(capacity={"cpu": 1000, GPU: 2}, used={"cpu": cpu, GPU: gpus}, free=free, **fields)


@pytest.mark.parametrize(
    ("described", "cluster", "states"),
    [
        (node(cpu=10), {}, "free free free"),
        (node(gpus=1), {}, "partial full free"),
        (node(gpus=2), {}, "full full full"),
        (node(gpus=2, share=500), {}, "partial full full"),
        (node(cpu=990, gpus=1, stranded_gpus=1), {}, "stranded full stranded"),
        (node(gpus=1, room_held=True), {}, "held full held"),
        (node(gpus=1, cordoned=True), {}, "cordoned full cordoned"),
        (node(), {"cordoned": True}, "cordoned cordoned cordoned"),
        (node(gpus=1, cordoned=True, problem="out of contact"), {}, "silent silent silent"),
        (node(), {"ready": False}, "silent silent silent"),
    ],
)
def test_a_node_and_each_of_its_gpus_have_one_state(described, cluster, states):
    cell = cell_of(described, Cluster(**{"ready": True} | cluster))
    assert [cell.state, *cell.gpus] == states.split()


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
