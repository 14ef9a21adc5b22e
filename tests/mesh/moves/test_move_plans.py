"""Making, reviewing and applying plans of moves, through the command line and the clients."""

import asyncio
import json

import pytest

import berth
from berth_api.v1.admin_pb2 import SetCordonRequest
from berth_api.v1.moves_pb2 import ListPlansRequest
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import journal, reach, simulated
from tests.support.users import client_with, make_token

NODES = ("a", "b", "c")


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    cluster = simulated(folder, "east", [(name, {"cpu": 64, "nvidia.com/gpu": 8}) for name in NODES])
    with Mesh(folder, {"clusters": [cluster]}) as mesh:
        yield mesh


@pytest.fixture
def client(mesh):
    client = mesh.client()
    open_only(client, NODES)
    return client


def open_only(client, names):
    for node in NODES:
        client._transport.call("SetCordon", SetCordonRequest(cluster="east", node=node, cordoned=node not in names))
    wait_until(lambda: {node.name for node in client.nodes(cluster="east").nodes if not node.cordoned} == set(names))


def job(gpus, movable=True, stop_seconds=0, **fields):
    annotations = {"simulated.berth/duration": "3600", "simulated.berth/stop-seconds": str(stop_seconds)}
    return berth.JobSpec(
        ["work"], requests={"nvidia.com/gpu": gpus}, movable=movable, annotations=annotations, **fields
    )


def place(client, **by_node):
    """Run jobs on given nodes without tying them there, and return their ids."""
    ids = []
    for node, jobs in by_node.items():
        open_only(client, [node])
        for job_id in client.submit_many(jobs).ids:
            assert reach(client, job_id, "running").node == node
            ids.append(job_id)
    open_only(client, NODES)
    return ids


def report(mesh, *arguments):
    return json.loads(mesh.cli("moves", *arguments, "-o", "json").stdout)


def move_file(*moves, **limits):
    entries = [{"pod": pod, "workload": "any", "from": source, "to": target} for pod, source, target in moves]
    return json.dumps({"moves": entries, "limits": limits})


def carry_out(client, plan, **options):
    client.apply_plan(plan.id, **options)
    *_, last = client.watch_plan(plan.id)
    assert last.state == "succeeded", last


def test_enough_gpus_are_free_but_not_on_one_node(mesh, client):
    ids = place(client, a=[job(4), job(2), job(1)], b=[job(4), job(2)], c=[job(4), job(2), job(1)])
    waiting = client.submit(job(4))
    wait_until(lambda: client.explain(waiting).rejections)
    why = mesh.cli("why", waiting).stdout
    assert "too few GPUs free (most free: 2, on b; 4 free in all)" in why

    plan = report(mesh, "plan", "--make-room", waiting)
    assert (plan["state"], len(plan["moves"])) == ("proposed", 2)
    assert all(len(client.get(each).runs) == 1 for each in ids)
    assert client.get(waiting).state == "queued"

    assert "succeeded, with 2 of 2 moves done" in mesh.cli("moves", "apply", plan["id"]).stdout
    assert reach(client, waiting, "running").node in plan["gain"].split()
    for move in plan["moves"]:
        there, back = move["source"], move["target"]
        assert journal(mesh, "east", move["subject"]) == [("start", there), ("end", there), ("start", back)]
    assert sum(len(client.get(each).runs) for each in ids) == len(ids) + 2


def test_a_drain_leaves_jobs_that_did_not_opt_in_unless_forced(mesh, client):
    willing, unwilling = place(client, a=[job(1), job(1, movable=False)])
    gentle = client.plan_moves(drain="a")
    assert [move.subject for move in gentle.moves] == [willing]
    assert [(each.subject, each.node) for each in gentle.fixed] == [(unwilling, "a")]
    assert "did not opt in with berth/movable" in mesh.cli("moves", "show", gentle.id).stdout
    assert not any(node.cordoned for node in client.nodes().nodes)

    assert client.cancel_plan(gentle.id).state == "cancelled"
    assert mesh.cli("moves", "watch", gentle.id, check=False).returncode == 4
    forced = report(mesh, "plan", "--drain", "east/a", "--force", "--max-per-batch", 1)
    assert [move["batch"] for move in forced["moves"]] == [1, 2]
    assert report(mesh, "apply", forced["id"], "--stream", "--detach")["stream"]
    assert json.loads(mesh.cli("moves", "watch", forced["id"], "-o", "json").stdout.splitlines()[-1])["done_count"] == 2
    assert {client.get(each).node for each in (willing, unwilling)} <= {"b", "c"}


def test_a_sweep_is_one_workload_and_a_gang_is_fixed(client):
    open_only(client, ["a"])
    sweep = client.submit(job(1, group=berth.GroupSpec(3)))
    gang = client.submit(job(1, group=berth.GroupSpec(2, gang=True)))
    wait_until(lambda: sum(len(list(client.list(group=each, states=["running"]))) for each in (sweep, gang)) == 5)
    open_only(client, NODES)
    plan = client.plan_moves(drain="a", max_per_workload=1)
    assert [(move.workload, move.batch) for move in plan.moves] == [(f"sweep {sweep}", n) for n in (1, 2, 3)]
    assert [f"gang {gang}" in each.reason for each in plan.fixed] == [True, True]


def test_room_is_made_for_a_whole_gang(client):
    place(client, a=[job(2)], b=[job(2)], c=[job(2)])
    gang = client.submit(job(8, group=berth.GroupSpec(2, gang=True)))
    with pytest.raises(berth.InvalidRequestError, match=f"Make room for {gang}"):
        client.plan_moves(make_room=next(client.list(group=gang)).id)
    plan = client.plan_moves(make_room=gang)
    assert len(plan.moves) == 2
    carry_out(client, plan)
    reach(client, gang, "running")


def test_making_room_finds_the_cluster_where_moves_help(tmp_path):
    size = {"cpu": 64, "nvidia.com/gpu": 8}
    clusters = [
        simulated(tmp_path, "dry", [("d", {"cpu": 1})]),
        simulated(tmp_path, "east", [(n, size) for n in NODES]),
    ]
    with Mesh(tmp_path, {"clusters": clusters}) as mesh:
        client = mesh.client()
        place(client, a=[job(2)], b=[job(2)], c=[job(2)])
        plan = client.plan_moves(make_room=client.submit(job(8)))
        assert (plan.cluster, len(plan.moves)) == ("east", 1)
        hopeless = client.plan_moves(make_room=client.submit(job(9)))
        assert hopeless.id is None
        assert "in dry, " in hopeless.gain
        with pytest.raises(berth.InvalidRequestError, match="--cluster: dry, east"):
            client.plan_moves(consolidate=True)


def test_consolidating_empties_nodes_and_then_has_nothing_to_gain(mesh, client):
    ids = place(client, a=[job(4)], b=[job(2)], c=[job(1)])
    plan = client.plan_moves(consolidate=True)
    assert len(plan.moves) == 2
    carry_out(client, plan)
    assert len({client.get(each).node for each in ids}) == 1
    before = client.plans()
    assert "Nothing would be gained" in mesh.cli("moves", "plan", "--consolidate").stdout
    assert client.plan_moves(consolidate=True).id is None
    assert client.plans() == before


def test_a_swap_from_a_file_is_one_ring(mesh, client):
    one, other = place(client, a=[job(8)], b=[job(8)])
    swap = (one, "a", "b"), (other, "b", "a")
    refused = mesh.cli("moves", "plan", "-f", "-", input=move_file(*swap, movesPerBatch=1), check=False)
    assert "ring" in refused.stderr
    assert "limit on moves per batch is 1" in refused.stderr
    graph = mesh.cli("moves", "plan", "-f", "-", "-o", "mermaid", input=move_file(*swap)).stdout
    assert graph.count("batch 1, ring 1") == 2
    carry_out(client, client.plans()[0])
    assert (client.get(one).node, client.get(other).node) == ("b", "a")


def test_moves_join_a_paused_stream_once(mesh, client):
    slow, second, late = place(client, a=[job(1, stop_seconds=2), job(1), job(1)])
    plan = client.plan_moves(moves=[(slow, "a", "b"), (second, "a", "b")], max_per_batch=1)
    with pytest.raises(berth.InvalidRequestError, match="has not been applied"):
        client.join_plan(plan.id, [(late, "a", "c")])
    client.apply_plan(plan.id, stream=True)
    assert client.pause_plan(plan.id).state == "paused"
    arguments = "moves", "join", plan.id, "-", "--request-id", "join-once"
    assert "of 3 moves" in mesh.cli(*arguments, input=move_file((late, "a", "c"))).stdout
    assert client.join_plan(plan.id, [(late, "a", "c")], request_id="join-once").move_count == 3
    with pytest.raises(berth.InvalidRequestError, match=f"plan {plan.id} is moving it"):
        client.join_plan(plan.id, [(late, "a", "b")])
    client.resume_plan(plan.id)
    assert list(client.watch_plan(plan.id))[-1].state == "succeeded"
    assert [client.get(each).node for each in (slow, second, late)] == ["b", "b", "c"]


def test_apply_exits_with_3_when_the_plan_halts(mesh, client):
    (moved,) = place(client, a=[job(8)])
    plan = client.plan_moves(moves=[(moved, "a", "b")])
    place(client, b=[job(1)])
    result = mesh.cli("moves", "apply", plan.id, check=False)
    assert result.returncode == 3
    assert "is halted" in result.stdout
    assert len(client.get(moved).runs) == 1


def test_the_async_client_repeats_safely_and_applies(mesh, client):
    (moved,) = place(client, a=[job(1)])

    async def use():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as other:
            first, again = await asyncio.gather(*(other.plan_moves(drain="a", request_id="same") for _ in range(2)))
            assert first == again == await other.get_plan(first.id)
            with pytest.raises(berth.InvalidRequestError, match="was used before"):
                await other.plan_moves(drain="b", request_id="same")
            await other.apply_plan(first.id)
            assert [plan.state async for plan in other.watch_plan(first.id)][-1] == "succeeded"
            assert (await other.apply_plan(first.id)).state == "succeeded"
            return await other.plans()

    ids = [plan.id for plan in asyncio.run(use())]
    assert client.get(moved).node != "a"
    pages = client._transport.pages("ListPlans", ListPlansRequest(page_size=1))
    assert [plan.id for page in pages for plan in page.plans] == ids == sorted(ids, key=int, reverse=True)


def test_only_administrators_see_or_touch_plans(mesh):
    with client_with(mesh, make_token(mesh, "ada")) as ada:
        for user in (ada, mesh.client(as_user="ada")):
            by_id = user.get_plan, user.apply_plan, user.pause_plan, user.resume_plan, user.cancel_plan
            for call in (
                *by_id,
                lambda _, user=user: user.plans(),
                lambda _, user=user: user.plan_moves(consolidate=True),
                lambda plan_id, user=user: next(user.watch_plan(plan_id)),
                lambda plan_id, user=user: user.join_plan(plan_id, [("1", "a", "b")]),
            ):
                with pytest.raises(berth.AccessDeniedError, match="administrator"):
                    call("1")


def test_bad_requests_name_their_cause_and_store_nothing(mesh, client):
    big, fixed, _ = place(client, a=[job(7), job(1, movable=False)], b=[job(4)])
    before = client.plans()
    for arguments, cause in [
        ({}, "exactly one purpose"),
        ({"drain": "a", "consolidate": True}, "exactly one purpose"),
        ({"consolidate": True, "force": True}, "can be forced"),
        ({"consolidate": True, "max_per_batch": 0}, "must be from 1"),
        ({"consolidate": True, "cluster": "west"}, "no cluster"),
        ({"drain": "nowhere"}, "nowhere"),
        ({"drain": [""]}, "is empty"),
        ({"drain": ["a\0"]}, "NUL"),
        ({"drain": ["a"] * 10_001}, "limit is 10,000"),
        ({"make_room": "x"}, "no job"),
        ({"make_room": big}, "needs no room"),
        ({"moves": [(big, "a", "b")]}, 'cannot go to "b"'),
        ({"moves": [(big, "a", "nowhere")]}, 'cannot go to "nowhere"'),
        ({"moves": [(big, "b", "c")]}, 'is on "a"'),
        ({"moves": [(big, "a", "c"), (big, "a", "b")]}, "two moves"),
        ({"moves": [(fixed, "a", "c")]}, "did not opt in"),
        ({"moves": [("shop/web", "a", "c")]}, "is not running"),
        ({"moves": [("web", "a", "c")]}, "neither a job's id nor"),
    ]:
        with pytest.raises((berth.InvalidRequestError, berth.NotFoundError), match=cause):
            client.plan_moves(**arguments)
    assert client.plan_moves(moves=[(big, "a", "a")]).id is None
    for plan_id in ("999999", "x", "9" * 30):
        with pytest.raises(berth.NotFoundError, match="no plan"):
            client.get_plan(plan_id)
    assert mesh.cli("moves", "plan", check=False).returncode == 2
    budgeted = move_file((big, "a", "c"), perWorkload={"any": 1})
    assert "--max-per-workload" in mesh.cli("moves", "plan", "-f", "-", input=budgeted, check=False).stderr
    assert client.plans() == before
