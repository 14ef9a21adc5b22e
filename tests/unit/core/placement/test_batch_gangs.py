import itertools
import random

import numpy as np
import pytest

from berth_core.model import PodTerm, Requirement, Rules
from berth_core.placement.batch_gangs import Gang, GangNeed, decide_with_gangs, fits_as_sampled
from berth_core.placement.cluster_load import Load
from berth_core.placement.cluster_order import ClusterOrder
from berth_core.placement.decision import NONE, Source
from berth_core.placement.gang_reserve import take_room_for_batch
from berth_core.placement.pipeline import Pipeline
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape, sample_all

SHAPES = [make_shape(cpu=cpu) for cpu in (1, 2, 3)]
DICE = np.random.default_rng(0)


def sources_of(clusters, shapes):
    caches = [make_cache(nodes, f"c{number}") for number, nodes in enumerate(clusters)]
    return [Source(sample_all(cache, REAL_FILTERS, shapes), range(len(shapes))) for cache in caches]


def decide(sources, shapes, units, **options):
    """A unit is a single job's shape or a GangNeed. Return the columns of node names that each one gets."""
    jobs, gangs, places = [], [], []
    for unit in units:
        is_gang = isinstance(unit, GangNeed)
        gangs += [Gang(len(jobs), unit)] * is_gang
        places.append(gangs[-1].places if is_gang else slice(len(jobs), len(jobs) + 1))
        jobs += unit.members if is_gang else [unit]
    choices = decide_with_gangs(Pipeline(), shapes, jobs, gangs, sources, 3, DICE, **options)
    columns = [[column for column in choices.candidates[each].T.tolist() if max(column) != NONE] for each in places]
    assert all(NONE not in column for own in columns for column in own)
    return [[[choices.nodes[node] for node in column] for column in own] for own in columns]


def is_valid(need, names, free):
    """A node's name is its cluster, its rack and its number."""
    asked = [(name, shape + 1) for name, shape in zip(names, need.members, strict=True)]
    return in_one_domain(need, names) and all(sum(n for at, n in asked if at == name) <= free[name] for name in names)


def in_one_domain(need, names):
    return len({name[: 2 if need.topology_key else 1] for name in names}) == 1


@pytest.mark.parametrize("seed", range(60))
def test_each_gang_is_placed_whole_just_if_the_room_that_higher_ranks_leave_holds_it(seed):
    dice = random.Random(seed)
    free = {f"{cluster}{dice.choice('xy')}{n}": dice.randint(0, 5) for cluster in "ab" for n in range(3)}
    clusters = [[make_node(n, {"rack": n[1]}, cpu=cpu) for n, cpu in free.items() if n[0] == each] for each in "ab"]
    needs = [GangNeed(tuple(dice.choices(range(3), k=dice.randint(1, 3))), dice.choice(["", "rack"])) for _ in "123"]
    units = dice.choices([0, 1, *needs, *needs], k=8)
    sources = sources_of(clusters, SHAPES)

    def fits(need):
        return any(is_valid(need, names, free) for names in itertools.product(free, repeat=len(need.members)))

    assert [fits_as_sampled(Pipeline(), SHAPES, need, sources, DICE) for need in needs] == list(map(fits, needs))
    for unit, columns in zip(units, decide(sources, SHAPES, units), strict=True):
        need = unit if isinstance(unit, GangNeed) else GangNeed((unit,))
        assert bool(columns) == fits(need)
        assert all(in_one_domain(need, names) for names in columns)
        if columns:
            assert is_valid(need, columns[0], free)
            for name, shape in zip(columns[0], need.members, strict=True):
                free[name] -= shape + 1


def test_a_rule_between_pods_holds_across_the_gangs_and_single_jobs_of_a_batch():
    apart = PodTerm("host", (Requirement("app", "In", ("db",)),))
    shapes = [make_shape(Rules("main", labels=(("app", "db"),), pod_anti_affinity=(apart,)), cpu=1)]
    sources = sources_of([[make_node(name, {"host": name}, cpu=9) for name in "abcdef"]], shapes)
    pair = GangNeed((0, 0))
    found = decide(sources, shapes, [0, pair, pair, pair, 0, 0])
    assert list(map(bool, found)) == [True, True, True, False, True, False]
    assert sorted(name for columns in found if columns for name in columns[0]) == list("abcdef")


def test_gangs_keep_within_a_stated_capacity_and_use_a_slow_cluster_last():
    sources = sources_of([[make_node("slow", cpu=99)], [make_node("capped", cpu=99)]], SHAPES)
    order = ClusterOrder([None, Load("c1", {"cpu": 5}, 0, capped=True)], [False] * 3)
    found = decide(sources, SHAPES, [GangNeed((0, 0))] * 3, order=order, slow={"c0"})
    assert [columns[0] for columns in found] == [["capped"] * 2, ["capped"] * 2, ["slow"] * 2]


def test_a_gang_in_conflict_takes_nothing_and_keeps_no_later_run_out():
    cache = make_cache([make_node("a", cpu=2), make_node("b", cpu=2)])
    nodes, gangs = ["a", "gone", "a", "b", "b"], [range(2), range(3, 5)]
    shapes = [SHAPES[1]] * 3 + [SHAPES[0]] * 2
    assert take_room_for_batch(cache, REAL_FILTERS, list("12345"), nodes, shapes, 0, set(), gangs).keys() == {0, 1}
    assert [cache.node_of(key) or None for key in "12345"] == [None, None, "a", "b", "b"]
