import random

import pytest

from berth_core.model import GPU, GPU_SHARE
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.limits import Limits
from berth_core.queue.past_usage import PastUsage, in_mean_jobs, past_dru
from berth_core.queue.preemption import JobUnit, Round
from tests.support.core import make_shape, take

ONE_JOB = {"count": 1, "cpu": 8}


def test_a_running_job_counts_by_half_after_a_half_life_and_fades_by_half_after_another():
    past = PastUsage(100)
    past.add("ada", ONE_JOB, 1000)
    assert past.means(1100) == {"ada": pytest.approx({"count": 0.5, "cpu": 4})}
    past.add("ada", ONE_JOB, 1100, -1)
    assert past.means(1200) == {"ada": pytest.approx({"count": 0.25, "cpu": 2})}
    assert past.means(1e6) == {}


@pytest.mark.parametrize("seed", range(20))
def test_the_mean_is_the_sum_of_each_runs_decayed_part_however_often_it_is_refreshed(seed):
    dice = random.Random(seed)
    half_life, end = dice.choice([200, 3000, 1e7]), 2000
    runs = [(start := dice.uniform(0, end), start + 10 ** dice.uniform(-2, 3), dice.randint(1, 64)) for _ in range(30)]
    changes = [(time, sign, cpu) for start, stop, cpu in runs for time, sign in ((start, 1), (stop, -1)) if time < end]
    expected = sum(
        cpu * (0.5 ** (max(end - stop, 0) / half_life) - 0.5 ** ((end - start) / half_life))
        for start, stop, cpu in runs
    )
    for refreshes in (0, 300):
        past = PastUsage(half_life)
        for time, sign, cpu in sorted(changes + [(dice.uniform(0, end), 0, 0) for _ in range(refreshes)]):
            past.add("ada", {"count": 1, "cpu": cpu}, time, sign)
        assert past.means(end)["ada"]["cpu"] == pytest.approx(expected)


def test_a_clock_that_is_set_back_counts_no_time_twice():
    past = PastUsage(100)
    past.add("ada", ONE_JOB, 0)
    past.add("ada", {}, 100)
    past.add("ada", {}, 50)
    assert past.means(50)["ada"]["cpu"] == past.means(100)["ada"]["cpu"] == pytest.approx(4)


def order_of(users, means, shares=None, mode="default"):
    """Queue a job of one CPU for each letter, and return the letters in the order of the queue."""
    queue = JobQueue()
    for job_id, user in enumerate(users):
        queue.add(job_id, user, 0, SchedulingKey((make_shape(cpu=1).encode(),)))
    queue.set_policy(Policy(Limits(shares or {}), dru_mode=mode, past_usage=means))
    order = take(queue, 0, 100, 100).job_ids
    positions = [queue.ranking.position(job_id) for job_id in order]
    assert [each.place for each in positions] == list(range(1, len(users) + 1))
    return "".join(users[job_id] for job_id in order), [each.dru for each in positions]


def test_past_usage_adds_to_the_dru_by_the_users_share():
    means = {"a": {"count": 1, "cpu": 2.5}, "b": {"count": 1, "cpu": 3}}
    assert order_of("aabb", means, {"a": {"cpu": 2}, "b": {"cpu": 4}}) == ("bbaa", [1, 1.25, 1.75, 2.25])


def test_with_no_shares_a_user_sits_out_as_many_turns_as_their_past_is_worth():
    assert order_of("aabbbb", {})[0] == "ababbb"
    assert order_of("aabbbb", {"a": {"count": 2.5, "cpu": 2.5}})[0] == "bbbaba"
    assert order_of("aabbbb", {"a": {"count": 2.5}})[0] == "bbbaba"  # Its jobs asked for nothing.


def test_with_no_shares_the_ranked_resources_count_and_not_the_number_of_jobs():
    means = {"a": {"count": 1, "cpu": 64}, "b": {"count": 10, "cpu": 10, GPU: 1}}
    assert order_of("ab", means)[0] == "ba"
    assert order_of("ba", means, mode="gpu")[0] == "ab"


def test_past_usage_makes_nobody_a_victim_and_shields_nobody():
    running = [JobUnit(0, 0, 1, "a", {"cpu": 1}), JobUnit(0, 0, 2, "b", {"cpu": 8})]
    means = {user: {"count": 99, "cpu": 99} for user in "ac"}
    state = Round(Policy(Limits({"default": {"cpu": 4}}), past_usage=means), 1, 0.5, running)
    assert [victim.unit.user for victim in state.victims_for(JobUnit(0, 0, 3, "c", {"cpu": 1}))] == ["b"]


def test_a_part_of_a_gpu_leaves_that_part_of_a_past():
    past = PastUsage(10)
    past.add("a", {"count": 1, GPU: 1}, 0)
    past.add("b", {"count": 1, GPU_SHARE: 250}, 0)
    means = past.means(10)
    assert [past_dru(means[user], {GPU: 1}, "gpu") for user in "ab"] == pytest.approx([0.5, 0.125])
    assert in_mean_jobs(means, "gpu") == pytest.approx({"a": 0.8, "b": 0.2})
