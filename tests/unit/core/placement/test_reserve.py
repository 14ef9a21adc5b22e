import random
from collections import Counter

import pytest

from berth_core.model import HostPort, Rules
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.reserve import take_room
from berth_core.plugins.host_ports import NodePorts
from berth_core.plugins.pool_and_abilities import NodePool
from tests.support.core import make_cache, make_node, make_shape

CHECKS = Pipeline(filters=[NodePool({}), NodePorts({})])


def test_a_conflict_says_why_and_takes_nothing():
    cache = make_cache([make_node("n", cpu=4)])
    shapes = [make_shape(cpu=3), make_shape(cpu=2), make_shape(cpu=1), make_shape(cpu=1), make_shape(cpu=2**63 - 1)]
    conflicts = take_room(cache, CHECKS, list("abcde"), ["n", "n", "n", "other", "n"], shapes, 0)
    assert conflicts == {
        1: "the node has too little CPU free",
        3: "the node is gone",
        4: "the node has too little CPU free",
    }
    assert cache.view(0).free[0].tolist() == [0]


@pytest.mark.parametrize("seed", range(30))
def test_reserving_in_bulk_equals_reserving_one_by_one_while_nodes_and_runs_come_and_go(seed):
    dice = random.Random(seed)
    rules = [Rules("main"), Rules("main"), Rules("main", host_ports=(HostPort(80),)), Rules("other")]
    cache, capacity, held = make_cache([]), {}, {}

    def used():
        totals = Counter()
        for node, shape in held.values():
            totals[node] += dict(shape.requests)["cpu"]
        return totals

    for step in range(25):
        name = dice.choice("abcde")
        if dice.random() < 0.2:
            capacity.pop(name, None)
            cache.remove_nodes([name])
        else:
            capacity[name] = dice.randint(4, 12)
            cache.set_nodes([make_node(name, cpu=capacity[name])])
        ended = dice.sample(sorted(held), len(held) // 3)
        cache.remove(ended)
        held = {key: run for key, run in held.items() if key not in ended}

        runs = {
            f"{step}-{i}": (dice.choice("abcde"), make_shape(dice.choice(rules), cpu=dice.randint(1, 4)))
            for i in range(6)
        }
        expected = set()
        for index, (key, (node, shape)) in enumerate(runs.items()):
            clash = shape.rules.host_ports and any(n == node and s.rules.host_ports for n, s in held.values())
            if (
                clash
                or shape.rules.pool != "main"
                or used()[node] + dict(shape.requests)["cpu"] > capacity.get(node, 0)
            ):
                expected.add(index)
            else:
                held[key] = node, shape
        assert take_room(cache, CHECKS, list(runs), *zip(*runs.values(), strict=True), step).keys() == expected
        view = cache.view(step)
        free = dict(zip((node.name for node in view.catalog.nodes), view.free[0].tolist(), strict=True))
        assert free == {node: has - used()[node] for node, has in capacity.items()}


def test_an_unused_node_is_idle_from_when_it_was_first_seen():
    cache = make_cache([make_node("old"), make_node("used")])
    cache.view(100)
    take_room(cache, CHECKS, ["run"], ["used"], [make_shape()], 130)
    cache.set_nodes([make_node("new")])
    cache.view(150)
    assert cache.view(160).idle_seconds.tolist() == [60, 30, 10]
