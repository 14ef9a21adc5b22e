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
    """Three users, whose jobs differ in shape, compete for the 160 CPUs of FAIR_NODES with long queues."""
    admin.set_pool_state("fair", "paused")
    sweeps = {}
    for user, share in _SHARES.items():
        set_limit(admin, "share", user, "fair", cpu=share)
        sweeps[user] = client_of(user).submit(work("fair", 0.4, memory=f"{share}Mi", group=berth.GroupSpec(5000)))
    admin.set_pool_state("fair", "active")
    wait_until(lambda: admin.usage(pool="fair", whole_pool=True).queued < 15_000 - 1600, timeout=120, interval=0.2)
    admin.set_pool_state("fair", "paused")
    started = Counter({user: 5000 - admin.usage(user, pool="fair").queued for user in _SHARES})
    for user, share in _SHARES.items():
        assert abs(started[user] / started.total() / (share / 8) - 1) < 0.05, started
    admin.cancel(sweeps.values())
    admin.wait_many(sweeps.values(), timeout=60)
    admin.set_pool_state("fair", "active")
