"""Capacity, the choice of a cluster and plans, through the services and the command line."""

import json
import re
from collections import Counter

import pytest

from berth import GroupSpec, JobSpec
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach, simulated

LONG = {"simulated.berth/duration": "1000"}
GROUPS = [
    {"name": "small", "cpu": 2, "memory": "7500Mi", "min": 1, "max": 3},
    {"name": "large", "cpu": 4, "memory": "15Gi", "min": 1, "max": 2},
]
PLAN = {
    "kind": "SFPlan",
    "metadata": {"name": "b"},
    "spec": {
        "context": {"requests": {"cpu": 1, "memory": "256Mi"}},
        "templates": [{"action": "clusterSelector", "content": "plan={{ .instance.spec.planId }}"}],
    },
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("selection")
    (folder / "plans.json").write_text(json.dumps(PLAN))
    clusters = [
        simulated(folder, "x", [("x1", {"cpu": 80, "memory": "40Gi"})], labels={"plan": "a", "size": "big"}),
        simulated(folder, "y", [("y1", {"cpu": 60, "memory": "160Gi"})], labels={"plan": "b", "size": "big"}),
        simulated(
            folder, "z", [(f"z{index}", {"cpu": 2, "memory": "7500Mi"}) for index in range(3)], workerGroups=GROUPS
        ),
        simulated(folder, "zz", [("c1", {"cpu": 8})], labels={"plan": "a", "capped": ""}, totalCapacity={"cpu": 3}),
    ]
    plans = [
        {"name": "both", "requests": {"cpu": 1, "memory": "1Gi"}, "clusterSelector": "size={{ .labels.size }}"},
        {"name": "free", "clusterSelector": "!capped"},
    ]
    with Mesh(folder, {"clusters": clusters, "plans": plans, "documents": ["plans.json"]}) as mesh:
        yield mesh


@pytest.fixture
def mesh(shared):
    yield shared
    shared.cancel_all()
    client = shared.client()
    wait_until(lambda: not any(cluster.used["pods"] for cluster in client.clusters()))


def job(**fields):
    return JobSpec(["work"], annotations=LONG, **fields)


def clusters_of(client, ids):
    return Counter(reach(client, job_id, "running").cluster for job_id in ids)


def test_worker_groups_give_the_total(mesh):
    client = mesh.client()
    clusters_of(client, client.submit_many([job(requests={"cpu": 1, "memory": "220Mi"}, cluster_selector="!plan")]).ids)
    table = mesh.cli("clusters").stdout
    assert re.search(r"TOTAL +CURRENT +USED +ALLOCATABLE", table)
    assert re.search(r"z +cpu +14 +6 +1 +13\nz +memory +53220Mi +22500Mi +220Mi +53000Mi\n", table)
    z = next(each for each in mesh.json("clusters") if each["name"] == "z")
    assert (z["total_capacity"]["cpu"], z["allocatable"]["cpu"], z["largest_room"]["cpu"]) == (14_000, 13_000, 2000)


def test_a_bad_selector_no_cluster_and_no_room_are_told_apart(mesh):
    client = mesh.client()
    refused = mesh.cli("run", "-d", "--cluster-selector", "plan in (", "--", "work", check=False)
    assert refused.returncode
    assert "is not a label selector" in refused.stderr
    jobs = [job(cluster_selector="plan=c"), job(cluster_selector="!plan", requests={"cpu": 4})]
    assert [client.explain(each).reason for each in client.submit_many(jobs).ids] == ["no_cluster", "no_room"]


def test_a_plan_from_a_document_gives_requests_and_a_cluster(mesh):
    client = mesh.client()
    job_id = mesh.cli("run", "-d", "--plan", "b", "--", "work").stdout.strip()
    placed = wait_until(lambda: (found := client.get(job_id)).cluster and found)
    assert (placed.cluster, placed.requests["cpu"], placed.requests["memory"]) == ("y", 1000, 2**28)


@pytest.mark.parametrize("calls", [1, 10])
def test_a_burst_under_a_plan_levels_the_clusters(mesh, calls):
    client, one = mesh.client(), job(plan="both", labels={"size": "big"})
    ids = [job_id for _ in range(calls) for job_id in client.submit_many([one] * (40 // calls)).ids]
    # There is room for 60 in y and for 40 in x, so y takes 20 and then they alternate.
    assert clusters_of(client, ids) == {"y": 30, "x": 10}


def test_a_gang_under_a_plan_takes_the_most_allocatable_cluster(mesh):
    client = mesh.client()
    (gang,) = client.submit_many([job(plan="both", labels={"size": "big"}, group=GroupSpec(3, gang=True))]).ids
    assert clusters_of(client, [each.id for each in client.list(group=gang)]) == {"y": 3}


def test_a_job_with_no_requests_takes_the_cluster_with_the_fewest_instances(mesh):
    client = mesh.client()
    clusters_of(client, client.submit_many([job(cluster_selector="plan=a,!capped"), job(cluster_selector="!plan")]).ids)
    assert clusters_of(client, client.submit_many([job(plan="free")]).ids) == {"y": 1}


def test_a_total_below_the_nodes_holds_jobs_back_until_one_ends(mesh):
    client = mesh.client()
    *first, last = client.submit_many([job(cluster_selector="capped", requests={"cpu": 1})] * 4).ids
    assert clusters_of(client, first) == {"zz": 3}
    assert "too little cpu left of the capacity that it states" in client.explain(last).summary
    client.cancel(first[:1])
    reach(client, last, "running")


def test_the_strategy_and_the_default_request_apply_to_every_job(tmp_path):
    clusters = [simulated(tmp_path, name, [("n", {"cpu": cpu})]) for name, cpu in (("a", 10), ("b", 16))]
    config = {"clusterStrategy": "most-allocatable", "percentageOfClustersToSample": 1, "defaultRequests": {"cpu": 1}}
    with Mesh(tmp_path, config | {"clusters": clusters}) as mesh:
        client = mesh.client()
        wait_until(lambda: all(cluster.ready for cluster in client.clusters()))
        # Once a job has run in each, the Sampler has heard from both.
        clusters_of(client, client.submit_many([job(requests={"cpu": 9})] * 2).ids)
        mesh.cancel_all()
        wait_until(lambda: not any(cluster.used["cpu"] for cluster in client.clusters()))
        submission = client.submit_many([job()] * 12)
        assert "charged the default (cpu: 1)" in submission.warnings[0]
        assert set(clusters_of(client, submission.ids)) == {"a", "b"}
        assert sum(cluster.used["cpu"] for cluster in client.clusters()) == 12_000
