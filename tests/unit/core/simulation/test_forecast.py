"""Estimated starts, and the causes where there are none."""

import random

from berth_core.model import CPU, PODS, Ability, HostPort, Node, Rules, Shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.limits import Limits
from berth_core.simulation.forecast import Cause, Forecast, Snapshot, Sweep, forecast
from berth_core.simulation.model import Cluster, HeldRoom, Job, Run, Scheduler
from berth_core.syntax.steps import finish
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins

NOW = 1_000_000.0


def job(job_id, cpu, limit=0, user="ann", members=1, ports=(), **fields):
    shape = Shape(((CPU, cpu), (PODS, 1)), Rules(pool="default", host_ports=ports), limit)
    return Job(job_id, user, SchedulingKey((shape.encode(),), (0,) * members, members > 1), NOW, **fields)


def running(job, node="a0", since=0):
    return Run(job, node[0], [node], NOW - since)


def cluster(name, *sizes, **fields):
    plugins, abilities = Plugins(Config()), frozenset(Ability)
    nodes = [Node(f"{name}{at}", {CPU: cpu, PODS: 100}, abilities=abilities) for at, cpu in enumerate(sizes)]
    strategy = plugins.strategies()["random"]
    return Cluster(name, nodes, "default", plugins.sampling(), plugins.check_conflicts(), strategy, **fields)


def snapshot(clusters, runs, waiting, quotas=None, **fields):
    plugins = Plugins(Config())
    scheduler = Scheduler(plugins.sort(), plugins.decision(), 300, Policy(quotas=Limits(quotas or {})))
    return Snapshot(NOW, clusters, scheduler, runs, waiting, **fields)


def answers(*args, **fields):
    """Return each job's wait in seconds, or the cause with the jobs that are in its way."""
    taken = snapshot(*args, **fields)
    ids = [each.id for each in (*taken.waiting, *(each for sweep in taken.sweeps for each in sweep.following))]
    return [
        each.start - NOW if each.start else (each.cause, *(other.id for other in each.in_the_way))
        for each in forecast(taken, ids).values()
    ]


def test_jobs_start_as_limits_free_room_in_any_cluster():
    runs = [running(job(1, 4, 100), since=30), running(job(2, 4, 200), "b0")]
    waiting = [job(3, 4, 500), job(4, 4, 50), job(5, 4, 10)]
    assert answers([cluster("a", 4), cluster("b", 4)], runs, waiting) == [70, 200, 250]


def test_a_true_run_time_is_not_read():
    assert answers([cluster("a", 4)], [running(job(1, 4, 100, run_time=5))], [job(2, 4)]) == [100]


def test_a_cluster_that_turns_a_job_away_is_of_no_use_to_it():
    clusters = [cluster("a", 4), cluster("b", 4, admit=lambda shape: None)]
    assert answers(clusters, [running(job(1, 4, 100))], [job(2, 4)]) == [100]


def test_a_gang_waits_for_room_for_all_members_in_one_cluster():
    runs = [running(job(1, 4, 100)), running(job(2, 4, 300), "a1"), running(job(3, 4, 10), "b0")]
    assert answers([cluster("a", 4, 4), cluster("b", 4)], runs, [job(4, 4, 60, members=2)]) == [300]


def test_held_room_goes_to_its_holder():
    waiting, hold = [job(2, 4, 50), job(3, 4, 20)], HeldRoom(3, "a", ["a0"], passed_over=False)
    assert answers([cluster("a", 4)], [running(job(1, 4, 100))], waiting, holds=[hold]) == [120, 100]


def test_a_job_that_has_led_for_long_gets_a_hold_which_only_short_jobs_may_use():
    large, small = job(3, 4, 100)._replace(arrival=NOW - 900), [job(4, 2, 5000, "bob"), job(5, 2, 50, "bob")]
    runs = [running(job(1, 2, 2200, "cat"), since=2000), running(job(2, 2, 2020, "cat"), since=2000)]
    assert answers([cluster("a", 4)], runs, [large, *small]) == [200, 300, 20]
    # Its user's older job has only just started, so its own wait for a hold has only just begun.
    runs[1] = running(job(2, 2, 30), since=10)
    assert answers([cluster("a", 4)], runs, [large, *small])[:2] == [5020, 20]


def test_a_run_that_is_overdue_or_stopping_ends_soon():
    runs = [running(job(1, 4, 100), since=500), running(job(2, 4), "a1")]
    assert answers([cluster("a", 4, 4)], runs, [job(3, 4), job(4, 4)], stopping={2: 30}) == [1, 30]


def test_delays_quotas_and_rules_between_pods_count():
    assert answers([cluster("a", 4)], [], [job(1, 1, not_before=NOW + 40)]) == [40]
    assert answers([cluster("a", 4)], [running(job(1, 1, 70))], [job(2, 1)], {"ann": {CPU: 1}}) == [70]
    port = (HostPort(80),)
    assert answers([cluster("a", 4)], [running(job(1, 1, 90, ports=port))], [job(2, 1, ports=port)]) == [90]


def test_a_sweep_lets_a_member_in_for_each_that_ends():
    runs = [running(job(1, 1, 100), since=40), running(job(2, 1, 100))]
    following = [job(3, 1, 100), job(4, 1, 100), job(5, 1, 100)]
    assert answers([cluster("a", 9)], runs, [], sweeps=[Sweep(2, [1, 2], following)]) == [60, 100, 160]
    assert answers([cluster("a", 9)], runs, [], sweeps=[Sweep(1, [1, 2], following)]) == [100, 200, 300]
    endless = Sweep(1, [1], [job(2, 1)])
    assert answers([cluster("a", 9)], [running(job(1, 1))], [], sweeps=[endless]) == [(Cause.PARALLELISM,)]


def test_a_run_with_no_limit_counts_only_if_it_is_in_the_way():
    runs = [running(job(1, 4)), running(job(2, 4, 100), "a1")]
    assert answers([cluster("a", 8, 4)], runs, [job(3, 8, 10)]) == [(Cause.RUNS, 1)]
    assert answers([cluster("a", 4, 4)], runs, [job(3, 4, 10)]) == [100]


def test_the_users_own_run_is_named_if_its_end_would_do():
    runs = [running(job(1, 4, user="bob")), running(job(2, 4), "a1"), running(job(3, 4, user="cat"), "a2")]
    waiting = [job(4, 4), job(5, 4, user="bob")]
    assert answers([cluster("a", 4, 4, 4)], runs, waiting) == [(Cause.RUNS, 2), (Cause.RUNS, 1)]


def test_a_job_ahead_with_no_limit_hides_what_follows():
    waiting = [job(2, 4), job(3, 4, 10)]
    assert answers([cluster("a", 4)], [running(job(1, 4, 100))], waiting) == [100, (Cause.JOBS_AHEAD, 2)]


def test_foreign_pods_never_leave():
    clusters = [cluster("a", 4, foreign_pods=[("a0", Shape(((CPU, 1),)))]), cluster("b")]
    assert answers(clusters, [running(job(1, 1), "b0")], [job(2, 4), job(3, 3)]) == [(Cause.NO_NODE,), 0]


def test_a_quota_that_an_endless_run_fills_keeps_a_job_back():
    assert answers([cluster("a", 4)], [running(job(1, 1))], [job(2, 1)], {"ann": {CPU: 1}}) == [(Cause.KEPT_BACK,)]


def test_nothing_is_said_past_the_known_part_of_the_queue():
    waiting = [job(1, 4, 10), job(2, 4, 10), job(3, 4, 10)]
    assert answers([cluster("a", 4)], [], waiting, last_known={2}) == [0, 10, (Cause.TOO_FAR,)]
    assert forecast(snapshot([cluster("a", 4)], [], waiting), [9])[9].cause is Cause.TOO_FAR


def test_it_looks_no_further_than_it_is_asked_and_the_order_of_questions_changes_nothing():
    draw = random.Random(1)
    waiting = [job(at, draw.randint(1, 4), draw.randint(10, 99), draw.choice("xyz")) for at in range(1, 31)]
    whole = forecast(snapshot([cluster("a", 4, 4)], [], waiting), range(1, 31))
    ahead = Forecast(snapshot([cluster("a", 4, 4)], [], waiting))
    finish(ahead.estimate(min(whole, key=lambda at: whole[at].start)))
    assert len(ahead.known) < 10
    assert {at: finish(ahead.estimate(at)) for at in draw.sample(range(1, 31), 30)} == whole
