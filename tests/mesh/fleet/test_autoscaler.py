"""Autoscaling with two copies of each service, a real command and real workers."""

import json
import os
import signal
import sys
from contextlib import suppress
from datetime import datetime

import psutil
import pytest

import berth
from berth_api.v1.autoscaling_pb2 import ListScaleGroupsRequest
from tests.support import scale_command
from tests.support.copies import Copies
from tests.support.mesh import is_alive, wait_until
from tests.support.prometheus import scrape
from tests.support.sharing import set_limit, waits_for
from tests.support.workers import hosts_cluster

MACHINE = {"cpu": 2, "memory": "1Gi"}
REAL = {"name": "real", "cluster": "metal", "minIdle": 1, "maxIdle": 1, "maxSize": 3, "cooldownSeconds": 1}


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autoscaling")
    (folder / "provider").mkdir()
    (folder / "provider" / "actions").touch()
    command = [sys.executable, "-P", scale_command.__file__, folder / "provider", folder / "state"]
    config = {
        "clusters": [hosts_cluster()],
        "pools": [{"name": "default"}, {"name": "spare"}],
        "autoscaling": {"intervalSeconds": 0.2, "action": {"command": command}, "rules": [REAL | {"machine": MACHINE}]},
    }
    mesh = Copies(folder, config, 2, metrics=True)
    try:
        with mesh:
            yield mesh
    finally:
        for pid in workers(mesh).values():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def add_group(mesh):
    """Make rules at run time for empty groups in the pool "spare". In the first cooldown only jobs make them grow."""
    names = []

    def add(name, *settings):
        names.append(name)
        fixed = ("cluster=metal", "pool=spare", "minIdle=1", "maxIdle=1", "cooldownSeconds=3600")
        mesh.cli("autoscale", "set", name, *fixed, "machine.cpu=2", "machine.memory=1Gi", *settings)

    yield add
    for name in names:
        mesh.cli("autoscale", "delete", name)


def workers(mesh):
    """Return the process ids of the command's workers that still run, by name."""
    found = {}
    for file in (mesh.folder / "provider").glob("*.pid"):
        with suppress(ValueError, psutil.Error):
            if is_alive(pid := int(file.read_text())) and file.stem in psutil.Process(pid).cmdline():
                found[file.stem] = pid
    return found


def actions(mesh, *names):
    noted = map(json.loads, (mesh.folder / "provider" / "actions").read_text().splitlines())
    return [action for action in noted if action["group"] in names]


def groups(client):
    return {each.name: each for each in client._transport.call("ListScaleGroups", ListScaleGroupsRequest()).groups}


def spare_job(cpu=1):
    return berth.JobSpec(["true"], pool="spare", requests={"cpu": cpu})


def test_a_backlog_starts_workers_and_the_idle_ones_are_stopped(mesh):
    client, gate = mesh.client(), mesh.folder / "gate"
    wait_until(lambda: groups(client)["real"].idle == 1, timeout=90, interval=0.1)
    script = 'until [ -e "$0" ]; do sleep 0.2; done; echo done'
    job = berth.JobSpec(["sh", "-c", script, str(gate)], requests={"cpu": 1})
    ids = client.submit_many([job] * 8).ids
    wait_until(lambda: len(list(client.list(states=["running"]))) == 6, timeout=90, interval=0.1)
    wait_until(lambda: "at maxSize 3" in groups(client)["real"].reason)
    assert len(workers(mesh)) == 3

    gate.touch()
    ended = client.wait_many(ids, timeout=90)
    assert [(job.state, len(job.runs)) for job in ended] == [("succeeded", 1)] * 8
    wait_until(lambda: len(workers(mesh)) == 1 and groups(client)["real"].size == 1, timeout=90, interval=0.1)
    assert [b"".join(chunk.data for chunk in client.logs(job_id)) for job_id in ids] == [b"done\n"] * 8
    done = actions(mesh, "real")
    assert sum(action["count"] for action in done if action["action"] == "up") == 3
    removed = [host for action in done for host in action.get("states", ())]
    assert [(bool(host["disabled_until"]), host["run_count"]) for host in removed] == [(True, 0)] * 2
    wait_until(lambda: sum(mesh.counts("submit", "autoscale_actions/real/down/done")))
    assert sum(mesh.counts("submit", "autoscale_wanted_hosts/real")) == 1
    pages = [scrape(mesh.metrics_addresses[name]) for name in mesh.copies["submit"]]
    (owner,) = [page for page in pages if ("berth_autoscale_wanted_hosts", "real") in page]
    assert owner["berth_autoscale_wanted_hosts", "real"] == 1
    assert owner["berth_autoscale_actions_total", "down", "real", "done"] >= 1


def test_a_host_that_never_joins_is_given_up_and_the_next_group_is_asked(mesh, add_group):
    """Until its deadline the promised host counts as capacity, so no second one is asked for."""
    add_group("g1", "arrivalSeconds=6")
    add_group("g2")
    client = mesh.client()
    job_id = client.submit(spare_job())
    wait_until(lambda: groups(client)["g1"].last_action.outcome == "done", interval=0.1)
    for submit in mesh.copies["submit"]:  # Whichever takes over must know of the request.
        mesh.kill(submit)
    mesh.restore()
    wait_until(lambda: actions(mesh, "g2"))
    assert [(action["group"], action["count"]) for action in actions(mesh, "g1", "g2")] == [("g1", 1), ("g2", 1)]

    wait_until(lambda: groups(client)["g2"].reason == "waiting for 1 host to join", interval=0.1)
    first, second = (
        json.loads(mesh.cli("autoscale", "-o", "json", env={"BERTH_ADDRESS": mesh.addresses[submit]}).stdout)[:2]
        for submit in mesh.copies["submit"]
    )
    assert first == second
    assert [group["promised"] for group in first] == [0, 1]
    asked = [datetime.fromisoformat(group["last_action"]["start_time"]) for group in first]
    assert (asked[1] - asked[0]).total_seconds() >= 6
    why = mesh.cli("why", job_id).stdout
    assert 'the request for 1 host in the group "g1" failed (1 did not join within 6 s)' in why
    assert 'waiting for 1 host to join the group "g2"' in why
    assert "Estimated start: unknown. An autoscaler may add a node for it" in why


def test_only_jobs_that_could_start_count_and_they_are_packed(mesh, add_group):
    client = mesh.client()
    set_limit(client, "quota", "ann", "spare", cpu=5)
    (job_id, *_) = mesh.client(as_user="ann").submit_many([spare_job("100m")] * 100).ids
    waits_for(client, job_id, "no_room")
    client.set_pool_state("spare", "paused")
    add_group("packed")
    wait_until(lambda: groups(client)["packed"].HasField("advice_time"), interval=0.1)
    assert not groups(client)["packed"].HasField("last_action")
    client.set_pool_state("spare", "active")
    wait_until(lambda: groups(client)["packed"].reason == "waiting for 3 hosts to join", interval=0.1)
    assert [action["count"] for action in wait_until(lambda: actions(mesh, "packed"))] == [3]


def test_a_command_that_fails_is_shown(mesh, add_group):
    add_group("broken")
    client = mesh.client(as_user="bob")
    job_id = client.submit(spare_job())
    wait_until(lambda: "the command exited with status 1" in client.explain(job_id).summary, interval=0.1)
    assert "provider" not in client.explain(job_id).summary
    table = mesh.cli("autoscale").stdout
    assert "+1/failed" in table
    assert "the provider has no machines" in table
    with pytest.raises(berth.AccessDeniedError):
        groups(client)


def test_a_rule_is_checked_changed_and_reset(mesh):
    for setting, message in (
        ("maxidle=3", 'did you mean "maxIdle"?'),
        ("minIdle=2", "maxIdle is below minIdle"),
        ("cluster=west", 'unknown cluster "west"'),
    ):
        assert message in mesh.cli("autoscale", "set", "real", setting, check=False).stderr
    changed = json.loads(
        mesh.cli("autoscale", "set", "real", "maxSize=", "machine.labels.a.b/c=d", "-o", "json").stdout
    )
    assert (changed["rule"]["maxSize"], changed["rule"]["machine"]["labels"]) == (None, {"a.b/c": "d"})
    mesh.cli("autoscale", "reset", "real")
    assert json.loads(groups(mesh.client("submit-1"))["real"].rule)["maxSize"] == 3
