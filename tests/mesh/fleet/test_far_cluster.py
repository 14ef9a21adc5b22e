"""A mesh with a near cluster and one behind a long link."""

import berth
from tests.support.copies import Copies
from tests.support.gang_jobs import members_of, submit_gang
from tests.support.long_link import LongLink
from tests.support.mesh import wait_until
from tests.support.simulated import reach, simulated

FOREVER = ["sleep", "3600"]


def test_jobs_fill_the_near_cluster_first_and_reach_the_far_one_when_they_must(tmp_path):
    clusters = [
        simulated(tmp_path, name, [(f"{name}-1", {"cpu": cpus}, {"site": name})], labels={"site": name})
        for name, cpus in (("near", 8), ("far", 32))
    ]
    mesh = Copies(tmp_path, {"clusters": clusters, "percentageOfClustersToSample": 100})
    with LongLink(mesh.addresses["agent-far"], round_trip=0.1) as link:
        mesh.config["services"]["agents"]["far"] = link.address
        mesh.configure()
        with mesh:
            client = mesh.client()

            def clusters_of(*specs):
                return [reach(client, job_id, "running").cluster for job_id in client.submit_many(specs).ids]

            def is_known_to_be_far():
                clusters_of(berth.JobSpec(FOREVER, requests={"cpu": "1m"}, cluster_selector="site=far"))
                return "cluster far counts as far" in mesh.log("sampler-0")

            wait_until(is_known_to_be_far)
            plain = berth.JobSpec(FOREVER, requests={"cpu": 1})
            by_node = berth.JobSpec(FOREVER, requests={"cpu": 1}, node_selector="site=far")
            assert clusters_of(plain, by_node, plain) == ["near", "far", "near"]

            gang = submit_gang(client, 2, {"command": FOREVER, "resources": {"requests": {"cpu": 4}}})
            assert [reach(client, each.id, "running").cluster for each in members_of(client, gang)] == ["far"] * 2
            assert sorted(clusters_of(*[plain] * 10)) == ["far"] * 4 + ["near"] * 6
