import itertools
import random
from collections import Counter

import numpy as np
import pytest

from berth_core.cache.what_if import Load, with_only
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, Hold, HostPort, PodTerm, Requirement, Rules
from berth_core.placement.decision import NONE, Assumed, Source
from berth_core.placement.dry_run import DryRun, PendingJobs, Room, Victims
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.reserve import take_room_together
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.placement.soonest import StartSearch
from berth_core.plugins.sampling_strategies import RandomNodes
from tests.support.core import REAL_FILTERS, fit_on_devices, make_cache, make_node, make_shape


def pending(*shapes, key=""):
    distinct = list(dict.fromkeys(shapes))
    return PendingJobs(distinct, [distinct.index(shape) for shape in shapes], key)


def cpus(*amounts):
    return [make_shape(cpu=cpu) for cpu in amounts]


def gpus(*counts):
    return [make_shape(**{GPU_SHARE: round(1000 * each)} if each < 1 else {GPU: each}) for each in counts]


def preempt(cache, who, victims):
    cache.expect(who.shapes)
    nodes, places = cache.view(0), {key: index for index, keys in enumerate(victims) for key in keys}
    runs = Load.of(list(cache.locate(places).values()), nodes.resources)
    return DryRun(REAL_FILTERS, who, nodes).preempting(Victims(runs, np.array(list(places.values()), dtype=np.int64)))


def decide(caches, who, holders=(), assumed=()):
    """Return the whole assignments, each as its cluster and its nodes, and whether there is room."""
    dice, sources = np.random.default_rng(0), []
    for cache in caches:
        options = SamplingOptions(RandomNodes({}), 1, details=True, every_node=True, held_rows=cache.held_rows(holders))
        demands = [Demand(shape, 1) for shape in who.shapes]
        sample = take_sample(REAL_FILTERS, demands, cache.view(0, set(holders)), options, dice)
        sources.append(Source(sample, range(len(demands)), assumed))
    choices, found = decide_together(Pipeline(), who, sources, 3, dice), []
    for column in choices.candidates.T:
        if (column != NONE).any():
            (source,) = set(choices.sources[column].tolist())
            assert NONE not in column
            found.append((sources[source].sample.cluster, [choices.nodes[node] for node in column]))
    return found, bool(choices.passed.all())


def test_the_host_whose_last_victim_comes_first_is_chosen_and_one_with_room_wins():
    cache = make_cache([make_node("h1", cpu=8), make_node("h2", cpu=8)])
    cache.add(["r1", "r2", "r3", "r4"], ["h1", "h2", "h2", "h1"], cpus(4, 4, 4, 4))
    assert preempt(cache, pending(*cpus(4)), [["r4"], ["r3"]]) == Room(["h1"], [0])
    assert preempt(cache, pending(*cpus(8)), [["r4"], ["r3"]]) == Room()
    assert preempt(cache, pending(*cpus(8)), [["r4"], ["r3"], ["r2"], ["r1"]]) == Room(["h2"], [1, 2])
    cache.remove(["r2"])
    assert preempt(cache, pending(*cpus(4)), [["r4"]]) == Room(["h2"])


def test_a_victim_may_be_needed_for_its_port_and_not_its_room():
    cache, web = make_cache([make_node("n", cpu=8)]), make_shape(Rules("main", host_ports=(HostPort(80),)), cpu=1)
    cache.add(["big", "web"], ["n", "n"], [make_shape(cpu=6), web])
    assert preempt(cache, pending(web), [["big"], ["web"]]) == Room(["n"], [1])


def test_victims_are_on_one_device_since_two_halves_are_not_a_gpu():
    cache, order = make_cache([make_node("n", **{GPU: 2})]), [[key] for key in "acbde"]
    cache.add(list("abcde"), ["n"] * 5, gpus(0.5, 0.5, 0.5, 0.2, 0.3), 0, [0, 0, 1, 1, 1])
    assert preempt(cache, pending(*gpus(1)), order[:2]) == preempt(cache, pending(*gpus(0.6)), order[:2]) == Room()
    assert preempt(cache, pending(*gpus(1)), order) == Room(["n"], [0, 2])
    assert preempt(cache, pending(*gpus(0.5)), order) == Room(["n"], [0])
    assert preempt(cache, pending(*gpus(0.5)), [["d"], ["c"]]) == Room(["n"], [1])


def test_soonest_picks_the_node_that_lacks_least_of_those_that_are_large_enough():
    cache = make_cache([make_node("small", cpu=7), make_node("busy", cpu=8), make_node("near", cpu=8)])
    cache.add(["a", "b"], ["busy", "near"], cpus(6, 2))
    nodes = cache.view(0)
    emptied = with_only(nodes, Load.of([], nodes.resources))
    assert StartSearch(REAL_FILTERS, pending(*cpus(8)), nodes).soonest(emptied) == Room(["near"], shortfall=0.25)
    assert StartSearch(REAL_FILTERS, pending(*cpus(8)), nodes, {"near"}).soonest(emptied) == Room(
        ["busy"], shortfall=0.75
    )
    assert StartSearch(REAL_FILTERS, pending(*cpus(9)), nodes).soonest(emptied) == Room()


def test_each_candidate_of_a_gang_is_in_one_cluster_and_one_domain():
    def cluster(name, *racks):
        return make_cache([make_node(f"{r}{i}", {"rack": r} if r else {}, cpu=4) for i, r in enumerate(racks)], name)

    caches = [cluster("east", "a", "b", "b", "", ""), cluster("west", "a", "c")]
    found, _ = decide(caches, pending(*cpus(4, 4), key="rack"))
    assert [(name, sorted(nodes)) for name, nodes in found] == [("east", ["b1", "b2"])]
    assert decide(caches, pending(*cpus(4) * 6)) == ([], False)


def test_a_holder_gets_its_held_node_first_and_an_assumption_is_not_a_lack_of_room():
    cache, (shape,) = make_cache([make_node("tight", cpu=4), make_node("roomy", cpu=64)]), cpus(4)
    cache.set_holds([Hold(7, 7, "tight", shape)])
    assert decide([cache], pending(shape), holders=[7])[0][0] == ("east", ["tight"])
    everything = Assumed(["roomy"], cpus(64), np.array([0]))
    assert decide([cache], pending(shape), assumed=[everything]) == ([], True)


def test_members_follow_a_later_rank_and_keep_apart_from_each_other():
    def term(key, role):
        return (PodTerm(key, (Requirement("role", "In", (role,)),)),)

    worker = Rules(
        "main",
        labels=(("role", "worker"),),
        pod_affinity=term("zone", "chief"),
        pod_anti_affinity=term("host", "worker"),
    )
    shapes = [*[make_shape(worker, cpu=1)] * 2, make_shape(Rules("main", labels=(("role", "chief"),)), cpu=1)]
    cache = make_cache([make_node(name, {"host": name, "zone": name[0]}, cpu=8) for name in ("x1", "y1", "y2", "z1")])
    ((_, nodes),), _ = decide([cache], pending(*shapes))
    assert sorted(nodes[:2]) == ["y1", "y2"]
    assert take_room_together(cache, REAL_FILTERS, list("abc"), nodes, shapes, 0) == {}


class World:
    """A small random cluster and gang, with an answer by brute force."""

    def __init__(self, seed):
        dice = random.Random(seed)
        self.racks = {f"n{i}": dice.choice("ab") for i in range(4)}
        self.room = {name: np.array([dice.randint(4, 10), dice.randint(4, 10)]) for name in self.racks}
        self.cache = make_cache(
            make_node(name, {"rack": self.racks[name]}, cpu=int(cpu), memory=int(memory))
            for name, (cpu, memory) in self.room.items()
        )
        self.runs = {}
        for index in range(dice.randint(0, 14)):
            name, size = dice.choice(list(self.room)), (dice.randint(1, 4), dice.randint(1, 4))
            if (self.room[name] >= size).all():
                self.room[name] -= size
                self.runs[f"r{index}"] = name, size
                self.cache.add([f"r{index}"], [name], [make_shape(cpu=size[0], memory=size[1])])
        if dice.random() < 0.5:
            self.cache.set_holds([Hold(9, 9, "n0", make_shape(cpu=2))])
            self.room["n0"] -= (2, 0)
        keys = list(self.runs)
        self.victims = [keys[:2], *([key] for key in keys[2:])]
        dice.shuffle(self.victims)
        kinds = [(dice.randint(1, 5), dice.randint(1, 5)) for _ in range(3)]
        self.sizes = [dice.choice(kinds) for _ in range(dice.randint(1, 4))]
        shapes = [make_shape(cpu=cpu, memory=memory) for cpu, memory in self.sizes]
        self.seeker = pending(*shapes, key=dice.choice(["", "rack"]))

    def holds(self, nodes, stopped=()):
        room = {name: self.room[name].tolist() for name in nodes}
        freed = [self.runs[key] for victim in stopped for key in self.victims[victim]]
        for sign, pods in ((1, freed), (-1, zip(nodes, self.sizes, strict=True))):
            for name, size in pods:
                if name in room:
                    room[name] = [left + sign * amount for left, amount in zip(room[name], size, strict=True)]
        together = not self.seeker.topology_key or len({self.racks[name] for name in nodes}) == 1
        return together and min(map(min, room.values())) >= 0

    def fits(self, stopped=()):
        return any(self.holds(nodes, stopped) for nodes in itertools.product(self.room, repeat=len(self.sizes)))


class SharedWorld(World):
    """Likewise with shares of GPUs, where the answer tries every device."""

    def __init__(self, seed):
        dice, self.runs = random.Random(seed), {}
        self.room = {f"n{i}": dice.randint(1, 3) for i in range(2)}
        self.cache = make_cache(make_node(name, **{GPU: count}) for name, count in self.room.items())
        for name, slot in [(name, slot) for name, count in self.room.items() for slot in range(count)]:
            for count in dice.choice([[], [1], [0.5, 0.5], [0.2, 0.7], [0.3, 0.2, 0.3], [0.6]]):
                self.runs[key := f"r{len(self.runs)}"] = name, slot, round(1000 * count)
                self.cache.add([key], [name], gpus(count), 0, [slot if count < 1 else NO_SLOT])
        self.held = gpus(*dice.choice([[], [], [1], [0.4]]))
        self.cache.set_holds(Hold(9, 9, "n0", shape) for shape in self.held)
        self.victims = [[key] for key in self.runs if dice.random() < 0.85]
        dice.shuffle(self.victims)
        self.sizes = gpus(*dice.choice([[1], [2], [0.4], [0.8], [0.5, 0.5], [1, 0.6]]))
        self.seeker = pending(*self.sizes)

    def holds(self, nodes, stopped=()):
        used, gone = {name: Counter() for name in self.room}, {self.victims[victim][0] for victim in stopped}
        for key, (name, slot, part) in self.runs.items():
            used[name][slot] += part * (key not in gone)
        pods = [*zip(nodes, self.sizes, strict=True), *(("n0", shape) for shape in self.held)]
        return all(
            fit_on_devices([shape for at, shape in pods if at == name], used[name].values(), self.room[name])
            for name in nodes
        )


@pytest.mark.parametrize("seeds", range(0, 400, 100))
def test_a_gang_gets_an_assignment_exactly_when_one_exists(seeds):
    for world in map(World, range(seeds, seeds + 100)):
        found, has_room = decide([world.cache], world.seeker)
        assert bool(found) == has_room == world.fits()
        assert all(world.holds(nodes) for _, nodes in found)


@pytest.mark.parametrize(("kind", "seeds"), [*((World, first) for first in range(0, 400, 100)), (SharedWorld, 0)])
def test_victims_make_room_and_none_is_named_in_vain_or_out_of_turn(kind, seeds):
    for world in map(kind, range(seeds, seeds + 100)):
        nodes, victims, *_ = preempt(world.cache, world.seeker, world.victims)
        assert bool(nodes) == world.fits(range(len(world.victims)))
        assert world.holds(nodes, victims) if nodes else not victims
        assert not any(world.fits(set(victims) - {spared}) for spared in victims)
        assert not (victims and world.fits(range(max(victims))))
