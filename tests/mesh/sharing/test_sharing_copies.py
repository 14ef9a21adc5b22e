"""Shares, quotas and preemption with two copies of each service."""

import pytest

import berth
from tests.support.copies import Copies
from tests.support.mesh import wait_until
from tests.support.sharing import FAIR_NODES, assert_split_follows_shares, set_limit, waits_for, work
from tests.support.simulated import journal, reach, simulated

GPU = "nvidia.com/gpu"
EAGER = {"intervalSeconds": 0.1}


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    nodes = [
        *FAIR_NODES,
        ("lone", {"cpu": 4}, {"berth/pool": "lone"}),
        *((name, {"cpu": 8, GPU: 8}, {"berth/pool": "gpu", "host": name}) for name in ("g1", "g2")),
    ]
    pools = [
        {"name": "fair"},
        {"name": "lone", "preemption": EAGER},
        {"name": "gpu", "druMode": "gpu", "preemption": EAGER},
    ]
    config = {"clusters": [simulated(folder, "east", nodes)], "pools": pools, "defaultPool": "fair"}
    with Copies(folder, config, 2) as mesh:
        yield mesh


def test_the_split_holds_with_two_submits(mesh):
    submits = {"ann": "submit-0", "bob": "submit-1", "cat": "submit-1"}
    assert_split_follows_shares(mesh.client(), lambda user: mesh.client(submits[user], as_user=user))


def test_either_submit_knows_a_jobs_place(mesh):
    _, second = mesh.client().submit_many([work("fair", cpu=99)] * 2).ids
    clients = [mesh.client(submit) for submit in mesh.copies["submit"]]
    wait_until(lambda: [client.explain(second).place for client in clients] == [2, 2])


def test_a_victim_does_not_get_its_place_back(mesh):
    """Another Decision sees the requeued victim, so a hold must keep the freed room for the urgent job."""
    client = mesh.client(as_user="victim")
    set_limit(mesh.client(), "share", "victim", "lone", cpu=4)
    victim = reach(client, client.submit(work("lone", cpu=4, priority=1, stop_seconds=1.5)), "running").id
    set_limit(mesh.client(), "share", "boss", "lone", cpu=16)
    urgent = mesh.client(as_user="boss").submit(work("lone", cpu=4, priority=99))
    started = reach(mesh.client(), urgent, "running")
    waits_for(client, victim, "no_room")
    (run,) = client.get(victim).runs
    assert run.end_reason == "preempted"
    assert run.end_time <= started.runs[0].start_time
    assert [event for event, node in journal(mesh, "east") if node == "lone"] == ["start", "end", "start"]


def test_an_evicted_gang_gives_its_quota_back(mesh):
    """At every step, usage equals the sum over the runs that still have room."""
    admin, team = mesh.client(), mesh.client(as_user="evicted")
    set_limit(admin, "quota", "evicted", "gpu", gpu=8)
    set_limit(admin, "share", "evicted", "gpu", gpu=4)
    members = berth.GroupSpec(2, gang=True)
    gang = team.submit(work("gpu", gpu=4, stop_seconds=1.5, node_selector="host=g1", group=members))
    wait_until(lambda: [job.state for job in team.list(group=gang)] == ["running"] * 2)
    # It ranks before the evicted gang, but by too little to evict that itself.
    following = team.submit(work("gpu", gpu=8, priority=60, node_selector="host=g2"))
    waits_for(team, following, "quota")

    def open_gpus():
        jobs = team.list(user="evicted")
        return sum(8 if job.id == following else 4 for job in jobs if job.runs and not job.runs[-1].end_time)

    def usage_is_true_and(condition):
        before, used, after = open_gpus(), team.usage(pool="gpu").used.get(GPU, 0), open_gpus()
        assert used <= 8
        assert before != after or used == before or team.usage(pool="gpu").used.get(GPU, 0) == before
        return condition()

    rival = mesh.client(as_user="rival").submit(work("gpu", gpu=8, node_selector="host=g1"))
    wait_until(lambda: admin.explain(rival).reason == "room_kept" or admin.get(rival).runs)
    for name in mesh.copies["commit"]:
        mesh.kill(name)
    mesh.restore()
    wait_until(lambda: usage_is_true_and(lambda: admin.get(rival).state == "running"))
    assert [[run.end_reason for run in job.runs] for job in team.list(group=gang)] == [["preempted"]] * 2
    wait_until(lambda: usage_is_true_and(lambda: team.get(following).state == "running"))
