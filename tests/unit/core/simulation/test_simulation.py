import math
import random
from collections import Counter

import msgspec
import pytest

from berth_core.framework.interface import Filter, Rejection
from berth_core.model import GPU, GPU_SHARE, POOL_LABEL, decode_shape
from berth_core.placement.pipeline import Pipeline
from berth_core.plugins.priority_sort import PrioritySort
from berth_core.plugins.registry import REQUIRED_FILTERS
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import WHOLE_POOL, Limits
from berth_core.queue.past_usage import PastUsage
from berth_core.simulation.agent import Agent
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler
from berth_core.simulation.simulation import Simulation
from tests.support.core import make_node, make_shape


def filters(*more):
    return Pipeline(filters=[plugin({}) for plugin in (*REQUIRED_FILTERS, *more)])


def cluster(*nodes, name="east", **settings):
    return Cluster(name, nodes, "main", filters(), filters(), RandomNodes({}))._replace(**settings)


def scheduler(patience=1e9, **settings):
    return Scheduler(PrioritySort({}), Pipeline(), patience, **settings)


def job(job_id, cpu, arrival=0, run_time=10, *, limit=0, members=1, user="ann", gpu=0, **more):
    shape = msgspec.structs.replace(make_shape(cpu=cpu, gpu=gpu), seconds=limit)
    return Job(job_id, user, SchedulingKey((shape.encode(),), (0,) * members, members > 1), arrival, run_time, **more)


def on_gpu(job_id, thousandths, arrival=0, run_time=10, *, limit=0, members=1, user="ann"):
    asked = make_shape(**{GPU_SHARE: thousandths} if thousandths < 1000 else {GPU: 1})
    key = SchedulingKey((msgspec.structs.replace(asked, seconds=limit).encode(),), (0,) * members, members > 1)
    return Job(job_id, user, key, arrival, run_time)


def starts(jobs, settings=None, clusters=None, **state):
    simulation = Simulation(clusters or [cluster(make_node("a", cpu=4))], settings or scheduler(), jobs, **state)
    return {run.job.id: run.start for run in simulation.starts()}


def test_jobs_start_in_rank_order_at_the_moment_that_room_is_freed():
    jobs = [job(1, 4), job(2, 4, 1), job(3, 4, 2, priority=90), job(4, 3, 3, not_before=100), job(5, 5)]
    assert starts(jobs) == {1: 0, 3: 10, 2: 20, 4: 100}


def test_a_job_that_arrives_as_room_is_freed_does_not_pass_those_that_wait():
    assert starts([job(1, 4), job(2, 4, 1), job(3, 3, 10)]) == {1: 0, 2: 10, 3: 20}


def test_a_snapshot_has_runs_holds_and_foreign_pods():
    clusters = [cluster(make_node("a", cpu=4), foreign_pods=[("a", make_shape(cpu=1))])]
    running = [Run(job(1, 2, run_time=50), "east", ["a"], 80)]
    jobs, holds = [job(2, 1), job(3, 3), job(4, 4)], [HeldRoom(3, "east", ["a"], passed_over=False)]
    assert starts(jobs, clusters=clusters, now=100, running=running, holds=holds) == {3: 130, 2: 140}


@pytest.mark.parametrize("limit", [0, 10])
def test_a_stream_of_shares_does_not_starve_a_job_that_needs_a_whole_gpu(limit):
    """The shares overlap, so left to themselves they would keep both devices in use until the stream ends."""
    shares = [on_gpu(number, 300, 2 * number, limit=limit, user="bob") for number in range(1, 40)]
    jobs, clusters = [*shares, on_gpu(99, 1000, 11)], [cluster(make_node("a", **{GPU: 2}))]
    assert starts(jobs, scheduler(), clusters)[99] > 60
    assert starts(jobs, scheduler(1), clusters)[99] <= 22


def test_runs_tell_their_slots_and_no_device_is_ever_overfilled():
    dice, clusters = random.Random(0), [cluster(make_node("a", **{GPU: 2}), make_node("b", **{GPU: 3}))]
    parts = {number: dice.choice([200, 300, 500, 700, 1000]) for number in range(1, 41)}
    jobs = [
        on_gpu(number, part, number, dice.randint(5, 20), limit=dice.choice([0, 20]), members=dice.choice([1, 1, 2]))
        for number, part in parts.items()
    ]
    runs, fullest = list(Simulation(clusters, scheduler(2), jobs).starts()), 0
    assert len(runs) == len(jobs)
    for time in {run.start for run in runs}:
        used = Counter()
        for run in (run for run in runs if run.start <= time < run.end):
            slots = run.gpu_slots or [(run.job.id, rank) for rank in range(len(run.nodes))]
            for device in zip(run.nodes, slots, strict=True):
                used[device] += parts[run.job.id]
        assert max(used.values()) <= 1000
        assert Counter(node for node, _ in used) <= Counter(a=2, b=3)
        fullest = max(fullest, sum(len(run.nodes) for run in runs if run.start <= time < run.end))
    assert fullest > 5


def test_jobs_behind_a_run_that_never_ends_are_left_waiting():
    simulation = Simulation([cluster(make_node("a", cpu=4))], scheduler(), [job(1, 3, 0, math.inf), job(2, 2)])
    assert [run.job.id for run in simulation.starts()] == [1]
    assert list(simulation.waiting) == [2]


def test_a_fleet_may_lack_clusters_and_a_cluster_nodes():
    jobs = [job(1, 4), job(2, 2, members=2)]
    assert list(Simulation([], scheduler(1), jobs).starts()) == []
    assert starts(jobs, scheduler(1), [cluster(name="bare"), cluster(make_node("a", cpu=4))]) == {1: 0, 2: 10}


def test_a_job_that_waits_for_a_cordoned_node_keeps_its_place_in_the_quota():
    clusters = [cluster(make_node("a", cpu=4), msgspec.structs.replace(make_node("b", cpu=8), cordoned=True))]
    assert starts([job(1, 5), job(2, 4)], scheduler(policy=Policy(quotas=Limits({"ann": {"cpu": 6}}))), clusters) == {}


def test_work_is_done_only_as_starts_are_asked_for():
    simulation = Simulation([cluster(make_node("a", cpu=4))], scheduler(), [job(i, 4) for i in range(1, 9)])
    assert next(run for run in simulation.starts() if run.job.id == 3).start == simulation.now == 20
    assert len(simulation.waiting) == 5
    assert [run.start for run in simulation.starts()] == [30, 40, 50, 60, 70]


@pytest.mark.parametrize("as_gangs", [False, True])
def test_room_is_kept_after_the_patience_and_lent_to_jobs_that_end_in_time(as_gangs):
    def sized(job_id, cpus, arrival, limit):
        cpu, members = (1, cpus) if as_gangs else (cpus, 1)
        return job(job_id, cpu, arrival, limit, limit=limit, members=members)

    nodes = [make_node(name, cpu=1) for name in "abcd"] if as_gangs else [make_node("a", cpu=4)]
    jobs = [sized(1, 2, 0, 100), sized(2, 4, 1, 10), sized(3, 2, 30, 500), sized(4, 2, 31, 60)]
    assert starts(jobs, scheduler(20), [cluster(*nodes)]) == {1: 0, 4: 31, 2: 100, 3: 110}
    assert starts(jobs, scheduler(40), [cluster(*nodes)]) == {1: 0, 3: 30, 4: 100, 2: 530}


def test_a_hold_moves_to_the_cluster_whose_room_comes_sooner():
    clusters = [cluster(make_node(name, cpu=4), name=name) for name in ("east", "west")]
    running = [
        Run(job(1, 3, 0, 100, limit=100), "east", ["east"], 0),
        Run(job(2, 2, 0, 20, limit=900), "west", ["west"], 0),
        Run(job(3, 1, 0, 50, limit=50), "west", ["west"], 0),
    ]
    jobs = [job(4, 4), job(5, 2, 30, 900, limit=900)]
    simulation = Simulation(clusters, scheduler(10), jobs, now=0, running=running)
    held = [(simulation.now, room.cluster) for _ in simulation.steps() for room in simulation.holds if room.job_id == 4]
    assert (held[0], min(time for time, name in held if name == "west")) == ((10, "east"), 20)


def test_a_job_that_has_waited_before_a_snapshot_need_not_wait_again_for_its_hold():
    running = [Run(job(1, 2, 0, 100, limit=100), "east", ["a"], 0)]
    jobs = [job(2, 4, 1), job(3, 2, 51, 500, limit=500)]
    assert starts(jobs, scheduler(20), now=50, running=running) == {2: 100, 3: 110}


@pytest.mark.parametrize("seed", range(3))
def test_skipping_keys_that_have_no_room_changes_no_start(seed, monkeypatch):
    dice = random.Random(seed)
    sizes = [(dice.randint(1, 4), dice.choice([5, 40, 300])) for _ in range(30)]
    jobs = [
        job(job_id, cpu, 20 * job_id, run_time, limit=2 * run_time, user=dice.choice("abc"))
        for job_id, (cpu, run_time) in enumerate(sizes, 1)
    ]
    skipping = starts(jobs, scheduler(30))
    monkeypatch.setattr(Agent, "has_room", lambda self, keys, holders, now: [True] * len(keys))
    assert starts(jobs, scheduler(30)) == skipping


def test_a_job_that_no_node_could_hold_keeps_no_other_from_its_quota():
    policy = Policy(quotas=Limits({"ann": {"cpu": 6}}))
    assert starts([job(1, 5), job(2, 4)], scheduler(policy=policy)) == {2: 0}


def test_past_usage_puts_a_heavy_user_last():
    jobs = [job(1, 4, 0, 1000), job(2, 4, 1), job(3, 4, 2, user="bob")]
    assert starts(jobs) == {1: 0, 2: 1000, 3: 1010}
    assert starts(jobs, scheduler(past_usage=PastUsage(3600))) == {1: 0, 3: 1000, 2: 1010}


def test_ranked_jobs_go_to_the_cluster_with_most_room():
    clusters = [cluster(make_node(name, cpu=cpu), name=name) for name, cpu in (("a", 4), ("b", 9), ("c", 5))]
    simulation = Simulation(clusters, scheduler(ranks_every_job=True), [job(i, 3, i) for i in (1, 2, 3)])
    assert [run.cluster for run in simulation.starts()] == ["b", "b", "c"]


class OnlyB(Filter):
    def filter(self, shape, nodes):
        yield Rejection(nodes.catalog.names != "b", "are not b")


@pytest.mark.parametrize(("names", "placed"), [("abc", [["b"]]), ("ac", [])])
def test_a_conflict_leads_to_later_candidates_and_never_to_endless_tries(names, placed):
    for seed in range(4):
        clusters = [cluster(*(make_node(name, cpu=4) for name in names), checks=filters(OnlyB))]
        assert [run.nodes for run in Simulation(clusters, scheduler(), [job(1, 1)], seed=seed).starts()] == placed


QUOTAS = {"ann": {"cpu": 12}, "bob": {"count": 4}, WHOLE_POOL: {"cpu": 26}}


def random_case(seed):
    dice = random.Random(seed)
    clusters = [
        cluster(
            *(make_node(f"n{i}", cpu=dice.choice([4, 6]), gpu=i % 2) for i in range(3)),
            make_node("other", {POOL_LABEL: "other"}, cpu=64, gpu=8),
            name=name,
        )
        for name in ("east", "west")
    ]
    jobs = []
    for job_id in range(1, 41):
        run_time, members = dice.choice([0, 5, 60, 400]), dice.choice([1, 1, 1, 2, 3])
        limit = dice.choice([0, run_time + 1, 3 * run_time + 1])
        cpu, user = dice.choice([1, 2, 3, 4, 4, 7]), dice.choice(["ann", "bob", "cy"])
        more = {"gpu": int(members == 1 and dice.random() < 0.2), "not_before": dice.choice([0, 0, 0, 500])}
        jobs.append(
            job(job_id, cpu, 10 * dice.randrange(40), run_time, limit=limit, members=members, user=user, **more)
        )
    policy = Policy(Limits({"default": {"cpu": 8}}), Limits(QUOTAS if seed % 2 else {}))
    settings = scheduler(dice.choice([1, 100]), policy=policy, past_usage=dice.choice([None, PastUsage(300)]))
    return clusters, settings, jobs


@pytest.mark.parametrize("seed", range(8))
def test_every_feasible_job_starts_once_and_no_node_or_quota_is_overbooked(seed):
    clusters, settings, jobs = random_case(seed)
    runs = list(Simulation(clusters, settings, jobs, seed=seed).starts())
    asked = {each.id: dict(decode_shape(each.key.shapes[0]).requests) for each in jobs}
    assert sorted(run.job.id for run in runs) == [each.id for each in jobs if asked[each.id]["cpu"] < 7]
    capacity = {(each.name, node.name): node.capacity for each in clusters for node in each.nodes[:3]}
    for newest in runs:
        assert newest.start >= max(newest.job.arrival, newest.job.not_before)
        used, charged = {place: Counter() for place in capacity}, {user: Counter() for user in [*QUOTAS, "cy"]}
        for run in runs:
            for node in run.nodes if run.start <= newest.start < run.end else ():
                used[run.cluster, node].update(asked[run.job.id])
                for owner in (run.job.user, WHOLE_POOL):
                    charged[owner].update(asked[run.job.id], count=1)
        assert all(used[place] <= Counter(capacity[place]) for place in capacity)
        for owner, quota in settings.policy.quotas.records.items():
            assert all(charged[owner][name] <= most for name, most in quota.items())


def test_equal_arguments_give_equal_runs():
    first, second = (list(Simulation(*random_case(3), seed=7).starts()) for _ in range(2))
    assert first == second
    assert first != list(Simulation(*random_case(3), seed=8).starts())
