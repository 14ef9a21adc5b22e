"""Why a pool's jobs wait, where room is free or stranded, and emptying a node."""

import asyncio
import json
import signal
from collections import Counter

import pytest

import berth
from berth_api.v1.admin_pb2 import SetCordonRequest
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import journal, reach, simulated
from tests.support.users import client_with, make_token

GPU = "nvidia.com/gpu"
NODES = ("a", "b")


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glance")
    cluster = simulated(folder, "east", [(name, {"cpu": 32, GPU: 4}) for name in NODES])
    with Mesh(folder, {"clusters": [cluster]}) as mesh:
        yield mesh


@pytest.fixture
def client(mesh):
    client = mesh.client()
    open_only(client, NODES)
    wait_until(lambda: not client.clusters()[0].run_count)
    return client


def open_only(client, names):
    for node in NODES:
        client._transport.call("SetCordon", SetCordonRequest(cluster="east", node=node, cordoned=node not in names))
    wait_until(lambda: {node.name for node in client.nodes().nodes if not node.cordoned} == set(names))


def job(cpu=1, gpus=0, stop_seconds=0, **fields):
    annotations = {"simulated.berth/duration": "3600", "simulated.berth/stop-seconds": str(stop_seconds)}
    return berth.JobSpec(["work"], requests={"cpu": cpu, GPU: gpus}, annotations=annotations, **fields)


def place_on_a(client, *jobs):
    open_only(client, ["a"])
    ids = [reach(client, job_id, "running").id for job_id in client.submit_many(jobs).ids]
    open_only(client, NODES)
    return ids


def test_a_pool_s_causes_are_those_of_its_jobs_and_tell_others_no_secret(mesh, client):
    client.set_limit("quota", "bob", amounts={"count": 3})
    with client_with(mesh, make_token(mesh, "bob")) as bob:
        (running,) = place_on_a(client, job(cpu=30, name="secret"))
        client.submit_many([job(node_selector="disk=ssd")] * 2 + [job(after=running)])
        client.hold(client.submit(job(cpu=99)))
        client.submit(job(cpu=99, group=berth.GroupSpec(6, parallelism=2)))
        client.submit(job(cpu=20, group=berth.GroupSpec(3, gang=True)))
        open_only(client, [])
        bob.submit_many([job()] * 9)
        expected = {"no_room": 10, "quota": 6, "parallelism": 4, "dependency": 1, "held": 1}
        wait_until(lambda: {cause.reason: cause.count for cause in client.explain_pool().causes} == expected)

        found, queued = client.explain_pool(), list(client.list(states=["queued"]))
        assert Counter(client.explain(each.id).reason for each in queued) == expected
        assert (found.waiting, found.unexamined) == (len(queued), 0)
        assert [cause.count for cause in found.causes] == [10, 6, 4, 1, 1]
        for cause in found.causes:
            assert cause.remedy
            assert {client.explain(each.job_id).reason for each in cause.examples} == {cause.reason}

        client.cancel([each.id for each in queued if each.group_id])
        assert "secret" in repr(client.explain_pool())
        seen = bob.explain_pool()
        assert "secret" not in repr(seen)
        assert [(each.reason, each.count) for each in seen.causes[:2]] == [("quota", 6), ("no_room", 5)]
        assert [(each.user, each.count) for each in seen.causes[1].examples] == [("bob", 3)]
        assert seen.causes[2].examples[0].remedy.startswith("Only ")
    assert "berth quota set bob" in mesh.cli("why", "--pool", found.pool).stdout
    with pytest.raises(berth.NotFoundError, match="there is no pool"):
        client.explain_pool("nowhere")


def test_nodes_show_their_free_room_and_the_gpus_that_lack_cpu(mesh, client):
    place_on_a(client, job(cpu=8, gpus=1), job(cpu=19))
    a, b = client.nodes(brief=True).nodes
    assert (a.free["cpu"], a.free[GPU], a.stranded_gpus, a.stranded_by, a.gpus) == (5000, 3, 2, "cpu", ())
    assert (b.free[GPU], b.stranded_gpus, b.stranded_by) == (4, 0, None)
    (cluster,) = client.clusters()
    assert (cluster.free["cpu"], cluster.free[GPU], cluster.stranded_gpus) == (37_000, 7, 2)
    shown = mesh.cli("nodes", "--sort", "free")
    assert [line.split()[1] for line in shown.stdout.splitlines()[1:]] == ["b", "a"]
    assert "2 free GPUs are stranded: 2 on east/a (too little cpu)" in shown.stderr


def test_a_drain_moves_what_it_can_and_names_what_is_left(mesh, client):
    movable, fixed, once = place_on_a(client, job(movable=True), job(), job(at_most_once=True))
    failed = mesh.cli("drain", "a", "--wait", "--reason", "a new fan", "-o", "json", check=False)
    assert (failed.returncode, json.loads(failed.stdout)["moved"]) == (3, [movable])
    assert f"job {fixed}: it did not opt in" in failed.stderr
    assert f"job {once}: it may run at most once" in failed.stderr

    with pytest.raises(berth.DrainError) as caught:
        client.drain("east/a", wait=True, force=True)
    assert [each.subject for each in caught.value.drain.left] == [once]
    with pytest.raises(berth.DrainError) as caught:
        client.drain("a", wait=True, timeout=0)
    assert caught.value.reason == "TIMED_OUT"

    async def drain_while_the_last_ends():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as other:
            return (await asyncio.gather(other.drain("a", wait=True, timeout=60), other.cancel(once)))[0]

    assert asyncio.run(drain_while_the_last_ends()).empty
    assert client.drain("a", wait=True).plan_ids == ()
    for job_id in (movable, fixed):
        assert journal(mesh, "east", job_id) == [("start", "a"), ("end", "a"), ("start", "b")]


def test_a_job_with_no_room_elsewhere_stays(client):
    (job_id,) = place_on_a(client, job(movable=True))
    open_only(client, ["a"])
    with pytest.raises(berth.DrainError, match=f"job {job_id}: no other node"):
        client.drain("a", wait=True)
    assert len(client.get(job_id).runs) == 1


def test_a_repeated_drain_follows_the_first_one_s_plan_and_an_interrupt_leaves_it_running(mesh, client):
    (job_id,) = place_on_a(client, job(movable=True, stop_seconds=3600))
    started = client.drain("a")
    assert (started.empty, started.moving) == (False, (job_id,))
    assert wait_until(lambda: [node.name for node in client.nodes().nodes if node.room_held]) == ["b"]
    with mesh.spawn("drain", "a", "--wait") as waiting:
        assert waiting.stdout.readline() == "cordoned node east/a\n"
        waiting.send_signal(signal.SIGINT)
        _, said = waiting.communicate(timeout=30)
    assert waiting.returncode == 130
    assert "stays cordoned" in said
    assert f"berth moves watch {started.plan_ids[0]}" in said
    assert (client.plans()[0].id, client.plans()[0].state) == (started.plan_ids[0], "running")
    mesh.cli("nodes", "give-up", "east/a", "--fail")
