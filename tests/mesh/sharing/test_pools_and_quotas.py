"""Pools, quotas, shares and usage, through the command line and the clients."""

import asyncio
import csv
import json
import re
from datetime import timedelta

import pytest

import berth
from tests.support.doctor import Report
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach, simulated
from tests.support.users import client_with, make_token

WHY = ("--reason", "a test")


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pools")
    big = {"cpu": 16}
    clusters = [
        simulated(folder, "east", [("plain", big), ("tagged", big, {"berth/pool": "tag"})]),
        simulated(folder, "west", [("inherits", big), ("overrides", big, {"berth/pool": "main"})], pool="spare"),
    ]
    pools = [{"name": "main", "purpose": "Everyday work"}, {"name": "spare"}, {"name": "tag", "druMode": "gpu"}]
    with Mesh(folder, {"clusters": clusters, "pools": pools, "defaultPool": "main"}) as mesh:
        yield mesh


def job(pool="", cpu=1):
    return berth.JobSpec(["work"], pool=pool, requests={"cpu": cpu}, annotations={"simulated.berth/duration": "3600"})


def report(mesh, *arguments):
    return json.loads(mesh.cli(*arguments, "-o", "json").stdout)


def test_a_job_runs_on_the_nodes_that_a_label_or_a_cluster_gives_its_pool(mesh):
    client = mesh.client()
    homes = {"plain": "main", "overrides": "main", "inherits": "spare", "tagged": "tag"}
    assert {node.name: node.pool for node in client.nodes().nodes} == homes
    ids = client.submit_many([job("", 16), job("main", 16), job("spare"), job("tag")]).ids
    assert {(each := reach(client, job_id, "running")).node: each.pool for job_id in ids} == homes
    rows = [line.split() for line in mesh.cli("pools").stdout.splitlines()]
    assert rows[1] == ["main", "active", "yes", "2", "0", "default", "no", "Everyday", "work"]
    with pytest.raises(berth.InvalidRequestError, match="spare"):
        client.submit(job("spar"))


def test_a_job_that_finds_no_room_starts_once_it_is_updated_and_released(mesh):
    cy = mesh.client(as_user="cy")
    job_id = cy.submit(job(cpu=64))
    wait_until(lambda: cy.explain(job_id).rejections)
    assert cy.hold(job_id) == (job_id,)
    cy.update(job_id, priority=70, time_limit_seconds=600)
    mesh.client().set_limit("quota", "cy", amounts={"cpu": 4}, pool="spare", reason="a test")
    with pytest.raises(berth.InvalidRequestError, match=r"nothing was changed.*cpu=64.*cpu=4"):
        cy.update(job_id, pool="spare")
    mesh.client().delete_limit("quota", "cy", pool="spare", reason="a test")
    with pytest.raises(berth.AccessDeniedError):
        mesh.client(as_user="bo").release(job_id)
    moved = report(mesh, "update", "--user", "cy", "--in-pool", "main", "--pool", "spare", "--cpu", "2")
    assert moved == {"ids": [job_id], "count": 1, "warnings": [], "dry_run": False}

    async def release():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as client:
            return await client.release(job_id)

    assert asyncio.run(release()) == (job_id,)
    assert reach(cy, job_id, "running").node == "inherits"
    with pytest.raises(berth.InvalidRequestError, match="has started"):
        cy.update(job_id, priority=1)
    cy.cancel(job_id)
    reach(cy, job_id, "cancelled")
    mesh.cli("retry", job_id, "--pool", "tag", "--time-limit", "0")
    got = reach(cy, job_id, "running")
    assert (got.node, got.priority, got.requests["cpu"], got.details.time_limit_seconds) == ("tagged", 70, 2000, None)
    assert [(each.user, each.field, each.after) for each in got.changes[:2]] == [
        ("cy", "held", "true"),
        ("cy", "priority", "70"),
    ]
    assert re.search(r"requests.cpu +64 +2 +token", mesh.cli("get", job_id).stdout)
    assert mesh.client(as_user="bo").get(job_id).changes == ()


def test_a_quota_caps_running_jobs_until_it_is_deleted(mesh):
    ada = mesh.client(as_user="ada")
    first = ada.submit(job())
    reach(ada, first, "running")
    mesh.cli("quota", "set", "ada", "cpu=4", "count=2", *WHY)
    mesh.cli("share", "set", "ada", "--pool", "main", "cpu=4", *WHY)
    with pytest.raises(berth.InvalidRequestError, match=r"cpu=5.*cpu=4"):
        ada.submit_many([job(), job(cpu=5)])
    second, third = ada.submit_many([job(), job()]).ids
    reach(ada, second, "running")
    reach(ada, ada.submit(job("spare", cpu=5)), "running")
    usage = report(mesh, "usage", "ada")
    assert (usage["used"], usage["queued"], usage["dru"]) == ({"count": 2, "cpu": 2000}, 1, 0.5)
    assert usage["pools"]["spare"]["used"] == {"count": 1, "cpu": 5000}
    assert "ada main 2 1 0.50 count=2,cpu=2 cpu=4 count=2,cpu=4" in " ".join(mesh.cli("usage", "--all").stdout.split())
    assert report(mesh, "quota", "delete", "ada", "count", *WHY)["amounts"] == {"cpu": 4000}
    reach(ada, third, "running")


def test_a_limit_shows_where_each_amount_comes_from_and_why(mesh):
    mesh.cli("quota", "set", "default", "--pool", "tag", "cpu=5", "memory=64Gi", *WHY)
    mesh.cli("quota", "set", "bo", "--pool", "tag", "cpu=10", "gpu=1", "--reason", "it's \x1b[2J urgent")
    table = mesh.cli("quota", "get", "--as", "bo").stdout
    assert re.search(r"bo +tag +memory +64Gi +default .* a test\n", table)
    assert r"it's \x1b[2J urgent" in table
    found = mesh.client().limit("quota", "bo")
    assert (found.pool, found.amounts) == ("main", {})
    assert found.pools["tag"].amounts == {"cpu": 10_000, "memory": 64 * 2**30, "nvidia.com/gpu": 1}
    assert "has no effect" in mesh.cli("share", "set", "bo", "--pool", "tag", "cpu=1", *WHY).stderr


def test_each_amount_of_a_limit_names_who_set_it(mesh):
    def setters(limit):
        return {resource: (change.user, change.reason) for resource, change in limit.changes.items()}

    with (
        client_with(mesh, make_token(mesh, "first", admin=True)) as first,
        client_with(mesh, make_token(mesh, "second", admin=True)) as second,
    ):
        first.set_limit("quota", "lab", amounts={"gpu": 24, "count": 5}, reason="bought")
        both = second.set_limit("quota", "lab", amounts={"cpu": 200, "count": 6})
        assert setters(both) == {"count": ("second", ""), "cpu": ("second", ""), "nvidia.com/gpu": ("first", "bought")}
        rows = [line.split() for line in mesh.cli("quota", "get", "lab", "--pool", "main").stdout.splitlines()[1:]]
        assert {row[2]: row[5] for row in rows} == {"count": "second", "cpu": "second", "nvidia.com/gpu": "first"}
        rest = second.delete_limit("quota", "lab", resources=["cpu", "count"])
        assert rest.changes == {"nvidia.com/gpu": both.changes["nvidia.com/gpu"]}


@pytest.mark.parametrize("kind", ["quota", "share"])
def test_a_change_needs_no_reason(mesh, kind):
    make_token(mesh, "team", kind)
    done = mesh.cli(kind, "set", "team", "cpu=4", "-o", "json")
    assert (json.loads(done.stdout)["amounts"], done.stderr) == ({"cpu": 4000}, "")
    assert report(mesh, kind, "delete", "team")["amounts"] == {}


def test_a_limit_for_a_user_who_is_not_known_is_stored_with_a_warning(mesh):
    client = mesh.client()
    make_token(mesh, "vision")
    mesh.client(as_user="tokenless").submit(job())
    for _ in range(2):
        misspelt = client.set_limit("quota", "visoin", amounts={"cpu": 4})
        assert misspelt.amounts == {"cpu": 4000}
        assert re.fullmatch(r'no user "visoin" is known.*Did you mean "vision"\?', *misspelt.warnings)
    for known in ("vision", "tokenless", "default"):
        assert client.set_limit("share", known, amounts={"gpu": 1}, pool="tag").warnings == ()
        client.delete_limit("share", known, pool="tag")


def test_a_pool_wide_quota_counts_all_users(mesh):
    assert report(mesh, "quota", "set", "--whole-pool", "--pool", "spare", "count=1", *WHY)["user"] is None
    client = mesh.client()
    reach(client, first := mesh.client(as_user="cy").submit(job("spare")), "running")
    second = mesh.client(as_user="di").submit(job("spare"))
    reach(client, client.submit(job()), "running")
    usage = client.usage(pool="spare", whole_pool=True)
    assert (usage.running, usage.queued, usage.quota) == (1, 1, {"count": 1})
    client.cancel(first)
    reach(client, second, "running")
    assert report(mesh, "quota", "delete", "--whole-pool", "--pool", "spare", *WHY)["amounts"] == {}


def test_a_user_sees_their_own_limits_and_changes_none(mesh):
    with client_with(mesh, make_token(mesh, "eve")) as eve:
        assert (eve.limit("share").user, eve.usage().user, eve.usage(whole_pool=True).user) == ("eve", "eve", None)
        assert len(eve.pools()) == 3
        for refused in (
            lambda: eve.set_limit("quota", "eve", amounts={"cpu": 99}, reason="more"),
            lambda: eve.delete_limit("share", "eve", reason="more"),
            lambda: eve.set_pool_state("main", "stopped"),
            lambda: eve.limit("quota", "ada"),
            lambda: eve.usage("ada"),
            eve.usage_by_user,
        ):
            with pytest.raises(berth.AccessDeniedError):
                refused()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"amounts": {"cpu": 0}}, "above 0"),
        ({"amounts": {"mem": 1}}, 'did you mean "memory"'),
        ({"amounts": {"memory": "4GB"}}, "did you mean 4Gi"),
        ({"amounts": {"count": 1.5}}, "whole number"),
        ({"amounts": {"cpu": -1}}, "negative"),
        ({"amounts": {}}, "such as cpu=4"),
        ({"reason": "x" * 1001}, "at most 1,000 characters"),
        ({"pool": "nope"}, "main, spare, tag"),
        ({"user": ""}, "name a user"),
        ({"user": "", "whole_pool": True}, "has no share"),
        ({"kind": "cap"}, "share, quota"),
    ],
)
def test_a_bad_change_names_its_cause(module_mesh, change, message):
    good = {"kind": "share", "user": "flo", "amounts": {"cpu": 1}, "reason": "a test"}
    with pytest.raises(berth.BerthError, match=message):
        module_mesh.client().set_limit(**good | change)
    assert module_mesh.client().limit("share", "flo").amounts == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [(["cpu=4"], "name a user"), (["flo", "cpu"], "has no amount"), (["flo", "cpu=1", "--pool", ""], "is empty")],
)
def test_a_slip_on_the_command_line_names_its_cause(module_mesh, words, message):
    result = module_mesh.cli("quota", "set", *words, *WHY, check=False)
    assert (result.returncode, message in result.stderr) == (2, True)


def test_a_watch_passes_over_changes_of_policy(mesh):
    client = mesh.client()
    changes = client.watch()
    client.set_limit("share", "hal", amounts={"cpu": 1}, reason="a test")
    job_id = client.submit(job())
    assert next(changes).job_id == job_id
    changes.close()


def test_a_file_is_applied_to_its_pools_and_the_difference_is_shown(mesh):
    client, file = mesh.client(), mesh.folder / "teams.yaml"
    nothing = berth.Manifest("pools: {spare: {state: active}}")
    client.apply_state(nothing, prune=True)
    client.set_limit("quota", "ivy", pool="spare", amounts={"cpu": 2, "count": 9, "memory": "1Gi"}, reason="by hand")
    file.write_text(
        "pools: {spare: {state: paused, quotas: {ivy: {cpu: 4, memory: 1024Mi}}, wholePoolQuota: {gpu: .5}}}"
    )
    rows = [
        ["spare", "state", "-", "-", "active", "paused"],
        ["spare", "quota", "(all)", "nvidia.com/gpu", "-", "0.5"],
        ["spare", "quota", "ivy", "count", "9", "-"],
        ["spare", "quota", "ivy", "cpu", "2", "4"],
    ]
    shown = mesh.cli("apply", "-f", file, "--dry-run")
    assert [line.split() for line in shown.stdout.splitlines()[1:]] == rows
    assert "needs --prune" in shown.stderr
    assert 'no user "ivy" is known' in shown.stderr
    with pytest.raises(berth.BerthError, match="nothing was changed: the file leaves out count=9"):
        client.apply_state(file)
    with pytest.raises(berth.AccessDeniedError):
        mesh.client(as_user="ivy").apply_state(file, dry_run=True)

    applied = mesh.cli("apply", "-f", "-", "--prune", "--reason", "the plan", "-o", "json", input=file.read_text())
    differences = json.loads(applied.stdout)["differences"]
    removed = {"pool": "spare", "kind": "quota", "user": "ivy", "resource": "count", "before": "9", "after": None}
    assert (len(differences), differences[2]) == (4, removed)
    changes = client.limit("quota", "ivy", pool="spare").changes
    assert {name: change.reason for name, change in changes.items()} == {"cpu": "the plan", "memory": "by hand"}
    with pytest.raises(berth.InvalidRequestError, match="cpu=4"):
        mesh.client(as_user="ivy").submit(job("spare", cpu=5))

    async def again():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as second:
            return await second.apply_state(file)

    assert asyncio.run(again()).differences == ()
    client.apply_state(nothing, prune=True)


def test_the_async_client_has_the_same_calls(mesh):
    async def calls():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as client:
            await client.set_limit("share", "gus", amounts={"cpu": 0.5}, reason="a test")
            assert (await client.limit("share", "gus")).own == (await client.usage("gus")).share == {"cpu": 500}
            assert "gus" in [each.user for each in await client.usage_by_user()]
            assert (await client.delete_limit("share", "gus", reason="left")).reason == "left"
            assert await client.set_pool_state("main", berth.PoolState.ACTIVE) == (await client.pools())[0]

    asyncio.run(calls())


def test_a_closed_pool_keeps_its_jobs_and_its_state_through_a_restart(mesh):
    client = mesh.client()
    reach(client, running := client.submit(job()), "running")
    mesh.cli("pools", "pause", "main")
    waiting = client.submit(job(), request_id="before-the-stop")
    assert report(mesh, "pools", "stop", "main")["state"] == "stopped"
    mesh.kill("submit")
    assert client.pools()[0].state is berth.PoolState.STOPPED
    with pytest.raises(berth.InvalidRequestError, match="berth pools start main"):
        client.submit(job())
    assert client.submit(job(), request_id="before-the-stop") == waiting
    reach(client, client.submit(job("spare")), "running")
    assert (client.get(running).state, client.get(waiting).runs) == ("running", ())
    mesh.cli("pools", "start", "main")
    reach(client, waiting, "running")


def test_doctor_warns_of_jobs_in_a_pool_that_has_left_the_configuration(mesh):
    def restart_with(text):
        file.write_text(text)
        mesh.kill("submit")
        return client.pools()

    client, file = mesh.client(), mesh.state_dir / "mesh.yaml"
    client.submit(berth.JobSpec(["work"], pool="tag", requests={"cpu": 1}, node_selector="no=node"))
    config = json.loads(before := file.read_text())
    try:
        assert len(restart_with(json.dumps(config | {"pools": config["pools"][:2]}))) == 2
        warning = Report.of_command(mesh).one("warning", "pools")
        assert '"tag" is not in the configuration, and has 1 unfinished job' in warning
    finally:
        restart_with(before)


def test_accounting_shows_a_user_their_own_hours_and_an_administrator_all(mesh):
    admin, day = mesh.client(), timedelta(days=1)
    ida = client_with(mesh, make_token(mesh, "ida"))
    brief = {"annotations": {"simulated.berth/duration": "0.05"}, "requests": {"cpu": 2, "memory": "1Gi"}}
    ida.wait(ida.submit(berth.JobSpec(["work"], labels={"project": "x"}, **brief)), timeout=60)
    reach(admin, admin.submit(job()), "running")
    assert len(admin.accounting(day).rows) > 1
    (row,) = ida.accounting(day, by=["user", "pool"]).rows
    assert (row.user, row.pool, row.cluster, row.measured_cpu_hours) == ("ida", "main", None, None)
    assert row.cpu_hours == pytest.approx(2 * row.memory_gib_hours) == pytest.approx(0.1 / 3600, rel=0.001)
    assert ida.accounting(9 * day, 2 * day).rows == ()
    with pytest.raises(berth.AccessDeniedError):
        ida.accounting(day, user="bo")

    async def ask():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as client:
            return await client.accounting(day, user="ida")

    assert asyncio.run(ask()).total.cpu_hours == pytest.approx(row.cpu_hours)
    command = "accounting", "--since", "1d", "--user", "ida", "--by", "user,label:project"
    (shown,) = report(mesh, *command)
    assert (shown["user"], shown["label:project"], shown["cpu_hours"]) == ("ida", "x", pytest.approx(row.cpu_hours))
    (line,) = csv.DictReader(mesh.cli(*command, "-o", "csv").stdout.splitlines())
    assert line == {key: "" if value is None else str(value) for key, value in shown.items()}
    assert mesh.cli(*command).stdout.splitlines()[1].split() == ["ida", "x", "0.00003", "0.00", "0.00001"]
