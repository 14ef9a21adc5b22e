"""Room that preemption frees goes to the job for which it was freed. EVICTION_TRIES sets how many tries are made."""

import os
from collections import Counter

import pytest

import berth
from tests.support.mesh import Mesh, wait_until
from tests.support.sharing import set_limit, work
from tests.support.simulated import simulated

TRIES = int(os.environ.get("EVICTION_TRIES", "10"))
POOLS = [f"try-{number}" for number in range(TRIES)]


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    """Each try has a pool and a node to itself."""
    folder = tmp_path_factory.mktemp("freed")
    nodes = [(pool, {"cpu": 8}, {"berth/pool": pool}) for pool in POOLS]
    pools = [{"name": pool, "preemption": {"intervalSeconds": 1}} for pool in POOLS]
    with Mesh(
        folder, {"clusters": [simulated(folder, "east", nodes)], "pools": pools, "defaultPool": POOLS[0]}
    ) as mesh:
        for pool in POOLS:
            set_limit(mesh.client(), "share", "default", pool, cpu=1)
        yield mesh


@pytest.mark.parametrize("group", [None, berth.GroupSpec(2, gang=True)], ids=["jobs", "gangs"])
def test_two_users_with_equal_shares_split_a_full_node_with_exactly_four_evictions(mesh, group):
    a, b = (mesh.client(as_user=user) for user in "AB")
    eight = [work(pool, group=group) for pool in POOLS for _ in range(4 if group else 8)]

    def members(client, ids):
        return [job for each in ids for job in client.list(group=each)] if group else list(client.list(ids=ids))

    def running(client, ids):
        return Counter(job.pool for job in members(client, ids) if job.state == "running")

    first = list(a.submit_many(eight).ids)
    wait_until(lambda: running(a, first) == dict.fromkeys(POOLS, 8), timeout=120, interval=0.2)
    second = list(b.submit_many(eight).ids)
    even = dict.fromkeys(POOLS, 4)
    wait_until(lambda: running(b, second) == even == running(a, first), timeout=120, interval=0.2)

    jobs = members(a, first) + members(b, second)
    evictions = Counter(job.pool for job in jobs for run in job.runs if run.end_reason == "preempted")
    assert Counter(evictions.values()) == {4: TRIES}
