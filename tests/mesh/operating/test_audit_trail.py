"""Every administrative call of the public API, and what the audit trail says of it."""

import asyncio
import csv
import io
import json
from datetime import timedelta
from queue import Queue
from unittest.mock import ANY

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import berth
from berth._transport import Transport
from berth_api.v1.audit_pb2 import ListAuditEntriesRequest
from berth_api.v1.exec_pb2 import ExecRequest
from berth_api.v1.exec_pb2_grpc import ExecServiceStub
from tests.support.mesh import Mesh, wait_until
from tests.support.simulated import reach, simulated
from tests.support.users import bearer, channel_to, client_with, make_token
from tests.support.workers import Worker, hosts_cluster

HOUR = timedelta(hours=1)
WHY = "=because, «so»"
# They change nothing, and show no job's content. Whatever else is served must be called below, and leave an entry.
ONLY_READ = {
    *("ListCordons", "MapCluster"),
    *(
        "ListServices",
        "ListClusters",
        "ListNodes",
        "MapCluster",
        "ListHosts",
        "ListPools",
        "GetLimit",
        "GetUsage",
        "ListTokens",
    ),
    *("GetPlan", "ListPlans", "WatchPlan", "ListScaleGroups", "FindChunks", "GetSignIn", "ListAuditEntries"),
    *("GetAccounting", "GetStatus", "Examine"),
}
NOT_FOR_USERS = {"Enrol", "KeepLane", "Carry"}  # An invited cluster's agent calls these.
WITH_A_PROVIDER = {"WhoAmI"}  # See test_people.py.


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    east = simulated(folder, "east", [(name, {"cpu": 8}, {"at": "east"}) for name in "ab"])
    with Mesh(folder, {"clusters": [east, hosts_cluster()], "autoscaling": {"rules": []}}) as mesh:
        yield mesh


def served_methods(mesh):
    def ask(**question):
        return next(ServerReflectionStub(channel).ServerReflectionInfo(iter([ServerReflectionRequest(**question)])))

    with channel_to(mesh.address) as channel:
        for service in ask(list_services="").list_services_response.service:
            if service.name.startswith("berth."):
                files = ask(file_containing_symbol=service.name).file_descriptor_response.file_descriptor_proto
                found = (each for file in files for each in FileDescriptorProto.FromString(file).service)
                yield from (
                    call.name for each in found if service.name.endswith(f".{each.name}") for call in each.method
                )


class Walk:
    """Makes calls, and compares the entries that each adds."""

    def __init__(self, mesh, monkeypatch):
        self.admin, self.found, self._called = mesh.client(), set(), set()
        self._seen = len(list(self.admin.audit(HOUR)))
        invoke = Transport._invoke

        def noting(transport, operation, method, *rest):
            self._called.add(method)
            return invoke(transport, operation, method, *rest)

        monkeypatch.setattr(Transport, "_invoke", noting)

    def rpc(self, module, method, **fields):
        request = getattr(__import__(f"berth_api.v1.{module}_pb2", fromlist="_"), f"{method}Request")
        return self.admin._transport.call(method, request(reason=WHY, **fields))

    def news(self):
        self._called.clear()
        entries = list(self.admin.audit(HOUR))[self._seen :]
        self._seen += len(entries)
        return entries

    def shows(self, methods, action, target, before, after, *, acting_for=None):
        assert set(methods.split()) <= self._called
        self.found |= set(methods.split())
        (entry,) = self.news()
        assert (entry.action, entry.target, entry.before, entry.after) == (action, target, before, after)
        assert (entry.token, entry.acting_for, entry.reason) == ("state-folder", acting_for, WHY)

    def act(self, module, method, fields, *entry, repeats=True):
        answer = self.rpc(module, method, **fields)
        self.shows(method, *entry)
        if repeats:
            self.rpc(module, method, **fields)
            assert self.news() == []
        return answer


def test_every_administrative_call_is_in_the_trail(mesh, monkeypatch, tmp_path):
    worker = Worker(mesh, "left", "--attribute", "at=metal", "--vm-id", "vm-1")
    walk = Walk(mesh, monkeypatch)
    secret = walk_tokens_and_limits(walk)
    worker.joined()
    walk_jobs(walk, mesh, tmp_path)
    walk_plans(walk)
    secrets = [secret, *walk_fleet(walk)]

    assert set(served_methods(mesh)) - ONLY_READ - NOT_FOR_USERS - WITH_A_PROVIDER == walk.found
    trail = repr(list(walk.admin.audit(HOUR)))
    assert not [each for each in (*secrets, mesh.token, "hunter2") if each in trail]


def walk_tokens_and_limits(walk):
    act, token = walk.act, {"user": "ada", "name": "ci"}
    made = act(
        "token", "CreateToken", token, "token.create", "ada/ci", {}, {"role": "user", "expires": "never"}, repeats=False
    )
    act("token", "RevokeToken", token, "token.revoke", "ada/ci", {"revoked": "false"}, {"revoked": "true"})
    for state, before, after in ((2, "active", "paused"), (1, "paused", "active")):
        fields = {"pool": "default", "state": state}
        act("sharing", "SetPoolState", fields, "pool.set-state", "default", {"state": before}, {"state": after})
    quota = {"kind": "LIMIT_KIND_QUOTA", "subject": {"user": "bo", "pool": "default"}}
    act("sharing", "SetLimit", quota | {"amounts": {"cpu": "1.5"}}, "quota.set", "default/bo", {}, {"cpu": "1500m"})
    file = {"content": b"pools: {default: {quotas: {bo: {cpu: 3}}}}"}
    walk.rpc("sharing", "ApplyState", dry_run=True, **file)
    act("sharing", "ApplyState", file, "quota.set", "default/bo", {"cpu": "1500m"}, {"cpu": "3"})
    act("sharing", "DeleteLimit", quota, "quota.delete", "default/bo", {"cpu": "3"}, {})
    rule = {"cluster": "metal", "minIdle": "1", "maxIdle": "2", "cooldownSeconds": "5"}
    stored = rule | {"cooldownSeconds": "5.0", "source": "command"}
    act("autoscaling", "SetScaleRule", {"name": "big", "settings": rule}, "autoscale.set", "big", {}, stored)
    act("autoscaling", "DeleteScaleRule", {"name": "big"}, "autoscale.delete", "big", stored, {})
    return made.secret


def walk_jobs(walk, mesh, folder):
    admin, acting = walk.admin, mesh.client(as_user="ada", reason=WHY)
    (folder / "input").write_text("x")
    spec = berth.JobSpec(
        ["sh", "-c", "until [ -e out ]; do sleep 0.05; done"],
        node_selector="at=metal",
        upload=folder,
        keep=["out"],
        hold=True,
        priority=5,
    )
    for _ in range(2):
        job = acting.submit(spec, request_id="once")
    target = f"ada/{job}"
    assert [(each.action, each.target) for each in walk.news()] == [("files.upload", "ada"), ("job.submit", target)]
    walk.found |= {"SubmitJobs", "WriteChunk", "FinishUpload"}

    named = {"filter": {"ids": [job]}}
    walk.rpc("submit", "CancelJobs", dry_run=True, **named)
    walk.rpc("submit", "ChangeJobs", dry_run=True, hold=False, **named)
    change = named | {"update": {"priority": 7}}
    walk.act("submit", "ChangeJobs", change, "job.update", target, {"priority": "5"}, {"priority": "7"})
    walk.act("submit", "CancelJobs", named, "job.cancel", target, {"state": "queued"}, {"state": "cancelled"})
    retry, after = {"id": job, "request_id": "again"}, {"state": "queued", "jobs": "1"}
    walk.act("submit", "RetryJob", retry, "job.retry", target, {"state": "cancelled"}, after)
    admin.release(job)
    walk.news()

    reach(admin, job, "running")
    admin.exec(job, ["touch", "out", "hunter2"], reason=WHY)
    walk.shows("Exec", "job.exec", target, {}, {"program": "touch", "node": "metal/left"})
    assert admin.wait(job).state == "succeeded"

    # Each call of a kind is made with a reason of its own, or the first would stand for them all.
    for methods, action, on, read in (
        ("GetJob", "job.read", target, lambda client: client.get(job)),
        ("ExplainJob", "job.read", target, lambda client: client.explain(job)),
        ("GetJobGraph", "job.read", target, lambda client: client.graph(job)),
        ("ReadLogs", "job.logs", target, lambda client: list(client.logs(job))),
        (
            "ListResults ReadChunk",
            "files.download",
            target,
            lambda client: client.download(job, to=folder, overwrite=True),
        ),
        ("ListJobs", "job.list", "ada", lambda client: list(client.list())),
        ("WatchJobs", "job.list", "ada", lambda client: client.watch().close()),
        ("MeasureJobs", "job.list", "ada", lambda client: list(client.measure())),
        ("ExplainPool", "job.list", "ada", lambda client: client.explain_pool()),
        ("GetStoreUsage", "job.list", "ada", lambda client: client.store_usage()),
    ):
        client = mesh.client(as_user="ada", reason=methods)
        for _ in range(4):
            read(client)
        entries = [(each.action, each.target, each.acting_for, each.reason) for each in walk.news()]
        assert entries in ([(action, on, "ada", methods)] * count for count in (1, 2))  # An hour may have begun.
        walk.found |= set(methods.split())
    walk.act("files", "DeleteFiles", {"ids": [job]}, "files.delete", target, {"files": "kept"}, {"files": "deleted"})


def walk_plans(walk):
    admin, slow = walk.admin, {"simulated.berth/duration": "3600", "simulated.berth/stop-seconds": "3600"}
    ids = admin.submit_many([berth.JobSpec(["work"], node_selector="at=east", movable=True, annotations=slow)] * 2).ids
    nodes = [reach(admin, each, "running").node for each in ids]
    first, second = (
        [{"subject": job, "source": node, "target": "ab".replace(node, "")}]
        for job, node in zip(ids, nodes, strict=True)
    )

    def state(name, moves="1"):
        return {"state": name, "moves": moves}

    plan, created = {"id": "1"}, {"cluster": "east", "purpose": "make the given moves", **state("proposed")}
    walk.act(
        "moves", "CreatePlan", {"cluster": "east", "moves": first, "request_id": "a"}, "plan.create", "1", {}, created
    )
    walk.act("moves", "ApplyPlan", plan | {"stream": True}, "plan.apply", "1", state("proposed"), state("running"))
    walk.act("moves", "PausePlan", plan, "plan.pause", "1", state("running"), state("paused"))
    joined = plan | {"moves": second, "request_id": "b"}
    walk.act("moves", "JoinPlan", joined, "plan.join", "1", state("paused"), state("paused", "2"))
    walk.act("moves", "ResumePlan", plan, "plan.resume", "1", state("paused", "2"), state("running", "2"))
    wait_until(lambda: any(move.state == "moving" for move in admin.get_plan("1").moves))
    walk.act("moves", "CancelPlan", plan, "plan.cancel", "1", state("running", "2"), state("stopping", "2"))
    fields = {"cluster": "east", "force": True, "fail": True, "request_id": "c"}
    after = {"open_runs": "0", "jobs": "-".join(ids), "fail": "true"}
    walk.act("admin", "GiveUp", fields, "cluster.give-up", "east", {"open_runs": "2"}, after)


def walk_fleet(walk):
    act, once = walk.act, {"repeats": False}
    cordon = {"cluster": "east", "node": "a", "cordoned": True}
    act("admin", "SetCordon", cordon, "node.cordon", "east/a", {"cordoned": "false"}, {"cordoned": "true"})
    act(
        "admin",
        "AdoptCluster",
        {"cluster": "east"},
        "cluster.adopt",
        "east",
        {"ledger": ANY},
        {"ledger": ANY, "adopted": "true"},
        **once,
    )
    far, invited = {"cluster": "far"}, {"state": "invited", "pool": ""}
    cluster = act("admin", "InviteCluster", far, "cluster.invite", "far", {}, invited | {"expires": ANY}, **once)
    act("admin", "RevokeCluster", far, "cluster.revoke", "far", invited, invited | {"state": "revoked"})

    left, name = {"cluster": "metal", "host": "vm-1"}, "metal/left"
    act("hosts", "ExpireOffers", left, "offer.expire", name, {}, {"expired": "all"}, **once)
    enabled, disabled = {"disabled_until": ""}, {"disabled_until": ANY}
    act("hosts", "DisableHost", left | {"seconds": 600}, "host.disable", name, enabled, disabled, **once)
    act("hosts", "DisableHost", left, "host.enable", name, disabled, enabled)
    host = act(
        "hosts", "InviteHost", left | {"host": "new"}, "host.invite", "metal/new", {}, {"invited": "true"}, **once
    )
    act("hosts", "RevokeHost", left, "host.revoke", name, {"credential": "shared"}, {"credential": "revoked"})
    return cluster.join_token, host.join_token


def test_a_refused_call_leaves_no_entry_unless_an_agent_refused_it(mesh, monkeypatch):
    user = client_with(mesh, make_token(mesh, "cy"))
    walk = Walk(mesh, monkeypatch)
    for refused in (
        lambda: walk.rpc("token", "CreateToken", user="cy", name="test"),
        lambda: walk.rpc("token", "RevokeToken", user="cy", name="other"),
        lambda: walk.rpc("admin", "RevokeCluster", cluster="nowhere"),
        lambda: walk.rpc("hosts", "DisableHost", cluster="metal", host="nobody", seconds=1),
        lambda: walk.admin.pause_plan("99"),
        lambda: walk.admin.set_pool_state("default", "paused", reason="x" * 1001),
        lambda: user.set_pool_state("default", "paused"),
        lambda: mesh.client(as_user="cy").get("999"),
        lambda: mesh.client(reason="for nobody"),
        lambda: list(user.audit(HOUR)),
    ):
        with pytest.raises((berth.InvalidRequestError, berth.NotFoundError, berth.AccessDeniedError)):
            refused()
    user.cancel(user.submit(berth.JobSpec(["work"], hold=True)), reason="my own")
    assert walk.news() == []
    with pytest.raises(berth.NotFoundError):
        walk.rpc("hosts", "ExpireOffers", cluster="metal", offer_id="none")
    asked, refusal = walk.news()
    assert (asked.action, refusal.action) == ("offer.expire", "offer.expire.failed")
    assert refusal.after == {"error": "NO_SUCH_OFFER"}


def test_a_command_that_ran_is_never_noted_as_failed_and_a_host_that_stayed_enabled_is(mesh, monkeypatch):
    Worker(mesh, "right", "--attribute", "at=right").joined()
    walk = Walk(mesh, monkeypatch)
    job = walk.admin.submit(berth.JobSpec(["sleep", "600"], node_selector="at=right"))
    reach(walk.admin, job, "running")
    start, requests = ExecRequest(start={"id": job, "command": ["sh", "-c", "echo ran; sleep 600"]}), Queue()
    requests.put(start)
    with channel_to(mesh.address) as channel:
        call = ExecServiceStub(channel).Exec(iter(requests.get, None), metadata=bearer(mesh.token), timeout=60)
        assert next(call).stdout == b"ran\n"
        requests.put(start)
        requests.put(None)
        with pytest.raises(grpc.RpcError, match="after the start"):
            next(call)
    assert not walk.rpc("hosts", "DisableHost", cluster="metal", host="right", seconds=60, only_if_idle=True).disabled
    assert [each.action for each in walk.news()] == ["job.exec", "host.disable", "host.disable.failed"]
    walk.admin.cancel(job)
    reach(walk.admin, job, "cancelled")


def test_the_trail_is_filtered_paged_and_exported(mesh):
    ops = client_with(mesh, make_token(mesh, "ops", admin=True))
    for cpu in (1, 2, 3):
        ops.set_limit("share", "dee", amounts={"cpu": cpu}, reason=WHY)
    entries = list(ops.audit(HOUR, user="ops", action="share"))
    assert [each.after["cpu"] for each in entries] == ["1", "2", "3"]
    assert not [*ops.audit(HOUR, action="shar"), *ops.audit(2 * HOUR, HOUR), *ops.audit(-HOUR)]
    pages = ops._transport.pages("ListAuditEntries", ListAuditEntriesRequest(target="default/dee", page_size=2))
    assert [len(page.entries) for page in pages] == [2, 1]

    async def read():
        async with berth.AsyncClient(state_dir=mesh.state_dir) as client:
            return [each async for each in client.audit(HOUR, user="ops")]

    assert asyncio.run(read()) == entries
    *_, row = csv.DictReader(io.StringIO(mesh.cli("audit", "--since", "1h", "--user", "ops", "-o", "csv").stdout))
    assert (row["reason"], json.loads(row["before"])) == (f"'{WHY}", {"cpu": "2"})
    mesh.cli("list", "--as", "dee", "--reason", "a ticket")
    mesh.cli("clusters", "cordon", "metal", "--reason", "new disks")
    *_, listing, cordon = (line.split(None, 3)[3] for line in mesh.cli("audit", "--since", "1h").stdout.splitlines())
    assert " ".join(listing.split()) == "dee job.list dee - a ticket"
    assert " ".join(cordon.split()) == "- cluster.cordon metal cordoned: false -> true new disks"
