"""A label is left out of a job's scheduling key only for as long as nothing looks at it."""

import json

from berth import JobSpec, Manifest
from tests.support.jobs import pod
from tests.support.simulated import reach, simulated
from tests.support.traps import INJECTED


def guard(requirement):
    """Return a pod of the pool `guards` that keeps some pods out of its zone."""
    manifest = pod("guard")
    manifest["metadata"] |= {"annotations": {"berth/pool": "guards"}, "labels": {"tier": "guard"}}
    term = {"topologyKey": "zone", "labelSelector": {"matchExpressions": [requirement]}}
    manifest["spec"]["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    return Manifest(content=json.dumps(manifest).encode(), filename="guard.json")


def test_a_rule_in_another_pool_is_obeyed_by_jobs_that_were_waiting_before_it_came(make_mesh, tmp_path):
    nodes = [("gate", {"cpu": 1}, {"berth/pool": "guards", "zone": "a"}), ("shared", {"cpu": 4}, {"zone": "a"})]
    pools = [{"name": "main"}, {"name": "guards"}]
    config = {"pools": pools, "defaultPool": "main", "clusters": [simulated(tmp_path, "east", nodes)]}
    client = make_mesh(config).client()
    filler = reach(client, client.submit(JobSpec(["work"], requests={"cpu": 4}, labels={"tier": "x"})), "running")
    labels = [{"run": "1"}, {"tier": "web", "role": "noisy"}, {"tier": "web", "role": "quiet"}]
    bare, noisy, quiet = client.submit_many(JobSpec(["work"], requests={"cpu": 1}, labels=each) for each in labels).ids
    rules = [{"key": "tier", "operator": "DoesNotExist"}, {"key": "role", "operator": "In", "values": ["noisy"]}]
    guards = [reach(client, client.submit_files(guard(rule)).ids[0], "running").id for rule in rules]

    client.cancel([filler.id])
    # Under one key with the others, and so with no label, it would be parked by the first rule.
    assert reach(client, quiet, "running").labels == labels[2]
    assert [client.get(each).state for each in (bare, noisy)] == ["queued", "queued"]
    client.cancel(guards)
    assert [reach(client, each, "running").node for each in (bare, noisy)] == ["shared", "shared"]


def test_a_plugin_that_is_not_built_in_sees_every_label(make_mesh, tmp_path):
    nodes = [(f"n{grade}", {"cpu": 8}, {"grade": str(grade)}) for grade in (10, 50, 90)]
    config = {"plugins": {"filter": ["Contested"], "score": [{"name": "Grade", "weight": 100}]}}
    config["clusters"] = [simulated(tmp_path, "east", nodes)]
    client = make_mesh(config, env={"PYTHONPATH": INJECTED}).client()
    for label, node in [("100", "n90"), ("90", "n50"), ("50", "n10")]:
        job = JobSpec(["work"], requests={"cpu": 1}, labels={"contested": label})
        assert reach(client, client.submit(job), "running").node == node
