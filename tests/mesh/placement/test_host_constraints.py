from collections import Counter

import pytest

from berth import BerthError, JobSpec
from tests.support.mesh import wait_until
from tests.support.simulated import reach, simulated


def test_jobs_and_pools_ask_for_constraints_and_fitness(make_mesh, tmp_path):
    nodes = [(name, {"cpu": 16}, {"zone": name[0]}) for name in ("a1", "a2", "a3", "b1", "c1")]
    nodes += [(name, {"cpu": 16}, {"berth/pool": name[:-1]}) for name in ("solo1", "solo2", "tight1", "tight2")]
    pools = [
        {"name": "default"},
        {"name": "solo", "hostConstraints": "ExclusiveHost"},
        {"name": "tight", "fitness": "bin-pack"},
    ]
    client = make_mesh({"pools": pools, "clusters": [simulated(tmp_path, "east", nodes)]}).client()

    def submit(count, pool="", **settings):
        annotations = {f"berth/{key.replace('_', '-')}": value for key, value in settings.items()}
        job = JobSpec(["true"], requests={"cpu": 1}, annotations=annotations, pool=pool)
        return client.submit_many([job] * count).ids

    def nodes_of(ids):
        return [reach(client, each, "running").node for each in ids]

    def waits(job_id, reason):
        wait_until(lambda: reason in client.explain(job_id).summary)

    (alone,) = submit(1, host_constraints="ExclusiveHost, HostAttrValue(value=a1)")
    assert nodes_of([alone]) == ["a1"]
    (follower,) = submit(1, host_constraints="HostAttrValue(value=a1)")
    waits(follower, "taken by a job with ExclusiveHost")
    client.cancel(alone)
    assert nodes_of([follower]) == ["a1"]

    balanced = nodes_of(submit(9, host_constraints="BalancedHostAttr(set=web, attribute=zone)", fitness="bin-pack"))
    assert Counter(node[0] for node in balanced) == {"a": 3, "b": 3, "c": 3}
    *unique, extra = submit(4, host_constraints="UniqueHostAttr(set=db, attribute=zone)")
    assert sorted(node[0] for node in nodes_of(unique)) == ["a", "b", "c"]
    waits(extra, 'has a job of the set "db"')
    assert nodes_of(submit(2, soft_host_constraints="HostAttrValue(attribute=zone, value=c)")) == ["c1", "c1"]

    *solo, third = submit(3, "solo")
    assert sorted(nodes_of(solo)) == ["solo1", "solo2"]
    waits(third, "needs a host to itself")
    (packed,) = set(nodes_of(submit(4, "tight")))
    assert nodes_of(submit(1, "tight", fitness="spread")) != [packed]

    with pytest.raises(BerthError, match=r"berth/host-constraints.*needs a set"):
        submit(1, host_constraints="UniqueHostAttr")
