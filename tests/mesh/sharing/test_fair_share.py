"""Ranking, quotas and kept room, as users meet them."""

import asyncio
import re

import pytest

import berth
from tests.support.mesh import Mesh, wait_until
from tests.support.sharing import FAIR_NODES, assert_split_follows_shares, set_limit, waits_for, work
from tests.support.simulated import reach, simulated

EIGHT_GPUS = {"cpu": 64, "nvidia.com/gpu": 8}
EAGER = {"intervalSeconds": 0.1}


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fair")
    nodes = [
        *FAIR_NODES,
        *((f"gpu-{number}", EIGHT_GPUS, {"berth/pool": "gpu"}) for number in range(2)),
        *((name, {"cpu": 8}, {"berth/pool": "evict", "host": name}) for name in ("h1", "h2")),
        ("one", {"cpu": 4}, {"berth/pool": "past"}),
        *((pool, {"cpu": 64, "nvidia.com/gpu": 2}, {"berth/pool": pool}) for pool in ("drain", "clear")),
    ]
    pools = [{"name": "fair"}, {"name": "gpu", "keepRoomAfterSeconds": 0.5}, {"name": "evict", "preemption": EAGER}]
    pools.append({"name": "past", "usageHalfLifeSeconds": 300, "keepRoomAfterSeconds": 3600})
    pools += [{"name": "drain", "keepRoomAfterSeconds": 0.1}, {"name": "clear", "preemption": EAGER}]
    limits = {"defaultTimeLimitSeconds": 1, "maxTimeLimitSeconds": 7200}
    pools.append({"name": "timed", "preemption": EAGER | {"minRunSeconds": 3600}, **limits})
    nodes.append(("clock", {"cpu": 4}, {"berth/pool": "timed"}))
    pools.append({"name": "parts", "druMode": "gpu", "usageHalfLifeSeconds": 300, "keepRoomAfterSeconds": 3600})
    nodes.append(("pair", {"cpu": 64, "nvidia.com/gpu": 2}, {"berth/pool": "parts"}))
    pools.append({"name": "real", "keepRoomAfterSeconds": 0.1})
    here = {"name": "here", "connector": "local", "pool": "real", "capacity": {"cpu": 4}}
    clusters = [simulated(folder, "east", nodes), here]
    with Mesh(folder, {"clusters": clusters, "pools": pools, "defaultPool": "fair"}) as mesh:
        yield mesh


def test_three_users_get_the_fleet_in_proportion_to_their_shares(mesh):
    assert_split_follows_shares(mesh.client(), lambda user: mesh.client(as_user=user))


def test_a_newcomer_goes_ahead_of_100_000_queued_jobs(mesh):
    admin, sweeps = mesh.client(), []
    set_limit(admin, "share", "default", "fair", cpu=1)
    admin.set_pool_state("fair", "paused")
    for user, size in (("eve", 33_500), ("fay", 33_500), ("gus", 33_160)):
        sweeps.append(mesh.client(as_user=user).submit(work("fair", group=berth.GroupSpec(size))))
    admin.set_pool_state("fair", "active")
    running = wait_until(lambda: len(jobs := list(admin.list(states=["running"]))) == 160 and jobs, interval=0.2)
    newcomer = mesh.client(as_user="dan").submit(work("fair"))
    wait_until(lambda: admin.explain(newcomer).place == 1)
    assert 'number 1 of 100,001 in the pool "fair"' in mesh.cli("why", newcomer).stdout
    admin.cancel(running[0].id)
    reach(admin, newcomer, "running")
    assert admin.usage(pool="fair", whole_pool=True).queued == 100_000
    admin.cancel(sweeps)


def test_with_a_half_life_a_job_that_has_ended_puts_its_user_behind_a_newcomer(mesh):
    admin, old, new = mesh.client(), mesh.client(as_user="old"), mesh.client(as_user="new")
    old.wait(old.submit(work("past", seconds=0.2, cpu=4)), timeout=60)
    blocker = reach(admin, admin.submit(work("past", cpu=4)), "running").id
    earlier, later = old.submit(work("past", cpu=4)), new.submit(work("past", cpu=4))
    wait_until(lambda: admin.explain(earlier).place == 2)
    admin.cancel(blocker)
    reach(admin, later, "running")

    set_limit(admin, "share", "old", "past", cpu="1m")  # So small that a short run shows.
    usage = old.usage()
    assert (usage.past_dru, usage.pools["past"].used) == (None, {})
    past = usage.pools["past"]
    assert past.past_dru == past.past_used["cpu"] == pytest.approx(4000 * past.past_used["count"])

    def why_agrees():
        found = re.search(r"a DRU of ([\d.]+), of which ([\d.]+) is past usage", old.explain(earlier).summary)
        now = old.usage(pool="past").past_dru
        return found and [float(found[1]) - 4000, float(found[2])] == pytest.approx([now, now], rel=0.02)

    wait_until(why_agrees)
    table = mesh.cli("usage", "--all", "--pool", "past").stdout
    assert re.search(r"PAST-DRU +PAST-USED\n(?s:.*)old +past .* [\d.]+ +count=[\d.]+,cpu=[\d.]+,memory=", table)


def test_small_jobs_do_not_starve_a_large_gang(mesh):
    """Each freed GPU would fit another small job, so it must be kept for the gang."""
    client = mesh.client(as_user="mixer")
    small = list(client.submit_many([work("gpu", gpu=1)] * 16).ids)
    for job_id in small:
        reach(client, job_id, "running")
    large = work("gpu", gpu=8, priority=90, group=berth.GroupSpec(2, gang=True))

    gang, later = client.submit_many([large, work("gpu", gpu=1)]).ids
    assert "east/gpu-" in waits_for(client, gang, "room_kept").summary
    client.cancel(small.pop())
    wait_until(lambda: f"waits behind job {gang}" in client.explain(later).remedy)
    client.cancel(gang)
    reach(client, later, "running")

    gang, *arrivals = client.submit_many([large, *[work("gpu", gpu=1)] * 16]).ids
    waits_for(client, gang, "room_kept")
    for job_id in [*small, later]:
        client.cancel(job_id)
        client.wait(job_id, timeout=60)
    reach(client, gang, "running")
    assert not any(job.runs for job in client.list(ids=arrivals))


def test_a_short_job_uses_held_room_while_a_long_one_waits_also_after_the_agent_restarts(mesh):
    client = mesh.client(as_user="filler")

    def submit(cpu, limit, command=("true",)):
        return client.submit(berth.JobSpec(command, pool="real", requests={"cpu": cpu}, time_limit_seconds=limit))

    def is_kept_out(job_id):
        return re.search(rf"Job {large} is to start within \d+m.* A time limit under", client.explain(job_id).remedy)

    def keep_one_out():
        """A job that comes before the agent has heard of the hold just runs."""
        job_id = submit(2, 3100)
        wait_until(lambda: is_kept_out(job_id) or client.get(job_id).state == "succeeded")
        return is_kept_out(job_id) and job_id

    running = reach(client, submit(2, 3000, ["sleep", "600"]), "running").id
    large = submit(4, 0)
    waits_for(client, large, "room_kept")
    long = wait_until(keep_one_out)
    assert client.wait(submit(2, 60), timeout=60).state == "succeeded"

    mesh.kill("agent-here")
    wait_until(lambda: is_kept_out(long))
    assert client.wait(submit(2, 60), timeout=60).state == "succeeded"
    client.update(long, time_limit_seconds=600)
    assert client.wait(long, timeout=60).state == "succeeded"
    assert not client.get(large).runs
    client.cancel(running)
    assert client.wait(large, timeout=60).state == "succeeded"


def test_a_gang_is_told_of_a_hold_and_borrows_it_if_its_time_limit_allows(mesh):
    client = mesh.client(as_user="borrower")
    halves = [work("gpu", gpu=5, time_limit_seconds=3000)] * 2
    for job_id in client.submit_many(halves).ids:
        reach(client, job_id, "running")
    large = client.submit(work("gpu", gpu=8))
    waits_for(client, large, "room_kept")
    wide = client.submit(work("gpu", gpu=3, group=berth.GroupSpec(3, gang=True)))
    wait_until(lambda: f"Job {large} is to start within" in client.explain(wide).remedy)
    short = work("gpu", gpu=3, time_limit_seconds=600, group=berth.GroupSpec(2, gang=True))
    reach(client, client.submit(short), "running")


def test_a_shared_gpu_drains_for_a_holder_while_shares_use_the_other_and_short_ones_borrow(mesh):
    client = mesh.client(as_user="sharer")

    def start(gpu, limit=0):
        return reach(client, client.submit(work("drain", gpu=gpu, time_limit_seconds=limit)), "running").id

    def keep_one_out():
        """A job that comes before the agent has heard of the hold just runs."""
        job_id = client.submit(work("drain", seconds=0, gpu=0.4))
        words = f"Job {whole} is to start within"
        wait_until(lambda: words in client.explain(job_id).remedy or client.get(job_id).state == "succeeded")
        return not client.get(job_id).runs and job_id

    draining, _ = start(0.55, 3000), start(0.7)
    whole = client.submit(work("drain", gpu=1))
    waits_for(client, whole, "room_kept")
    long = wait_until(keep_one_out)
    start(0.3)
    client.cancel([draining, start(0.4, 600)])
    reach(client, whole, "running")
    assert not client.get(long).runs


def test_a_job_that_needs_a_whole_gpu_evicts_the_shares_of_one_device_and_no_others(mesh):
    admin, many, one = mesh.client(), mesh.client(as_user="many"), mesh.client(as_user="one")
    set_limit(admin, "share", "many", "clear", cpu="500m")
    # The third joins the first, and the fourth the second.
    shares = [reach(many, many.submit(work("clear", gpu=gpu)), "running").id for gpu in (0.7, 0.6, 0.3, 0.4)]
    reach(one, one.submit(work("clear", gpu=1)), "running")
    ends = [[run.end_reason for run in many.get(job_id).runs] for job_id in shares]
    assert ends == [[None], ["preempted"], [None], ["preempted"]]


def test_a_gang_over_its_quota_is_told_the_quota_and_its_numbers(mesh):
    """The nodes have room, so the answer must not blame them."""
    client = mesh.client(as_user="capped")
    set_limit(mesh.client(), "quota", "capped", "gpu", gpu=4, cpu=100)
    first = client.submit(work("gpu", gpu=3))
    reach(client, first, "running")
    gang = client.submit(work("gpu", gpu=1, group=berth.GroupSpec(2, gang=True)))
    assert not waits_for(client, gang, "quota").rejections
    answer = mesh.cli("why", gang).stdout
    assert 'capped\'s quota of nvidia.com/gpu in the pool "gpu": 2 GPUs asked, 3 used, limit 4' in answer
    assert "node" not in answer
    client.cancel(first)
    reach(client, gang, "running")


def test_four_quarters_of_a_gpu_fit_a_quota_of_one_and_a_fifth_waits(mesh):
    client = mesh.client(as_user="quarters")
    set_limit(mesh.client(), "quota", "quarters", "parts", gpu=1)
    set_limit(mesh.client(), "share", "quarters", "parts", gpu=0.5)
    *four, fifth = client.submit_many([work("parts", gpu=0.25)] * 5).ids
    assert [reach(client, job_id, "running").requests["berth/gpu-share"] for job_id in four] == [250] * 4
    summary = waits_for(client, fifth, "quota").summary
    assert 'quota of nvidia.com/gpu in the pool "parts": 0.25 GPUs asked, 1 used, limit 1' in summary
    usage = client.usage(pool="parts")
    assert (usage.used["berth/gpu-share"], usage.dru) == (1000, 2.0)
    assert 0 < usage.past_used["nvidia.com/gpu"] < 1
    used, share, quota = mesh.cli("usage", "quarters", "--pool", "parts").stdout.splitlines()[1].split()[5:8]
    assert (used.split(",")[-1], share, quota) == ("nvidia.com/gpu=1", "nvidia.com/gpu=0.5", "nvidia.com/gpu=1")
    client.cancel(four[0])
    reach(client, fifth, "running")


def test_jobs_are_told_what_is_left_of_shared_gpus_and_start_once_they_ask_for_that(mesh):
    client, long = mesh.client(), {"simulated.berth/duration": "3600"}

    async def submit_gang():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as other:
            gang = berth.GroupSpec(2, gang=True)
            return await other.submit(berth.JobSpec(["work"], gpu=0.7, pool="parts", annotations=long, group=gang))

    reach(client, asyncio.run(submit_gang()), "running")
    half = mesh.cli("run", "-d", "--pool", "parts", "--gpu", "0.5", "--", "work").stdout.strip()
    why = waits_for(client, half, "no_room")
    assert "(most free on one GPU: 0.3, on pair; 0.6 free in all)" in why.summary
    assert "ask for at most 0.3 of one GPU" in why.remedy
    assert "nvidia.com/gpu=0.5" in mesh.cli("get", half).stdout
    client.update(half, requests={"nvidia.com/gpu": 1})
    why = waits_for(client, half, "no_room")
    assert "only parts of shared ones" in why.summary
    assert "--gpu 0.25" in why.remedy
    mesh.cli("update", half, "--gpu", "0.3")
    reach(client, half, "running")
    client.cancel(half)
    reach(client, half, "cancelled")
    client.retry(half, requests={"nvidia.com/gpu": "125m"})
    assert reach(client, half, "running").requests == {"berth/gpu-share": 125}


def test_a_job_that_no_node_could_hold_does_not_use_up_its_users_quota(mesh):
    client = mesh.client(as_user="hopeful")
    set_limit(mesh.client(), "quota", "hopeful", "gpu", gpu=9)
    too_large, small = client.submit_many([work("gpu", gpu=9), work("gpu", gpu=1)]).ids
    reach(client, small, "running")
    assert client.explain(too_large).reason == "no_room"


def test_a_gang_says_when_its_members_fit_only_one_at_a_time(mesh):
    client = mesh.client(as_user="wide")
    gang = client.submit(work("gpu", gpu=8, group=berth.GroupSpec(3, gang=True)))
    why = waits_for(client, gang, "no_room")
    assert "no cluster has room for all 3 members" in why.summary
    assert "Not even an empty cluster" in why.remedy
    assert f"starts with its gang {gang}" in client.explain(next(client.list(group=gang)).id).summary


def test_a_gang_in_a_full_pool_is_not_told_that_room_for_one_member_will_do(mesh):
    client = mesh.client(as_user="wide")
    reach(client, client.submit(work("past", cpu=4)), "running")
    for size, words in ((2, "all others have room too"), (3, "Not even an empty cluster")):
        gang = client.submit(work("past", cpu=2, group=berth.GroupSpec(size, gang=True)))
        assert words in waits_for(client, gang, "no_room").remedy


def test_a_paused_pool_says_so(mesh):
    client = mesh.client()
    client.set_pool_state("gpu", "paused")
    job_id = client.submit(work("gpu"))
    assert "berth pools start gpu" in waits_for(client, job_id, "pool_closed").remedy
    client.set_pool_state("gpu", "active")
    reach(client, job_id, "running")


def test_preemption_takes_the_highest_dru_and_nobody_in_vain(mesh):
    admin, a, b, c = mesh.client(), *(mesh.client(as_user=user) for user in "ABC")
    set_limit(admin, "share", "default", "evict", cpu=10)
    runs = [
        reach(a, a.submit(work("evict", cpu=4, node_selector=f"host={host}")), "running").id
        for host in ("h1", "h2", "h2", "h1")
    ]
    set_limit(admin, "share", "C", "evict", cpu=1000)  # So that it ranks first.
    in_vain = c.submit(work("evict", cpu=8))
    urgent = reach(b, b.submit(work("evict", cpu=4)), "running")
    victim = reach(a, runs[3], "queued")
    assert (urgent.node, [run.end_reason for run in victim.runs]) == ("h1", ["preempted"])
    assert [(job.state, len(job.runs)) for job in a.list(ids=runs[:3])] == [("running", 1)] * 3
    assert c.explain(in_vain).reason == "no_room"
    b.cancel(urgent.id)
    reach(a, victim.id, "running")  # It allows no retry, so the eviction cost it none.


def test_preemption_counts_a_running_gang_once_against_its_users_share(mesh):
    admin, modest, greedy = mesh.client(), mesh.client(as_user="modest"), mesh.client(as_user="greedy")
    set_limit(admin, "share", "modest", "evict", cpu=12)
    set_limit(admin, "share", "greedy", "evict", cpu=8)
    reach(modest, modest.submit(work("evict", cpu=3, group=berth.GroupSpec(2, gang=True))), "running")
    others = greedy.submit_many([work("evict")] * 10).ids
    for job_id in others:
        reach(greedy, job_id, "running")
    # Its DRU is 7/12, which is far enough below the other user's 10/8. With the gang counted twice it is not.
    reach(modest, modest.submit(work("evict")), "running")
    assert [run.end_reason for run in reach(greedy, others[-1], "queued").runs] == ["preempted"]


def test_a_job_is_told_how_long_the_least_run_time_protects_its_victims(mesh):
    admin, early, late = mesh.client(), mesh.client(as_user="early"), mesh.client(as_user="late")
    set_limit(admin, "share", "early", "timed", cpu=1)
    first = reach(early, early.submit(work("timed", cpu=4, time_limit_seconds=7200)), "running").id
    for group in (None, berth.GroupSpec(2, gang=True)):
        job_id = late.submit(work("timed", time_limit_seconds=60, group=group))
        pattern = r"for another 3,[56]\d\d s, until .* the minRunSeconds of 3,600"
        wait_until(lambda job_id=job_id, pattern=pattern: re.search(pattern, late.explain(job_id).summary))
    assert "minRunSeconds" not in late.explain(late.submit(work("timed", cpu=5, time_limit_seconds=60))).summary
    assert [run.end_reason for run in early.get(first).runs] == [None]


def test_a_pools_time_limits_are_shown_and_enforced(mesh):
    client = mesh.client()
    (pool,) = (each for each in client.pools() if each.name == "timed")
    assert (pool.default_time_limit_seconds, pool.max_time_limit_seconds) == (1, 7200)
    assert re.search(r"timed .* 1s +2h", mesh.cli("pools").stdout)
    with pytest.raises(berth.BerthError, match="over the greatest of 7,200 s"):
        client.submit(work("timed", time_limit_seconds=7201))
    with pytest.warns(UserWarning, match="no time limit gets 1 s"):
        given = client.submit(work("timed"))
    moved = client.submit(work("fair", cpu=2, node_selector="berth/pool=timed"))
    with pytest.warns(UserWarning, match="no time limit gets 1 s"):
        client.update([moved], pool="timed")
    for job_id in (given, moved):
        assert [run.end_reason for run in reach(client, job_id, "failed").runs] == ["time_limit"]


def test_a_repeat_is_not_told_of_a_time_limit_that_may_have_been_set_after_its_job(mesh):
    def submit(request_id):
        return mesh.client().submit_many([work("timed", cpu=5)], request_id=request_id)

    first = submit("before")
    assert first.warnings
    assert submit("before") == first
    mesh.kill("submit")  # Only a restart changes a pool's settings.
    again = submit("before")
    assert (again.ids, list(again.warnings), submit("after").warnings) == (first.ids, [], first.warnings)
