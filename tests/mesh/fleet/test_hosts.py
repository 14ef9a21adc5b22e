"""Real workers under a real mesh."""

import json
import os
import shutil
import signal
import sys
import tempfile

import grpc
import pytest

import berth
from berth_api.v1 import offers_pb2
from berth_api.v1.hosts_pb2 import DisableHostRequest, ExpireOffersRequest, InviteHostRequest, ListHostsRequest
from berth_api.v1.hosts_pb2_grpc import HostServiceStub
from berth_api.v1.offers_pb2_grpc import OfferServiceStub
from tests.mesh.jobs.test_gang_rendezvous import MEMBER
from tests.support.file_service import read_files, write_files
from tests.support.gang_jobs import log_of, members_of, submit_gang
from tests.support.mesh import wait_until
from tests.support.sharing import set_limit
from tests.support.simulated import reach
from tests.support.stored_logs import text, wait_for_store
from tests.support.users import bearer, channel_to, client_with, make_token
from tests.support.workers import Worker, hosts, hosts_cluster, worker_address, worker_token_file

MESH_CONFIG = {
    "clusters": [hosts_cluster()],
    "pools": [{"name": "default", "preemption": {"intervalSeconds": 0.2}}],
}


@pytest.fixture(scope="module", autouse=True)
def workers(module_mesh):
    both = {
        name: Worker(module_mesh, name, "--attribute", f"side={name}", "--vm-id", f"vm-{name}", "--address", address)
        for name, address in (("left", "127.0.0.1"), ("right", "127.0.0.2"))
    }
    return {name: worker.joined() for name, worker in both.items()}


def waiting_job(mesh, name, side, **fields):
    """Return a job that notes each start, and a file whose making ends it."""
    starts, gate = mesh.folder / f"{name}.starts", mesh.folder / f"{name}.gate"
    script = f"echo began | tee -a {starts}; until [ -e {gate} ]; do sleep 0.05; done; echo ended; exit 3"
    job_id = mesh.client().submit(berth.JobSpec(["sh", "-c", script], node_selector=f"side={side}", **fields))
    wait_until(lambda: starts.exists() and mesh.client().get(job_id).state == "running", interval=0.1)
    return job_id, starts, gate


def test_a_job_runs_and_its_output_reaches_the_command_line(mesh):
    done = mesh.cli(
        "run", "--node-selector", "side=right", "--ports", "1", "--", "sh", "-c", "seq 100000; echo $BERTH_PORTS"
    )
    *numbers, port = done.stdout.split()
    assert (len(numbers), numbers[-1]) == (100_000, "100000")
    assert 31_000 <= int(port) < 32_000


def test_a_run_outlives_its_worker_and_its_agent(mesh, workers):
    client = mesh.client()
    job_id, starts, gate = waiting_job(mesh, "outlives", "left", requests={"cpu": "1500m"})
    workers["left"].kill()
    mesh.kill("agent-metal")
    workers["left"].start().joined()
    assert hosts(client)["left"].offered["cpu"] == 500
    assert workers["left"].kill(signal.SIGTERM) == 0
    gate.touch()
    workers["left"].start()
    job = client.wait(job_id, timeout=60)
    assert [(run.node, run.exit_code) for run in job.runs] == [("left", 3)]
    assert (starts.read_text(), mesh.cli("logs", job_id).stdout) == ("began\n", "began\nended\n")
    workers["right"].joined()


def test_a_silent_host_keeps_its_run_until_it_is_given_up(mesh, workers):
    client = mesh.client()
    job_id, starts, gate = waiting_job(mesh, "silent", "left")
    workers["left"].kill()
    wait_until(lambda: not hosts(client)["left"].connected)
    fresh = Worker(mesh, "left", "--attribute", "side=left", folder=mesh.folder / "workers/fresh")
    wait_until(lambda: "berth nodes give-up metal/left" in fresh.log())
    assert (client.get(job_id).state, starts.read_text()) == ("running", "began\n")
    mesh.cli("nodes", "give-up", "left")
    wait_until(lambda: starts.read_text() == "began\n" * 2)
    gate.touch()
    assert [run.end_reason for run in client.wait(job_id, timeout=60).runs] == ["given_up", "failed"]
    fresh.kill()
    wait_until(lambda: not hosts(client)["left"].connected)
    workers["left"].start().joined()


def test_a_gang_across_hosts_finds_its_rank_0(mesh):
    client = mesh.client()
    gang = submit_gang(client, 2, {"command": [sys.executable, "-c", MEMBER], "resources": {"requests": {"cpu": 2}}})
    assert client.wait(gang, timeout=60).state == "succeeded"
    members = members_of(client, gang)
    assert {job.node for job in members} == {"left", "right"}
    assert [log_of(client, job.id) for job in members] == ["heard 1\n", f"led by {members[0].id}\n"]


def test_room_that_preemption_frees_goes_to_the_job_it_is_kept_for(mesh):
    client = mesh.client()
    set_limit(client, "share", "hog", "default", cpu="100m")
    with client_with(mesh, make_token(mesh, "hog")) as hog:
        hogs = hog.submit_many([berth.JobSpec(["sleep", "300"], requests={"cpu": 1})] * 6).ids
    wait_until(lambda: len(list(client.list(states=["running"]))) == 4)
    urgent = client.wait(client.submit(berth.JobSpec(["true"], requests={"cpu": 2})), timeout=60)
    assert urgent.state == "succeeded"
    preempted = [run.node for job_id in hogs for run in client.get(job_id).runs if run.end_reason == "preempted"]
    assert preempted == [urgent.node] * 2


def test_an_administrator_expires_offers(mesh):
    client = mesh.client()

    def held():
        wait_until(lambda: all(host.offered.get("cpu") == 2000 for host in hosts(client).values()))
        return {name: {offer.id for offer in host.offers} for name, host in hosts(client, with_offers=True).items()}

    def expire(*words):
        return set(json.loads(mesh.cli("offers", "expire", "-o", "json", *words).stdout)["offer_ids"])

    before = held()
    assert expire("--all") >= before["left"] | before["right"]
    after = held()
    assert not after["left"] & before["left"]
    assert expire("--host", "vm-left") >= after["left"]
    listed = mesh.json("offers", "--host", "right")
    assert {offer["id"] for offer in listed} >= after["right"]
    assert expire(listed[0]["id"]) == {listed[0]["id"]}
    assert (
        "there is no offer" in mesh.cli("offers", "expire", "--cluster", "metal", listed[0]["id"], check=False).stderr
    )


def test_a_disabled_host_gets_no_job_until_its_time_is_up(mesh):
    client = mesh.client()

    def disable(seconds, **fields):
        return client._transport.call(
            "DisableHost", DisableHostRequest(cluster="metal", host="right", seconds=seconds, **fields)
        )

    busy, _, gate = waiting_job(mesh, "busy", "right")
    assert not disable(60, only_if_idle=True).disabled
    assert "disabled until" in mesh.cli("hosts", "disable", "right", "--for", "1h").stdout
    gate.touch()
    client.wait(busy, timeout=60)
    job_id = client.submit(berth.JobSpec(["true"], node_selector="side=right"))
    wait_until(lambda: "disabled for a time" in mesh.cli("why", job_id).stdout)
    (right,) = [host for host in mesh.json("hosts") if host["name"] == "right"]
    assert (right["offered"], right["total"]["cpu"]) == ({}, 2000)
    assert disable(0.3, only_if_idle=True).disabled
    assert client.wait(job_id, timeout=60).state == "succeeded"


def test_each_token_is_accepted_only_at_its_own_port(mesh):
    def code(call):
        with pytest.raises(grpc.RpcError) as refusal:
            call()
        return refusal.value.code().name

    worker_token = worker_token_file(mesh).read_text().strip()
    agent = json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"]["agents"]["metal"]
    doors = {mesh.address: "UNAUTHENTICATED", agent: "UNAUTHENTICATED", worker_address(mesh): "UNIMPLEMENTED"}
    for address, expected in doors.items():
        with channel_to(address) as channel:
            stub = HostServiceStub(channel)
            assert code(lambda stub=stub: stub.ListHosts(ListHostsRequest(), metadata=bearer(worker_token))) == expected
    with channel_to(worker_address(mesh)) as channel:
        for token in (mesh.token, (mesh.state_dir / "service-token").read_text().strip()):
            stream = OfferServiceStub(channel).Join(iter([offers_pb2.JoinRequest()]), metadata=bearer(token))
            assert code(lambda stream=stream: next(stream)) == "UNAUTHENTICATED"
    with client_with(mesh, make_token(mesh, "ann")) as ann:
        for request in (ListHostsRequest(), ExpireOffersRequest(cluster="metal", all=True), DisableHostRequest()):
            with pytest.raises(berth.AccessDeniedError):
                ann._transport.call(type(request).__name__.removesuffix("Request"), request)


def test_an_invited_host_is_revoked_alone_and_keeps_its_run_until_it_is_invited_again(mesh):
    client, token_file = mesh.client(), mesh.folder / "join-token"

    def start():
        words = ("--agent", worker_address(mesh), "--join-token-file", token_file, "--attribute", "side=own")
        return mesh.spawn("worker", "--no-isolation", *words)

    def listed():
        return {host["name"]: (host["credential"], host["connected"]) for host in mesh.json("hosts")}

    token_file.write_text(mesh.cli("hosts", "invite", "own").stdout)
    assert "invited" in mesh.cli("hosts").stdout
    worker = start()
    job_id, starts, gate = waiting_job(mesh, "own", "own")
    assert listed()["own"] == ("own", True)
    inside = mesh.spawn("exec", job_id, "--", "sh", "-c", f"touch {gate}.inside; exec sleep 300")
    wait_until(gate.with_suffix(".gate.inside").exists)

    assert "give-up metal/own" in mesh.cli("hosts", "revoke", "own").stderr
    assert inside.wait(30)
    assert listed().items() >= {("own", ("revoked", False)), ("right", ("shared", True))}
    assert client.get(job_id).state == "running"
    worker.kill()
    worker.wait(30)
    token_file.write_text(mesh.cli("hosts", "invite", "own").stdout)
    worker = start()
    gate.touch()
    assert ([run.exit_code for run in client.wait(job_id, timeout=60).runs], starts.read_text()) == ([3], "began\n")
    worker.kill()
    with client_with(mesh, make_token(mesh, "eve")) as eve, pytest.raises(berth.BerthError, match="administrator"):
        eve._transport.call("InviteHost", InviteHostRequest(cluster="metal", host="eves"))


def test_a_worker_says_what_is_wrong_with_its_command_line(mesh):
    (mesh.folder / "wrong-token").write_text("\ufeff" + "x" * 32 + "\r\n")
    for words, expected in (
        ([], "say whom jobs run as"),
        (["--no-isolation", "--token-file", "wrong-token"], "the agent refused the token"),
        (["--no-isolation", "--name", "left"], 'another worker is connected as "left"'),
        # No loopback address by its name, and refused before any socket is opened.
        (["--no-isolation", "--token-file", "wrong-token", "--agent", "agent.invalid:7448"], "Give --ca-file"),
    ):
        done = mesh.cli("worker", *words, check=False)
        assert done.returncode
        assert expected in done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run jobs as other Unix users")
def test_a_mapped_users_job_runs_as_their_account_and_cannot_read_the_token(mesh):
    with tempfile.TemporaryDirectory() as open_folder:
        os.chmod(open_folder, 0o755)
        token = shutil.copy(worker_token_file(mesh), open_folder)
        options = ("--user", "bob=54321", "--token-file", token, "--job-dir", f"{open_folder}/jobs")
        worker = Worker(mesh, "walled", "--attribute", "side=walled", *options).joined()
        job = berth.JobSpec(["sh", "-c", f"id -u; cat {token}"], node_selector="side=walled")
        with client_with(mesh, make_token(mesh, "bob")) as bob:
            done = bob.wait(bob.submit(job), timeout=60)
            assert log_of(bob, done.id) == f"54321\ncat: {token}: Permission denied\n"
        unmapped = mesh.client().submit(job)
        wait_until(lambda: "no Unix account" in mesh.cli("why", unmapped).stdout)
        worker.kill()


def test_a_worker_finds_the_mesh_of_this_machine_and_uses_its_tls_for_jobs_files_and_execs(make_mesh, tmp_path):
    tls = {"ca": "certs/ca.crt", "cert": "certs/service.crt", "key": "certs/service.key"}
    mesh = make_mesh({"clusters": [hosts_cluster()], "tls": tls}, start=False)
    mesh.cli("certs", "certs")
    mesh.up()
    plain = Worker(mesh, "plain")
    mesh.spawn("worker", "--no-isolation")
    assert mesh.cli("run", "--", "echo", "sealed").stdout == "sealed\n"
    wait_until(lambda: "if the agent has TLS, give --ca-file" in plain.log())
    assert "plain" not in hosts(mesh.client())

    client, data = mesh.client(), os.urandom(5 * 2**20)
    script = "echo waiting; until [ -e go ]; do sleep 0.05; done; cat go data > out"
    upload = write_files(tmp_path / "from", {"data": data})
    job_id = client.submit(berth.JobSpec(["sh", "-c", script], upload=upload, keep=["out"]))
    reach(client, job_id, "running")
    mesh.cli("exec", job_id, "--", "sh", "-c", "printf x > soon; mv soon go", check=False)  # It may end with the job.
    assert client.wait(job_id, timeout=60).state == "succeeded"
    client.download(job_id, to=tmp_path / "to")
    assert read_files(tmp_path / "to") == {"out": b"x" + data}
    wait_for_store(mesh, job_id)
    assert text(client, job_id) == b"waiting\n"

    (tmp_path / "join-token").write_text(mesh.cli("hosts", "invite", "own").stdout)
    mesh.spawn(
        "worker", "--no-isolation", "--agent", worker_address(mesh), "--join-token-file", tmp_path / "join-token"
    )
    own = berth.JobSpec(["test", "-s", "data"], upload=upload, node_selector="kubernetes.io/hostname=own")
    assert client.wait(client.submit(own), timeout=60).state == "succeeded"
