"""An invited cluster's life as its operator sees it, in a mesh with TLS that starts with no cluster."""

import json

import pytest

from berth import JobSpec
from berth._cert_set import make_set
from tests.support.doctor import Report
from tests.support.joined import JoinedAgent
from tests.support.mesh import Mesh, wait_until
from tests.support.ports import free_address
from tests.support.simulated import reach, simulated


def files(role):
    return {"ca": "certs/ca.crt", "cert": f"certs/{role}.crt", "key": f"certs/{role}.key"}


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("invited")
    make_set(folder / "certs", [])
    tls = files("service") | {"publicCert": "certs/public.crt", "publicKey": "certs/public.key"}
    with Mesh(folder, {"defaultCluster": False, "tls": tls, "autoscaling": {"rules": []}}) as mesh:
        yield mesh


def cluster(client, name):
    return next((each for each in client.clusters() if each.name == name), None)


def entry(mesh, name):
    return simulated(mesh.folder, name, [("n", {"cpu": 4})])


def refusal(agent):
    assert agent.start().process.wait(60) == 1
    return agent.log().splitlines()[-1]


def test_each_state_is_told_apart_and_a_run_outlasts_revoking_until_it_is_given_up(module_mesh):
    mesh, client = module_mesh, module_mesh.client()
    job_id = client.submit(JobSpec(["true"], cluster_selector="site=edge"))
    assert "has no cluster" in client.explain(job_id).summary

    agent = JoinedAgent(mesh, entry(mesh, "edge"), invitation=("--label", "site=edge"), start=False)
    invited = cluster(client, "edge")
    assert (invited.invitation, invited.labels, invited.ready) == ("invited", {"site": "edge"}, False)
    wait_until(lambda: "has not joined yet" in client.explain(job_id).summary)
    assert "has not joined yet" in mesh.json("services")[-1]["message"]
    report = Report.of_command(mesh)
    assert "has not joined yet" in report.one("warning", "contact", "agent edge")
    assert not report.all("fault")

    agent.start().ready()
    (run,) = reach(client, job_id, "running").runs
    assert cluster(client, "edge").invitation == "joined"
    mesh.cli("autoscale", "set", "small", "cluster=edge", "minIdle=1", "maxIdle=2", "cooldownSeconds=60")
    assert "revoke edge" in mesh.cli("clusters", "invite", "edge", check=False).stderr

    agent.kill()
    wait_until(lambda: "its agent is not connected" in cluster(client, "edge").message)
    assert "out of contact" in Report.of_command(mesh).one("fault", "contact", "agent edge")

    assert json.loads(mesh.cli("clusters", "revoke", "edge", "-o", "json").stdout)["run_count"] == 1
    revoked = cluster(client, "edge")
    assert (revoked.invitation, revoked.ready, revoked.run_count) == ("revoked", False, 1)
    assert "which is revoked" in client.explain(job_id).summary

    agent.invite("--label", "site=edge")
    agent.start().ready()
    assert [(each.uid, each.end_reason) for each in client.get(job_id).runs] == [(run.uid, None)]

    mesh.cli("clusters", "revoke", "edge")
    wait_until(lambda: "revoked" in agent.log())
    mesh.cli("clusters", "give-up", "edge")
    assert [each.end_reason for each in client.get(job_id).runs] == ["given_up"]
    wait_until(lambda: not cluster(client, "edge"))


def test_an_agent_with_an_expired_or_a_used_token_is_told_so(module_mesh):
    mesh = module_mesh
    agent = JoinedAgent(mesh, entry(mesh, "late"), invitation=("--expires", "0.001"), start=False)
    wait_until(lambda: cluster(mesh.client(), "late").invitation == "expired")
    assert "has expired" in refusal(agent)

    agent.invite()
    agent.start().ready().kill()
    agent.state_dir.rename(agent.state_dir.with_name("lost"))
    assert "has been used" in refusal(agent)
    mesh.cli("clusters", "revoke", "late")


def test_a_configured_cluster_turns_to_dialling_out_and_keeps_its_run(module_mesh):
    mesh, client, address = module_mesh, module_mesh.client(), free_address()
    settings = entry(mesh, "old") | {"labels": {"site": "old"}}
    (mesh.folder / "direct.yaml").write_text(json.dumps({"clusters": [settings], "tls": files("agent")}))
    direct = mesh.spawn("serve", "agent", "--config", "direct.yaml", "--state-dir", "joined/old", "--listen", address)
    mesh.config["remoteClusters"] = {"old": {"address": address}}
    mesh.write_config()
    mesh.cli("reload")
    job_id = client.submit(JobSpec(["true"], cluster_selector="site=old"))
    (run,) = reach(client, job_id, "running").runs
    assert "is in the configuration" in mesh.cli("clusters", "invite", "old", check=False).stderr

    del mesh.config["remoteClusters"]
    mesh.write_config()
    mesh.cli("reload")
    direct.terminate()
    direct.wait(30)
    JoinedAgent(mesh, settings).ready()
    client.cancel([job_id])
    job = client.wait(job_id, timeout=60)
    assert (job.state, [each.uid for each in job.runs]) == ("cancelled", [run.uid])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["a b"], "cannot be a cluster's name"), (["a", "--pool", "x"], "no pool"), (["a", "-l", "k=v w"], "label value")],
)
def test_a_bad_invitation_is_refused_and_prints_no_token(module_mesh, arguments, words):
    result = module_mesh.cli("clusters", "invite", *arguments, check=False)
    assert (result.returncode, result.stdout, words in result.stderr) == (1, "", True)
