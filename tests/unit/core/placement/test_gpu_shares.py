import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from berth_core.cache.what_if import Load, with_more, with_only, without
from berth_core.framework.fit import count_slots, fits, request_matrix
from berth_core.framework.gpu_shares import MOST_SLOTS, in_slots, plus, real_resources, remainders, take_one
from berth_core.framework.interface import RoomScore
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, Hold, Rules
from berth_core.placement.decision import Assumed, ScoreMatrix, Source
from berth_core.placement.pipeline import Pipeline, Weighted
from berth_core.placement.reserve import take_room
from berth_core.plugins.resources_fit import ResourcesFit
from berth_core.plugins.scarce_nodes import ScarceNodes
from berth_core.syntax.selectors import parse_selector
from tests.support.core import candidates, make_cache, make_node, make_shape, sample_all

PACKING = Pipeline(room_scorers=[Weighted(ResourcesFit({"scoringMode": "MostAllocated"}), 1)])


def share(thousandths, **more):
    return make_shape(**{GPU_SHARE: thousandths}, **more)


def whole(count, **more):
    return make_shape(**{GPU: count}, **more)


def gpu_node(name, gpus, **more):
    return make_node(name, **({GPU: gpus} if gpus else {}), **more)


def reserve(cache, node, **shapes):
    """Return each run's slot, or None for a conflict."""
    conflicts = take_room(cache, Pipeline(), list(shapes), [node] * len(shapes), list(shapes.values()), 0)
    return [None if index in conflicts else cache.slot_of(key) for index, key in enumerate(shapes)]


class Devices:
    """Hands out real devices as a connector does, and fails on any that is overfilled or wrongly shared."""

    def __init__(self, gpus, cpus):
        self.runs = [{} for _ in range(gpus)]  # On each device: thousandths by key.
        self.cpus, self.cpu_used, self.slots = cpus, {}, {}

    def has_room(self, shape):
        asked = defaultdict(int, shape.requests)
        return (
            sum(self.cpu_used.values()) + asked["cpu"] <= self.cpus
            and self.runs.count({}) >= asked[GPU]
            and (not asked[GPU_SHARE] or any(sum(on.values()) + asked[GPU_SHARE] <= 1000 for on in self.runs))
        )

    def start(self, key, shape, slot):
        asked = defaultdict(int, shape.requests)
        assert self.has_room(shape)
        assert (slot != NO_SLOT) == bool(asked[GPU_SHARE])
        self.cpu_used[key] = asked["cpu"]
        for _ in range(asked[GPU]):
            self.runs[self.runs.index({})][key] = 1000
        if part := asked[GPU_SHARE]:
            tightest = max(used for on in self.runs if (used := sum(on.values())) + part <= 1000)
            joined = [on for on in self.runs if any(self.slots.get(other) == slot for other in on)]
            device = joined[0] if joined else self.runs[self.runs.index({})]
            assert sum(device.values()) == tightest
            device[key], self.slots[key] = part, slot

    def end(self, key):
        for each in (*self.runs, self.cpu_used, self.slots):
            each.pop(key, None)


@pytest.mark.parametrize("seed", range(12))
def test_decision_and_agents_agree_with_real_devices_as_runs_come_and_go(seed):
    dice = random.Random(seed)
    fleet = {f"{cluster}{n}": Devices(dice.choice([0, 1, 2, 8, 20]), 60) for cluster in "ew" for n in range(3)}
    nodes = {name: gpu_node(name, len(each.runs), cpu=60) for name, each in fleet.items()}
    caches = {cluster: make_cache([nodes[name] for name in nodes if name[0] == cluster], cluster) for cluster in "ew"}
    shapes = [share(dice.randint(1, 999), cpu=dice.randint(0, 2)) for _ in range(5)]
    shapes = list(dict.fromkeys([*shapes, share(500), whole(1, cpu=1), whole(2), make_shape(cpu=3)]))
    live, refused = {}, 0
    for batch in range(8):
        for cache in caches.values():
            cache.expect(shapes)
        samples = [sample_all(cache, PACKING, shapes) for cache in caches.values()]
        chosen, assumed = [], []
        for _ in range(2):  # The second batch is decided before the first is reserved.
            jobs = [dice.randrange(len(shapes)) for _ in range(dice.randint(1, 40))]
            found = [row[0][0] if row else "" for row in candidates(samples, shapes, jobs, assumed=assumed, seed=seed)]
            chosen += zip(found, jobs, strict=True)
            assumed = [Assumed(found, shapes, np.array(jobs))]
        runs = [(f"{batch}-{index}", name, shapes[job]) for index, (name, job) in enumerate(chosen)]
        for cluster, cache in caches.items():
            if own := [run for run in runs if run[1].startswith(cluster)]:
                assert take_room(cache, Pipeline(), *zip(*own, strict=True), 0) == {}
        for key, name, shape in runs:
            if name:
                caches[name[0]].rename([(key, f"uid-{key}")])
                fleet[name].start(f"uid-{key}", shape, caches[name[0]].slot_of(f"uid-{key}"))
                live[f"uid-{key}"] = name, shape
            else:
                refused += 1
                assert not any(each.has_room(shape) for each in fleet.values())
        for key in dice.sample(list(live), len(live) // 5):
            name, _ = live.pop(key)
            fleet[name].end(key)
            caches[name[0]].remove([key])
        if batch % 3 == 2:  # An agent restarts, and hears of its runs before its nodes.
            own = [(key, name, shape) for key, (name, shape) in live.items() if name[0] == "e"]
            slots = [fleet[name].slots.get(key, NO_SLOT) for key, name, _ in own]
            caches["e"] = make_cache([], "e")
            caches["e"].add(*([run[field] for run in own] for field in range(3)), slots=slots)
            caches["e"].set_nodes(node for name, node in nodes.items() if name[0] == "e")
    assert refused
    assert live


@pytest.mark.parametrize("seed", range(6))
def test_the_agent_refuses_a_run_only_if_no_device_has_room(seed):
    dice, devices, cache = random.Random(seed), Devices(12, 40), make_cache([gpu_node("n", 12, cpu=40)])
    for batch in range(12):
        asks = [share(dice.randint(1, 999), cpu=1) if dice.random() < 0.8 else whole(1) for _ in range(9)]
        shapes = {f"{batch}-{index}": shape for index, shape in enumerate(asks)}
        for (key, shape), slot in zip(shapes.items(), reserve(cache, "n", **shapes), strict=True):
            assert (slot is not None) == devices.has_room(shape)
            if slot is not None:
                devices.start(key, shape, slot)
        for key in dice.sample(list(devices.cpu_used), 3):
            devices.end(key)
            cache.remove([key])


def test_a_cluster_has_the_rows_only_once_it_meets_a_share_and_only_as_many_as_it_needs():
    cache = make_cache([gpu_node("big", 64), gpu_node("small", 1)])
    reserve(cache, "big", a=whole(1))
    plain = cache.view(0).resources
    assert GPU_SHARE not in plain
    reserve(cache, "big", b=share(600))
    assert real_resources(cache.view(0).resources) == plain
    assert len(cache.view(0).resources) < len(plain) + 10
    assert reserve(cache, "big", **{f"r{n}": share(600) for n in range(63)}) == [*range(1, 63), None]


def test_shares_past_the_most_slots_of_a_node_have_a_device_each():
    cache, count = make_cache([gpu_node("n", MOST_SLOTS + 2, pods=2000)]), MOST_SLOTS
    cache.add([f"r{n}" for n in range(count)], ["n"] * count, [share(999)] * count, slots=list(range(count)))
    assert reserve(cache, "n", a=share(100), b=share(100), c=share(100)) == [count, count + 1, None]
    cache.remove(["a"])
    assert reserve(cache, "n", d=whole(1), e=whole(1)) == [NO_SLOT, None]


def test_a_held_gang_of_shares_keeps_only_the_devices_that_it_needs_on_a_large_node():
    cache = make_cache([gpu_node("n", 16)])
    cache.set_holds([Hold(job_id, 100, "n", share(500)) for job_id in range(28)])
    assert reserve(cache, "n", a=whole(2), b=share(100)) == [NO_SLOT, None]


@pytest.mark.parametrize("seed", range(8))
def test_on_a_large_node_no_device_is_overfilled_and_a_holder_keeps_its_room(seed):
    dice, cache, live = random.Random(seed), make_cache([gpu_node("n", 16)]), {}
    held = {f"h{n}": share(700) for n in range(dice.randint(5, 12))}
    cache.set_holds([Hold(n, 100, "n", shape, lends=seed % 2 == 0) for n, shape in enumerate(held.values())])

    def check_devices():
        loads = Counter()
        for key, shape in live.items():
            part = dict(shape.requests).get(GPU_SHARE)
            loads[cache.slot_of(key) if part else key] += part or 1000
        assert NO_SLOT not in loads
        assert len(loads) <= 16
        assert max(loads.values()) <= 1000

    for batch in range(15):
        shapes = {f"{batch}-{n}": share(dice.randint(200, 999)) if dice.random() < 0.8 else whole(1) for n in range(3)}
        slots = reserve(cache, "n", **shapes)
        live.update(pair for pair, slot in zip(shapes.items(), slots, strict=True) if slot is not None)
        check_devices()
        cache.remove([gone := dice.choice(list(live))])
        del live[gone]
    holders = set(range(len(held)))
    assert take_room(cache, Pipeline(), list(held), ["n"] * len(held), list(held.values()), 0, holders) == {}
    live.update(held)
    check_devices()


def test_a_node_that_loses_a_gpu_takes_no_share_until_its_runs_fit_again():
    cache = make_cache([gpu_node("n", 2)])
    assert reserve(cache, "n", a=share(600), b=share(600)) == [0, 1]
    cache.set_nodes([gpu_node("n", 1)])
    assert reserve(cache, "n", c=share(100)) == [None]
    cache.remove(["a"])
    assert reserve(cache, "n", c=share(100), d=share(400), e=whole(1)) == [1, None, None]


def test_a_share_whose_slot_is_not_known_has_its_device_to_itself():
    cache = make_cache([gpu_node("n", 1)])
    cache.add(["found"], ["n"], [share(100)], slots=[NO_SLOT])
    assert reserve(cache, "n", a=share(100)) == [None]
    cache.remove(["found"])
    assert reserve(cache, "n", a=whole(1)) == [NO_SLOT]


def test_what_if_views_free_a_device_only_with_its_last_share():
    cache = make_cache([gpu_node("n", 2)])
    reserve(cache, "n", a=share(600), b=share(300), c=share(500))
    nodes = cache.view(0)

    def room(view):
        return [view.free[view.resources.index(name), 0] for name in (GPU, GPU_SHARE)]

    def load(keys):
        return Load.of(list(cache.locate(keys).values()), nodes.resources)

    assert [room(without(nodes, load(keys))) for keys in ("a", "ac", "ab")] == [[0, 700], [1, 1000], [1, 1000]]
    assert room(with_only(nodes, load("bc"))) == [0, 700]
    assert room(with_more(nodes, Load.of([(0, share(450))], nodes.resources))) == [0, 100]


@pytest.mark.parametrize("blocks", [1, 2])
def test_the_count_of_copies_is_how_many_can_be_taken_and_giving_back_undoes_it(blocks):
    dice, cache = random.Random(blocks), make_cache([gpu_node("n", 4)])
    reserve(cache, "n", a=share(650), b=share(900), c=whole(1))
    nodes = cache.view(0)
    for shape in [whole(1), *(share(dice.randint(30, 999)) for _ in range(10))]:
        asked = np.tile(request_matrix([shape], nodes.resources)[0], (blocks, 1))
        room, slots = np.tile(nodes.free, (blocks, 1)), []
        counted = count_slots(asked, room, resources=nodes.resources).item()
        while fits(asked, room).item():
            slots.append(take_one(nodes.resources, room[:, 0], asked[:, 0]))
        assert counted == len(slots) > 0
        taken = in_slots(nodes.resources, np.tile(asked, counted), slots).sum(axis=1, keepdims=True)
        assert (plus(nodes.resources, room, taken) == np.tile(nodes.free, (blocks, 1))).all()


def test_one_batch_spans_clusters_with_and_without_the_rows():
    sharing, other = make_cache([gpu_node("s", 1)]), make_cache([gpu_node("o", 1, fpga=1)], "west")
    shapes = [share(500), whole(1)]
    sharing.expect(shapes)
    samples = [sample_all(cache, PACKING, shapes) for cache in (other, sharing)]
    found = candidates(samples, shapes, [0, 1, 0, 0, 1])
    assert [row[0][0] if row else None for row in found] == ["s", "o", "s", None, None]


def test_decision_takes_back_shares_and_counts_its_headroom_by_device():
    cache, shapes = make_cache([gpu_node("n", 3)]), [share(600), share(300)]
    cache.expect(shapes)
    sample = sample_all(cache, PACKING, shapes)
    matrix = ScoreMatrix(Pipeline(), shapes, [Source(sample, [0, 1])], np.random.default_rng(0))
    matrix.choose([0, 1, 0], None)
    matrix.move(0, 0, -1)
    left = matrix.as_left(0, sample)
    assert sorted(remainders(left.resources, left.free)[:, 0]) == [0, 0, 100]
    assert matrix.headroom(np.array([1]), np.array([0])) == 8


def test_resources_fit_scores_a_share_as_its_part_of_a_gpu():
    cache = make_cache([gpu_node("n", 2)])
    reserve(cache, "n", a=share(500))
    # A quarter of the GPUs is in use, and no CPU or memory.
    assert candidates([sample_all(cache, PACKING, [share(250)])], [share(250)], [0]) == [[("n", 8)]]


class Spy(RoomScore):
    seen = None

    def score_room(self, resources, requests, capacity, free):
        self.seen = self.seen or (resources, requests.copy(), capacity.copy(), free.copy())
        return np.zeros((requests.shape[1], free.shape[1]))


def test_a_room_score_from_elsewhere_gets_integers_in_which_a_share_fits_and_no_slots():
    cache, spy = make_cache([gpu_node("n", 1)]), Spy({})
    reserve(cache, "n", a=share(600))
    sample = sample_all(cache, Pipeline(room_scorers=[Weighted(spy, 1)]), [share(250)])
    assert candidates([sample], [share(250)], [0]) == [[("n", 0)]]
    resources, *amounts = spy.seen
    assert resources == ("cpu", "memory", "pods", GPU, GPU_SHARE)
    assert {each.dtype for each in amounts} == {np.dtype(np.int64)}
    assert [each[3:, 0].tolist() for each in amounts] == [[0, 250], [1, 1000], [0, 400]]


def test_shares_that_select_a_model_of_gpu_keep_other_shares_off_it_as_whole_gpus_would():
    nodes = make_cache([gpu_node("a", 8, labels={"model": "A"}), gpu_node("b", 8, labels={"model": "B"})]).view(0)
    choosy = Rules("main", node_selector=parse_selector("model=A"))
    by_shares, by_whole = ScarceNodes({}), ScarceNodes({})
    by_shares.see_batch([share(250, rules=choosy), whole(1)], [4, 1])
    by_whole.see_batch([whole(1, rules=choosy), whole(1)], [1, 1])
    scores = by_shares.score(share(500), nodes)
    assert scores[0] < scores[1]
    assert scores.tolist() == by_whole.score(whole(1), nodes).tolist()
