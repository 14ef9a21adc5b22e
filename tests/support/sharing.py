"""Steps that the tests of sharing the fleet have in common."""

from collections import Counter

import berth
from tests.support.mesh import wait_until

FAIR_NODES = [(f"fair-{number}", {"cpu": 16}, {"berth/pool": "fair"}) for number in range(10)]
_SHARES = {"ann": 1, "bob": 2, "cat": 5}


def work(pool, seconds=3600, stop_seconds=0, gpu=0, cpu=1, memory="1Mi", **fields):
    script = {"simulated.berth/duration": str(seconds), "simulated.berth/stop-seconds": str(stop_seconds)}
    requests = {"cpu": cpu, "memory": memory, "nvidia.com/gpu": gpu}
    return berth.JobSpec(["work"], pool=pool, requests=requests, annotations=script, **fields)


def set_limit(client, kind, user, pool, **amounts):
    client.set_limit(kind, user, amounts=amounts, pool=pool, reason="a test")


def waits_for(client, job_id, reason):
    return wait_until(lambda: (why := client.explain(job_id)).reason == reason and why)


def assert_split_follows_shares(admin, client_of):
    """Three users, whose jobs differ in shape, compete for the 160 CPUs of FAIR_NODES with long queues.

    No job ends by itself. Each round frees some room at once, and the split is checked when the pool is full again.
    """
    fair = {user: 160 * share // 8 for user, share in _SHARES.items()}
    admin.set_pool_state("fair", "paused")
    sweeps, started = [], set()
    for user, share in _SHARES.items():
        set_limit(admin, "share", user, "fair", cpu=share)
        sweeps.append(client_of(user).submit(work("fair", memory=f"{share}Mi", group=berth.GroupSpec(1500))))

    def running_once_full():
        jobs = [job for sweep in sweeps for job in admin.list(group=sweep, states=["running"])]
        return len(jobs) == 160 and jobs

    for eighths_kept in (0, 2, 6, 3, 7, 0, 2, 0):
        admin.set_pool_state("fair", "active")
        running = wait_until(running_once_full, timeout=120, interval=0.05)
        ids = {user: [job.id for job in running if job.user == user] for user in fair}
        assert all(abs(len(ids[user]) - fair[user]) <= 4 for user in fair), Counter(job.user for job in running)
        started.update((job.user, job.id) for job in running)
        # While the pool is paused, its queue hears of all these ends before it hands out their room.
        admin.set_pool_state("fair", "paused")
        ending = [job_id for user in fair for job_id in ids[user][fair[user] * eighths_kept // 8 :]]
        admin.cancel(ending)
        admin.wait_many(ending, timeout=120)
    starts = Counter(user for user, _ in started)
    assert all(abs(starts[user] / starts.total() / (fair[user] / 160) - 1) < 0.05 for user in fair), starts
    admin.cancel(sweeps)
    admin.wait_many(sweeps, timeout=120)
    admin.set_pool_state("fair", "active")
