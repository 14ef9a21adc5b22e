"""Lending held room. The checker, `Books`, works on plain numbers and shares no code with the cache."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from berth_api.v1.attempt_pb2 import ClusterSample
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.model import GPU, GPU_SHARE, Ability, Hold
from berth_core.placement.batch_gangs import Gang, GangNeed, decide_with_gangs
from berth_core.placement.decision import NONE, Assumed, Source, decide
from berth_core.placement.diagnosis import diagnose, remedy
from berth_core.placement.dry_run import PendingJobs, Room
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.gang_reserve import take_room_for_batch
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.reserve import take_room, take_room_together
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.placement.soonest import soonest_room
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_runtime.proto_codec import read_sample, write_sample
from tests.support.core import REAL_FILTERS, fit_on_devices, make_cache, make_node, make_shape

FLEET = Fleet(["main"], "main", frozenset(Ability))
HOUR = 3600
RESOURCES = ("cpu", "gpu")


def job(cpu, seconds=0, gpu=0):
    return replace(make_shape(cpu=cpu, gpu=gpu), seconds=seconds)


def gpus(count, seconds=0, cpu=1):
    asked = {GPU_SHARE: round(1000 * count)} if count < 1 else {GPU: count}
    return replace(make_shape(cpu=cpu, **asked), seconds=seconds)


def amount(shapes, resource):
    return sum(dict(shape.requests).get(resource, 0) for shape in shapes)


def pending(shapes):
    distinct = list(dict.fromkeys(shapes))
    return PendingJobs(distinct, list(map(distinct.index, shapes)))


class Books:
    """A random cluster with runs and holders, kept both here and in a cache."""

    runs_per_node = 2

    def __init__(self, seed, holders=3):
        self.dice = dice = random.Random(seed)
        self.sizes = self.any_nodes()
        self.cache = make_cache([make_node(name, **size) for name, size in self.sizes.items()])
        self.now, self.runs, self.holds, self.keys = 0, {}, [], map(str, itertools.count())
        for _ in range(self.runs_per_node * len(self.sizes)):
            self.reserve([self.any_job(unlimited=0.1, scale=3)])
        for holder in dice.sample(range(100, 1000, 100), dice.randint(min(holders, 1), holders)):
            lends = dice.random() < 0.85
            for rank in range(dice.randint(1, 3)):
                node, shape = dice.choice(list(self.sizes)), self.any_job(most=10)
                if self.fit(
                    node, [shape, *(each.shape for each in self.holds if each.node == node)], math.inf, runs=False
                ):
                    self.holds.append(Hold(holder + rank, holder, node, shape, lends))
        self.cache.set_holds(self.holds)

    def any_nodes(self):
        dice = self.dice
        return {f"n{i}": {"cpu": dice.randint(4, 12), "gpu": dice.choice([0, 4])} for i in range(dice.randint(1, 4))}

    def any_job(self, unlimited=0.3, most=3, scale=1):
        dice = self.dice
        seconds = 0 if dice.random() < unlimited else dice.choice([1, 2, 3, 4, 6, 8]) * 900 * scale
        return job(dice.randint(1, most), seconds, dice.choice([0, 0, 0, 1, 2]))

    def fit(self, node, shapes, time, asked=None, runs=True):
        """Say whether these fit beside the runs that are left at a time, in the resources that `asked` requests."""
        left = [shape for at, shape, end in self.runs.values() if runs and at == node and end > time]
        return all(
            amount([*left, *shapes], each) <= self.sizes[node].get(each, 0)
            for each in RESOURCES
            if amount(asked or shapes, each)
        )

    def moments(self):
        return sorted({self.now, *(max(end, self.now) for _, _, end in self.runs.values() if end < math.inf)})

    def start_times(self):
        def is_ready(holder, time):
            for node in self.sizes:
                here = [each for each in self.holds if each.node == node and each.lends and each.holder_id <= holder]
                own = [each.shape for each in here if each.holder_id == holder]
                if own and not self.fit(node, [each.shape for each in here], time, own):
                    return False
            return True

        holders = {each.holder_id for each in self.holds if each.lends}
        return {each: next((time for time in self.moments() if is_ready(each, time)), math.inf) for each in holders}

    def allows(self, node, shape):
        here, starts = [each for each in self.holds if each.node == node], self.start_times()
        if not self.fit(node, [shape, *(each.shape for each in here if not each.lends)], -math.inf, [shape]):
            return False
        times = [starts[each.holder_id] for each in here if each.lends]
        due = min((self.now + HOUR if time == math.inf else time for time in times), default=math.inf)
        in_time = self.now + (shape.seconds or math.inf) <= due
        return in_time or self.fit(node, [shape, *(each.shape for each in here)], due, [shape])

    def reserve(self, shapes, nodes=None, take=take_room, holders=frozenset(), *more):
        nodes = nodes or [self.dice.choice(list(self.sizes)) for _ in shapes]
        keys = [next(self.keys) for _ in shapes]
        conflicts = take(self.cache, REAL_FILTERS, keys, nodes, shapes, self.now, holders, *more)
        for index, (key, node, shape) in enumerate(zip(keys, nodes, shapes, strict=True)):
            if index not in conflicts:
                self.runs[key] = node, shape, self.now + (shape.seconds or math.inf)
        assert all(self.fit(node, [], -math.inf, [job(1, gpu=1), gpus(1)]) for node in self.sizes)
        return conflicts

    def start(self, holder, nodes=None):
        own = [each for each in self.holds if each.holder_id == holder]
        nodes, job_ids = nodes or [each.node for each in own], {each.job_id for each in own}
        if self.reserve([each.shape for each in own], nodes, take_room_together, job_ids):
            return False
        self.holds = [each for each in self.holds if each not in own]
        self.cache.set_holds(self.holds)
        return True

    def go_to(self, time, early=0.0):
        self.now = time
        ended = [key for key, (_, _, end) in self.runs.items() if end <= time or self.dice.random() < early]
        self.cache.remove(ended)
        self.runs = {key: run for key, run in self.runs.items() if key not in ended}

    def source(self, shapes, assumed=()):
        self.cache.expect(shapes)
        options = SamplingOptions(RandomNodes({}), every_node=True)
        sample = take_sample(
            REAL_FILTERS, [Demand(each, 1) for each in shapes], self.cache.view(self.now), options, None
        )
        write_sample(sample, message := ClusterSample())
        return Source(read_sample(message, None), range(len(shapes)), assumed)


class SharedBooks(Books):
    """With shares of GPUs. Of the cache it asks only which slot a run got, and it tries every device for the rest."""

    runs_per_node = 5

    def any_nodes(self):
        dice = self.dice
        return {f"n{i}": {"cpu": dice.randint(8, 16), GPU: dice.randint(1, 4)} for i in range(dice.randint(1, 2))}

    def any_job(self, unlimited=0.3, most=3, scale=1):
        plain = super().any_job(unlimited, most, scale)
        count = self.dice.choice([0.2, 0.3, 0.5, 0.7, 1] + [0.9, 1, 2] * (most > 3))
        return gpus(count, plain.seconds, self.dice.choice([1, amount([plain], "cpu")]))

    def devices(self, node, time):
        """Return the thousandths that runs have of each device in use."""
        used = Counter()
        for key, (at, shape, end) in self.runs.items():
            if at == node and end > time:
                used += {self.cache.slot_of(key): amount([shape], GPU_SHARE)}
                used += {(key, number): 1000 for number in range(amount([shape], GPU))}
        return used

    def fit(self, node, shapes, time, asked=None, runs=True):
        used = self.devices(node, time).values() if runs else []
        return super().fit(node, shapes, time, asked, runs) and fit_on_devices(shapes, used, self.sizes[node][GPU])


@pytest.mark.parametrize(("kind", "fewest_starts"), [(Books, 30), (SharedBooks, 20)])
def test_a_backfilled_job_never_delays_a_holder_past_its_start_time(kind, fewest_starts):
    loans = starts = 0
    for books in map(kind, range(100)):
        dice, promised = books.dice, books.start_times()
        for _ in range(5):
            shapes = [books.any_job() for _ in range(dice.randint(1, 5))]
            before = set(books.runs)
            if (way := dice.randrange(4)) == 0:
                books.reserve(shapes, None, take_room_together)
            elif way == 1:
                books.reserve(shapes, None, take_room_for_batch, frozenset(), [range(len(shapes) // 2, len(shapes))])
            elif way == 2 and promised:  # A holder tries its luck on any nodes, which may be held for others.
                holder = dice.choice(list(promised))
                books.start(
                    holder, [dice.choice(list(books.sizes)) for each in books.holds if each.holder_id == holder]
                )
            else:
                books.reserve(shapes)
            for node, shape, _ in (books.runs[key] for key in books.runs.keys() - before):
                loans += not books.fit(
                    node, [each.shape for each in books.holds if each.node == node], -math.inf, [shape]
                )
            times = books.start_times()
            assert all(time <= promised[holder] for holder, time in times.items())
            books.go_to(min([books.now + dice.choice([0, 450, 900]), *times.values()]), early=0.05)
            for holder in sorted(each for each, time in books.start_times().items() if time == books.now):
                if all(each.lends for each in books.holds):
                    assert books.start(holder)
                    starts += 1
            promised = books.start_times()
    assert loans > 50
    assert starts > fewest_starts


def test_samples_and_reservations_allow_just_what_the_rule_does():
    for books in map(Books, range(60)):
        for _ in range(4):
            shape, node = books.any_job(), books.dice.choice(list(books.sizes))
            allowed = [each for each in books.sizes if books.allows(each, shape)]
            assert books.source([shape]).sample.names == allowed
            assert (not books.reserve([shape], [node])) == (node in allowed)


def test_a_share_is_kept_off_only_the_devices_that_would_delay_a_holder_of_whole_gpus():
    verdicts = Counter()
    for books in (SharedBooks(seed, holders=0) for seed in range(80)):
        size, holder = books.sizes["n0"][GPU], gpus(books.dice.randint(1, books.sizes["n0"][GPU]), cpu=0)
        books.holds = [Hold(1, 1, "n0", holder, True)]
        books.cache.set_holds(books.holds)
        start = books.start_times()[1]
        assert books.cache.view(0).kept.start_in == {1: start}
        for _ in range(3 if start < math.inf else 0):
            part, seconds = books.dice.choice([100, 300, 600]), books.dice.choice([0, 0, 1800])
            now, then = books.devices("n0", -math.inf), books.devices("n0", start)
            harmless = any(
                now[device] + part <= 1000
                and (0 < seconds <= start or fit_on_devices([holder], (then + Counter({device: part})).values(), size))
                for device in [*now, *["untouched"] * (len(now) < size)]
            )
            shape = gpus(part / 1000, seconds, cpu=0)
            assert ("n0" in books.source([shape]).sample.names) == harmless
            assert (not books.reserve([shape], ["n0"])) == harmless
            assert books.start_times()[1] == start
            verdicts[harmless, bool(seconds)] += 1
    assert min(verdicts.values()) > 5


def shared_node(devices, holder, lends=True):
    """Each device is a list of the shares on it. Run "1b" is the second on device 1."""
    cache = make_cache([make_node("n", cpu=64, **{GPU: len(devices)})])
    for slot, shapes in enumerate(devices):
        keys = [f"{slot}{letter}" for letter in "abc"[: len(shapes)]]
        cache.add(keys, ["n"] * len(keys), shapes, 0, [slot] * len(keys))
    cache.set_holds([Hold(7, 7, "n", holder, lends)])
    return cache


def slot_for(cache, shape, holders=frozenset()):
    key = f"run {cache.counter}"
    return None if take_room(cache, REAL_FILTERS, [key], ["n"], [shape], 0, holders) else cache.slot_of(key)


def test_a_shared_device_is_back_when_its_last_run_has_ended():
    cache = shared_node([[gpus(0.5, 10), gpus(0.1, 900)], [gpus(0.5, 20), gpus(0.2, 700)]], gpus(1))
    assert cache.view(0).kept.start_in == {7: 700}
    assert [slot_for(cache, each) for each in (gpus(0.2), gpus(0.3), gpus(0.3, 701))] == [0, None, None]
    assert slot_for(cache, gpus(0.3, 700)) == 1


def test_with_no_limits_the_emptiest_device_drains_and_loans_do_not_change_which():
    cache = shared_node([[gpus(0.5)], [gpus(0.3)]], gpus(1))
    assert slot_for(cache, gpus(0.6)) is None
    assert "under 1h," in advice(cache, gpus(0.6), 0)
    assert [slot_for(cache, each) for each in (gpus(0.6, HOUR), gpus(0.1), gpus(0.4), gpus(0.1))] == [1, 0, 0, None]


def test_room_on_one_device_is_kept_for_a_share():
    cache = shared_node([[gpus(0.4), gpus(0.3, 500)], [gpus(0.8)]], gpus(0.5))
    assert cache.view(0).kept.start_in == {7: 500}
    assert [slot_for(cache, each) for each in (gpus(0.3), gpus(0.2), gpus(0.1), gpus(0.1))] == [None, 1, 0, None]
    cache.remove(["0b"])
    assert slot_for(cache, gpus(0.5), {7}) == 0


def test_no_share_joins_a_device_while_a_preemption_makes_room_on_its_node():
    cache = shared_node([[gpus(0.4), gpus(0.5)], [gpus(0.2)]], gpus(1), lends=False)
    cache.remove(["0a"])
    assert slot_for(cache, gpus(0.1, 1)) is None
    cache.remove(["0b"])
    assert [slot_for(cache, each) for each in (gpus(0.8), gpus(0.1))] == [1, None]


def test_with_no_limits_the_node_with_the_emptiest_device_is_held():
    cache = make_cache([make_node(name, cpu=8, **{GPU: 1}) for name in "abc"])
    cache.add(list("1234"), list("abbc"), [gpus(0.5), gpus(0.2), gpus(0.7, 60), gpus(1)], 0)
    assert soonest_room(cache, REAL_FILTERS, pending([gpus(1)]), [7], 0) == Room(["b"], (), 1, math.inf)


def test_decision_gives_shares_lent_room_without_a_conflict():
    for seed, books in enumerate(map(SharedBooks, range(40))):
        shapes, jobs = [books.any_job() for _ in range(4)], [books.dice.randrange(4) for _ in range(6)]
        choices = decide(Pipeline(), shapes, jobs, [books.source(shapes)], 1, np.random.default_rng(seed))
        firsts = zip(jobs, choices.candidates[:, 0], strict=True)
        if placed := [(shapes[index], choices.nodes[node]) for index, node in firsts if node != NONE]:
            assert not books.reserve(*zip(*placed, strict=True))


def test_decision_fills_lent_room_without_a_conflict():
    for seed, books in enumerate(map(Books, range(100))):
        random_numbers, shapes = np.random.default_rng(seed), [books.any_job() for _ in range(4)]
        jobs = [books.dice.randrange(4) for _ in range(9)]
        source, assumed = books.source(shapes), []

        def nodes_of(choices):
            return [choices.nodes[each] if each != NONE else "" for each in choices.candidates[:, 0]]

        gang = pending(shapes[:2])
        if all(nodes := nodes_of(decide_together(Pipeline(), gang, [books.source(gang.shapes)], 1, random_numbers))):
            assert not books.reserve(shapes[:2], nodes, take_room_together)
            assumed = [Assumed(nodes, shapes, np.arange(2))]
        gangs, sources = [Gang(2, GangNeed(tuple(jobs[2:5])))], [source._replace(assumed=assumed)]
        nodes = nodes_of(decide_with_gangs(Pipeline(), shapes, jobs, gangs, sources, 1, random_numbers))
        if placed := [(shapes[index], node) for index, node in zip(jobs, nodes, strict=True) if node]:
            assert not books.reserve(*zip(*placed, strict=True))
        left = [shapes[jobs[place]] for place in (0, 1, 5, 6, 7, 8) if not nodes[place]]
        assert not any(books.allows(node, shape) for shape in left for node in books.sizes)


@pytest.mark.parametrize("kind", [Books, SharedBooks])
def test_soonest_names_the_earliest_start_and_the_hold_then_keeps_it(kind):
    for books in (kind(seed, holders=0) for seed in range(80)):
        shapes = [books.any_job(most=6)] * books.dice.randint(1, 2) + [books.any_job()] * books.dice.randint(0, 1)
        books.cache.expect(shapes, len(shapes))
        ways = [list(zip(nodes, shapes, strict=True)) for nodes in itertools.product(books.sizes, repeat=len(shapes))]
        possible = (
            time
            for time in books.moments()
            for way in ways
            if all(books.fit(node, [shape for at, shape in way if at == node], time) for node, _ in way)
        )
        job_ids = range(1, len(shapes) + 1)
        room = soonest_room(books.cache, REAL_FILTERS, pending(shapes), job_ids, 0)
        assert room.start_in == next(possible, math.inf)
        if room.nodes:
            books.cache.set_holds(Hold(i, 1, room.nodes[i - 1], shapes[i - 1], True) for i in job_ids)
            assert books.cache.view(0).kept.start_in == {1: room.start_in}
            assert soonest_room(books.cache, REAL_FILTERS, pending(shapes), job_ids, 0) == room


def test_a_gang_is_given_busy_nodes_so_that_idle_ones_stay_open():
    cache = make_cache([make_node(name, cpu=1) for name in "abcdef"])
    cache.add(list("1234"), list("cdef"), [job(1, 50), job(1, 50), job(1, 90), job(1)], 0)
    assert soonest_room(cache, REAL_FILTERS, pending([job(1)] * 3), [7, 8, 9], 10) == Room(list("acd"), (), 2 / 3, 40)


def held_node(running, lends=True):
    cache = make_cache([make_node("n", cpu=8)])
    cache.add(["run"], ["n"], [running], 0)
    cache.set_holds([Hold(7, 7, "n", job(8), lends)])
    return cache


def advice(cache, shape, now):
    nodes = cache.view(now)
    counts, fitting = diagnose(REAL_FILTERS.rejections(shape, nodes), nodes)
    return "" if fitting else remedy(shape, counts)


def test_a_job_that_is_kept_out_hears_of_the_start_time_and_of_the_limit_that_would_do():
    cache = held_node(job(4, 700))
    assert advice(cache, job(1, 600), 100) == ""
    assert advice(cache, job(1, 601), 100).endswith(
        "Job 7 is to start within 10m. A time limit under 10m, grace included, would let this job use that room; "
        "it has 10m1s."
    )
    assert advice(cache, job(1, 1), 800).endswith("Job 7 is to start now.")


def test_with_no_start_time_only_jobs_of_an_hour_borrow():
    cache = held_node(job(4))
    assert advice(cache, job(1, HOUR), 0) == ""
    assert "no start time" in (words := advice(cache, job(1, HOUR + 1), 0))
    assert "under 1h," in words


def test_other_holds_lend_nothing():
    assert advice(held_node(job(4, 700), lends=False), job(1, 1), 0).endswith("starts or is cancelled.")


@pytest.mark.parametrize(
    "change", [lambda cache: cache.set_starts({"run": 300}), lambda cache: cache.add(["pod"], ["n"], [job(1)])]
)
def test_a_later_start_time_counts_as_new_room(change):
    cache = held_node(job(4, 700))
    before = cache.room_counters["main"]
    assert advice(cache, job(1, 900), 0)
    change(cache)
    assert cache.room_counters["main"] > before
    assert not advice(cache, job(1, 900), 0)


def test_ends_follow_renamed_runs_and_new_layouts():
    cache = held_node(job(4, 700))
    cache.view(0)
    cache.rename([("run", "uid")])
    assert cache.view(0).kept.start_in == {7: 700}
    cache.set_nodes([make_node("other", gpu=1)])
    assert cache.view(0).kept.start_in == {7: 700}
    cache.remove(["uid"])
    assert cache.view(0).kept.start_in == {7: 0}


@pytest.mark.parametrize(("holder", "seconds", "starts"), [(8, 700, True), (8, 0, False), (6, 0, True)])
def test_a_holder_borrows_from_an_older_one_and_goes_ahead_of_a_younger_one(holder, seconds, starts):
    cache = make_cache([make_node("n", cpu=10)])
    cache.add(["soon", "late"], ["n", "n"], [job(4, 700), job(3, 5000)], 0)
    shape = job(3, seconds)
    cache.set_holds([Hold(7, 7, "n", job(6), True), Hold(holder, holder, "n", shape, True)])
    assert (not take_room(cache, REAL_FILTERS, ["run"], ["n"], [shape], 0, {holder})) == starts


@pytest.mark.parametrize(("limit", "grace", "seconds"), [(None, 5, 0), (60, None, 90), (60, 0, 60), (60, 5, 65)])
def test_a_shape_lasts_for_its_time_limit_and_its_grace(limit, grace, seconds):
    spec = {"containers": [{"name": "main", "command": ["true"]}]}
    spec |= {
        key: n
        for key, n in (("activeDeadlineSeconds", limit), ("terminationGracePeriodSeconds", grace))
        if n is not None
    }
    assert read_pod({"apiVersion": "v1", "kind": "Pod", "spec": spec}, FLEET).template.shape.seconds == seconds
