"""Capacity, the choice of a cluster and plans, through the services and the command line."""

import asyncio
import json
import re
from collections import Counter
from datetime import datetime, timedelta

import pytest

from berth import AsyncClient, GroupSpec, JobSpec
from tests.support.mesh import Mesh, wait_until
from tests.support.sharing import waits_for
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


def big(cpu, limit=0, **fields):
    """For the clusters x and y, which have one node each, of 80 and of 60 CPUs."""
    return job(**{"cluster_selector": "size=big"} | fields, requests={"cpu": cpu}, time_limit_seconds=limit)


def starts_after(why, run, seconds):
    """The grace of 30 s comes after each limit, and an estimate is rounded up."""
    return (
        timedelta(0) <= why.estimated_start_time - run.start_time - timedelta(seconds=seconds) <= timedelta(seconds=1)
    )


def test_estimated_starts_follow_the_time_limits_in_two_clusters(mesh):
    client = mesh.client()
    in_x, in_y = (reach(client, client.submit(each), "running").runs[0] for each in (big(80, 570), big(60, 870)))
    first, second = client.submit_many([big(60, 3570), big(60, 170)]).ids
    only_x = client.submit(big(60, 70, cluster_selector="size=big,plan=a"))
    gang = client.submit(big(30, 70, group=GroupSpec(2, gang=True), priority=1))
    sweep = client.submit(big(80, 70, group=GroupSpec(3, parallelism=1), priority=0))
    members = [member.id for member in client.list(group=sweep)]
    expected = {
        first: (in_x, 600),
        second: (in_y, 900),
        gang: (in_y, 900 + 200),
        next(client.list(group=gang)).id: (in_y, 900 + 200),
        only_x: (in_x, 600 + 3600),
        sweep: (in_x, 600 + 3600 + 100),
        members[2]: (in_x, 600 + 3600 + 300),
    }
    for job_id, (run, seconds) in expected.items():
        assert starts_after(why := client.explain(job_id), run, seconds), (job_id, why)

    told = mesh.json("why", second)
    assert datetime.fromisoformat(told["estimated_start_time"]) == client.explain(second).estimated_start_time
    assert "every job runs to its time limit" in told["estimate_note"]

    async def ask():
        async with AsyncClient(state_dir=mesh.state_dir) as other:
            return await other.explain(first)

    assert starts_after(asyncio.run(ask()), in_x, 600)
    with mesh.spawn(
        "run", "--cpu", "70", "--cluster-selector", "size=big", "--priority", "99", "--", "work"
    ) as waiting:
        line = next(line for line in waiting.stderr if "Estimated" in line)
        waiting.kill()
    assert re.match(r"berth: Estimated start: [\d-]+ [\d:]+ \(in \d+m\)\. This assumes", line)


def test_a_start_that_cannot_be_known_has_its_cause_instead(mesh):
    client, ann, bob = mesh.client(), mesh.client(as_user="ann"), mesh.client(as_user="bob")

    def has_cause(asker, job_id, words):
        why = wait_until(lambda: words in (why := asker.explain(job_id)).estimate_note and why)
        return why.estimated_start_time is None

    endless = reach(ann, ann.submit(big(80)), "running").id
    own, too_large, other = ann.submit(big(70, 60)), ann.submit(big(90, 60)), bob.submit(big(70, 60))
    assert has_cause(ann, own, f"No run in its pool has a time limit (job {endless} has none)")
    assert has_cause(bob, other, "No run in its pool has a time limit, so")
    assert has_cause(ann, too_large, "could not hold it")

    reach(bob, bob.submit(big(60, 600)), "running")
    assert has_cause(ann, own, f"Runs with no time limit are in its way (job {endless} has none).")
    assert has_cause(bob, other, "Runs with no time limit are in its way.")
    assert has_cause(ann, too_large, "could not hold it")
    ahead, behind = bob.submit_many([big(60), big(60, 60)]).ids
    assert has_cause(bob, behind, f"ahead of it, and would take its room (job {ahead} has none)")
    assert bob.explain(ahead).estimated_start_time
    assert has_cause(ann, ahead, "Only bob or an administrator")
    assert has_cause(bob, bob.submit(big(1, after=ahead)), "It waits for other jobs")
    assert has_cause(bob, bob.submit(job(requests={"cpu": 70})), 'The cluster "zz" might take it, and states less')
    assert has_cause(ann, endless, "It is not waiting")

    client.set_pool_state("default", "paused")
    try:
        waits_for(bob, ahead, "pool_closed")
        assert "Estimated start: unknown. Its pool starts no jobs." in mesh.cli("why", ahead).stdout
    finally:
        client.set_pool_state("default", "active")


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
