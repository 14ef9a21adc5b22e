"""Real agents that dial out to a mesh with TLS, and all that goes through their tunnels."""

import json
import os
import signal
import sqlite3
import stat
import time
import urllib.request
from contextlib import closing

import psutil
import pytest

import berth
from berth import _cert_set
from berth_agent.joining.membership import Identity, Membership
from berth_runtime.rpc.join_tokens import read_join_token
from tests.support.doctor import Report
from tests.support.joined import JoinedAgent
from tests.support.mesh import Mesh, wait_until
from tests.support.ports import free_address
from tests.support.simulated import reach, simulated
from tests.support.stored_logs import shell, text, wait_for_store
from tests.support.workers import hosts_cluster

UNTIL_TOLD = 'echo begun; until [ -e "$DONE" ]; do sleep 0.1; done; echo ended'


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joined") / ("too long for the path of a socket " * 3).strip()
    mesh = Mesh(folder, ledger="sqlite")
    _cert_set.make_set(folder / "certs", [])
    tls = {"ca": "certs/ca.crt", "cert": "certs/service.crt", "key": "certs/service.key"}
    mesh.config = {"tls": tls, "defaultCluster": False, "pools": [{"name": "default"}, {"name": "spare"}]}
    with mesh:
        mesh.edge = JoinedAgent(
            mesh,
            {"name": "edge", "connector": "local", "labels": {"kind": "its own", "rack": "7"}},
            *("--metrics-listen", "127.0.0.1:0"),
            invitation=["--label", "kind=here"],
            address=f"{free_address()},{mesh.address}",
            config={"reservationSeconds": 5},
            env={"https_proxy": f"http://{free_address()}"},
        )
        mesh.sim = JoinedAgent(mesh, simulated(folder, "sim", [(name, {"cpu": 4}) for name in "ab"], pool="spare"))
        mesh.edge.ready()
        mesh.sim.ready()
        yield mesh
        mesh.cancel_all()


def waiting_job(client, done):
    job_id = client.submit(shell(UNTIL_TOLD, env={"DONE": str(done)}))
    reach(client, job_id, "running")
    return job_id


def finish(client, job_id, done):
    done.touch()
    job = client.wait(job_id, timeout=60)
    assert (job.state, len(job.runs)) == ("succeeded", 1)


def connections(agent, status):
    return {each.laddr.port for each in psutil.Process(agent.process.pid).net_connections() if each.status == status}


def listed_certificates(mesh, cluster):
    with closing(sqlite3.connect(mesh.state_dir / "ledger.db")) as ledger:
        return [
            chain for (chain,) in ledger.execute("SELECT chain FROM cluster_certificates WHERE cluster = ?", [cluster])
        ]


def make_renewal_due(stopped_agent):
    membership = Membership(stopped_agent.folder)
    old = membership.record.identity
    membership.update(identity=Identity(old.key, old.chain, received_at=time.time() - 12 * 86_400))
    return old


def scrape(agent):
    (target,) = json.loads((agent.state_dir / "metrics/agent-edge.json").read_text())[0]["targets"]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{target}/metrics") as page:
        return dict(line.rsplit(" ", 1) for line in page.read().decode().splitlines() if line[0] != "#")


def test_an_agent_has_two_connections_no_port_and_a_key_that_nobody_else_reads(mesh):
    wait_until(lambda: len(connections(mesh.sim, psutil.CONN_ESTABLISHED)) == 2)
    assert not connections(mesh.sim, psutil.CONN_LISTEN)
    assert stat.S_IMODE((mesh.sim.folder / "membership.json").stat().st_mode) == 0o600


def test_the_mesh_goes_before_the_agents_own_file(mesh):
    edge = next(each for each in mesh.client().clusters() if each.name == "edge")
    assert (edge.labels["kind"], edge.labels["rack"]) == ("here", "7")
    assert "these keys of the configuration: reservationSeconds" in mesh.edge.log()


def test_files_logs_and_commands_go_through_the_tunnel(mesh, tmp_path):
    client, content, done = mesh.client(), os.urandom(3 * 2**20), tmp_path / "done"
    (tmp_path / "up").mkdir()
    (tmp_path / "up/in").write_bytes(content)
    job = shell(f"cp in out; {UNTIL_TOLD}", env={"DONE": str(done)}, upload=tmp_path / "up", keep=["out"])
    job_id = client.submit(job)
    assert next(client.logs(job_id, follow=True)).data == b"begun\n"
    reach(client, job_id, "running")
    assert client.exec(job_id, ["cat", "out"]).stdout == content
    finish(client, job_id, done)
    client.download(job_id, to=tmp_path / "down")
    assert (tmp_path / "down/out").read_bytes() == content
    wait_for_store(mesh, job_id)
    assert text(client, job_id) == b"begun\nended\n"


def test_a_job_is_moved_in_a_pool_that_only_the_mesh_defines(mesh):
    client = mesh.client()
    lasting = {"simulated.berth/duration": "3600"}
    job_id = client.submit(berth.JobSpec(["work"], pool="spare", movable=True, annotations=lasting))
    source = reach(client, job_id, "running").node
    target = "b" if source == "a" else "a"
    plan = client.apply_plan(client.plan_moves(moves=[(job_id, source, target)], cluster="sim").id)
    *_, last = client.watch_plan(plan.id)
    assert (last.state, reach(client, job_id, "running").node) == ("succeeded", target)


def test_a_restart_needs_no_token_and_a_renewal_cuts_nothing(mesh, tmp_path):
    client, edge = mesh.client(), mesh.edge
    job_id = waiting_job(client, tmp_path / "done")
    edge.kill()
    edge.token_file.unlink()
    old = make_renewal_due(edge)
    edge.start()
    wait_until(lambda: "has renewed its certificate" in edge.log())
    new = Membership(edge.folder).record.identity
    assert new.key != old.key
    expiry = scrape(edge)['berth_certificate_expiry_timestamp_seconds{certificate="cluster",cluster="edge"}']
    assert float(expiry) == new.expires_at
    assert client.exec(job_id, ["echo", "inside"]).stdout == b"inside\n"
    finish(client, job_id, tmp_path / "done")
    assert "has closed" not in edge.log()
    assert listed_certificates(mesh, "edge") == [new.chain]


def test_a_revoked_agent_keeps_its_runs_and_takes_up_a_new_token_and_its_labels(mesh, tmp_path):
    client, edge = mesh.client(), mesh.edge
    job_id = waiting_job(client, tmp_path / "done")
    mesh.cli("clusters", "revoke", "edge")
    wait_until(lambda: "the mesh refuses this agent" in edge.log())
    edge.invite("--label", "kind=here", "--label", "rack=8")
    wait_until(lambda: any(each.ready and each.labels.get("rack") == "8" for each in client.clusters()))
    finish(client, job_id, tmp_path / "done")
    assert client.wait(client.submit(shell("true")), timeout=60).state == "succeeded"


def test_a_ledger_restored_from_before_a_renewal_takes_the_agent_back(mesh, tmp_path):
    client, edge = mesh.client(), mesh.edge
    job_id = waiting_job(client, tmp_path / "done")
    with closing(sqlite3.connect(mesh.state_dir / "ledger.db")) as ledger:
        backup = ledger.execute("SELECT digest, chain FROM cluster_certificates WHERE cluster = 'edge'").fetchone()
        edge.kill()
        old = make_renewal_due(edge)
        edge.start()
        wait_until(lambda: old.chain not in listed_certificates(mesh, "edge"))
        with ledger:
            ledger.execute("UPDATE cluster_certificates SET digest = ?, chain = ? WHERE cluster = 'edge'", backup)
    wait_until(lambda: old.chain not in listed_certificates(mesh, "edge"))
    finish(client, job_id, tmp_path / "done")


def test_a_worker_joins_a_joined_cluster_over_tls(mesh, tmp_path):
    # Only "localhost" in lower case counts as loopback, so this stands for an address on a network.
    listen = free_address().replace("127.0.0.1", "LOCALHOST")
    JoinedAgent(mesh, hosts_cluster(workerListen=listen), invitation=["--label", "kind=rack"]).ready()
    (token := mesh.folder / "host.token").write_text(mesh.cli("hosts", "invite", "one").stdout)
    assert read_join_token(token, "host").authorities
    mesh.spawn("worker", "--no-isolation", "--agent", listen, "--join-token-file", token)
    (tmp_path / "in").write_text("sent\n")
    client = mesh.client()
    job = client.wait(client.submit(shell("cat in", "rack", upload=tmp_path)), timeout=60)
    assert (job.state, job.node, text(client, job.id)) == ("succeeded", "one", b"sent\n")


def test_doctor_examines_an_agent_through_its_tunnel_and_on_its_machine(mesh):
    own = Report.of_command(mesh, "--agent", "--config", mesh.sim.config_file, "--state-dir", mesh.sim.state_dir)
    assert not own.all("fault")
    assert Report.of_command(mesh).one("ok", "tunnel", "agent sim") == "both of its lanes are open"


def test_a_spent_token_is_refused_with_the_remedy(mesh):
    arguments = [mesh.folder / "elsewhere" if each == mesh.sim.state_dir else each for each in mesh.sim.arguments]
    result = mesh.cli(*arguments, check=False)
    assert result.returncode == 1
    assert "the join token has been used. Start the agent with the state folder" in result.stderr


def test_an_agent_stops_in_good_order(mesh):
    assert mesh.sim.kill(signal.SIGTERM) == 0
    assert "Traceback" not in mesh.sim.log() + mesh.edge.log()
