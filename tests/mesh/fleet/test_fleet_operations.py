"""Silent clusters, rival agents, cordons and giving up."""

import json
import shutil

import pytest

from berth import JobSpec
from tests.support.copies import Copies
from tests.support.doctor import Report
from tests.support.mesh import wait_until
from tests.support.ports import free_addresses
from tests.support.simulated import journal, reach, simulated


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")

    def cluster(name):
        nodes = [(node, {"cpu": 16}) for node in (f"{name}-1", "twin")]
        return simulated(folder, name, nodes, labels={"side": name})

    config = {"clusters": [cluster("east"), cluster("west")], "agentTimeoutSeconds": 3, "reservationSeconds": 3}
    with Copies(folder / "mesh", config) as mesh:
        yield mesh


@pytest.fixture
def mesh(module_mesh):
    yield module_mesh
    module_mesh.restore()
    module_mesh.cancel_all()


@pytest.fixture
def client(mesh):
    return mesh.client()


def job(**fields):
    return JobSpec(["true"], requests={"cpu": 1}, **fields)


def running(client, count=1, **fields):
    return [reach(client, each, "running") for each in client.submit_many([job(**fields)] * count).ids]


def running_in_the_east(mesh, client, count):
    """Return jobs that are there, but could go anywhere."""
    mesh.cli("clusters", "cordon", "west")
    jobs = running(client, count)
    mesh.cli("clusters", "uncordon", "west")
    assert {each.cluster for each in jobs} == {"east"}
    return jobs


def cluster(client, name):
    return next(each for each in client.clusters() if each.name == name)


def events(mesh, name, job_id):
    return [event for event, _ in journal(mesh, name, job_id)]


def runs_again(client, job_id):
    return wait_until(lambda: (now := client.get(job_id)).state == "running" and len(now.runs) > 1 and now)


def refusal(mesh, *arguments):
    result = mesh.cli(*arguments, check=False)
    assert result.returncode != 0
    return result.stderr


def test_a_silent_cluster_keeps_its_runs_and_new_jobs_go_elsewhere(mesh, client):
    first = running_in_the_east(mesh, client, 5)
    mesh.pause("agent-east")
    wait_until(lambda: not cluster(client, "east").ready)
    assert {each.cluster for each in running(client, 5)} == {"west"}
    assert [client.get(each.id) for each in first] == first

    mesh.resume("agent-east")
    running(client, cluster_selector="side=east")
    assert [client.get(each.id) for each in first] == first
    for each in first:
        assert (events(mesh, "east", each.id), events(mesh, "west", each.id)) == (["start"], [])


def test_a_paused_agent_holds_up_no_job_that_can_go_elsewhere(mesh, client):
    mesh.pause("agent-east")
    bound = client.submit(job(cluster_selector="side=east"))
    assert {each.cluster for each in running(client, 20)} == {"west"}
    assert client.get(bound).state == "queued"
    mesh.resume("agent-east")
    assert reach(client, bound, "running").cluster == "east"


def test_a_cluster_that_is_given_up_loses_its_jobs_and_stops_their_runs_on_its_return(mesh, client):
    jobs = running_in_the_east(mesh, client, 3)
    assert "in contact" in refusal(mesh, "clusters", "give-up", "east")
    mesh.kill("agent-east")
    assert "--cluster" in refusal(mesh, "nodes", "give-up", "west-1")
    answer = json.loads(mesh.cli("clusters", "give-up", "east", "-o", "json").stdout)
    assert answer == {"cluster": "east", "node": None, "run_count": 3}
    for each in jobs:
        moved = runs_again(client, each.id)
        assert (moved.runs[0].end_reason, moved.cluster) == ("given_up", "west")
        assert events(mesh, "east", each.id) == ["start"]
    assert 'gave up the cluster "east"' in mesh.cli("get", jobs[0].id).stdout
    assert [chunk.run for chunk in client.logs(jobs[0].id) if chunk.problem] == [1]

    mesh.start("agent-east")
    wait_until(lambda: all(events(mesh, "east", each.id) == ["start", "end"] for each in jobs))
    assert {(client.get(each.id).state, client.get(each.id).cluster) for each in jobs} == {("running", "west")}


def test_giving_up_a_node_moves_its_jobs_and_no_others(mesh, client):
    (bystander,) = running(client, node_selector="kubernetes.io/hostname=twin", cluster_selector="side=east")
    mesh.cli("nodes", "cordon", "east/twin")
    (lost,) = running(client, cluster_selector="side=east")
    mesh.cli("nodes", "cordon", "east-1")
    mesh.cli("nodes", "uncordon", "twin", "--cluster", "east")
    assert mesh.cli("nodes", "give-up", "east-1").stdout == "gave up 1 run on node east/east-1\n"
    moved = runs_again(client, lost.id)
    assert (moved.runs[0].end_reason, moved.node) == ("given_up", "twin")
    assert 'gave up the node "east-1"' in moved.runs[0].message
    wait_until(lambda: ("end", "east-1") in journal(mesh, "east", lost.id))
    assert client.get(bystander.id) == bystander
    mesh.cli("nodes", "uncordon", "east/east-1")


def test_cordons_hold_across_the_restart_of_an_agent(mesh, client):
    (earlier,) = running(client, cluster_selector="side=east")
    mesh.cli("clusters", "cordon", "east")
    mesh.cli("nodes", "cordon", "west/twin")
    waiting = client.submit(job(cluster_selector="side=east"))
    for name in ("agent-east", "agent-west"):
        mesh.kill(name)
    mesh.restore()
    assert {(each.cluster, each.node) for each in running(client, 8)} == {("west", "west-1")}
    assert (client.get(waiting).state, client.get(earlier.id).state) == ("queued", "running")
    lines = mesh.cli("clusters").stdout.partition("\n\n")[0].splitlines()
    assert [line.split()[-1] for line in lines] == ["STATUS", "cordoned", "ready"]
    assert [node["name"] for node in mesh.json("nodes", "--cluster", "west") if node["cordoned"]] == ["twin"]

    mesh.cli("clusters", "uncordon", "east")
    mesh.cli("nodes", "uncordon", "west/twin")
    assert reach(client, waiting, "running").cluster == "east"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["clusters", "cordon", "north"], 'no cluster "north"'),
        (["nodes", "cordon", "nowhere"], 'no node "nowhere"'),
        (["nodes", "give-up", "twin"], "in each of east, west"),
        (["nodes", "cordon", "east/"], "name is empty"),
        (["nodes", "--cluster", "east", "cordon", "west-1"], 'put it after "cordon"'),
    ],
)
def test_a_name_that_is_wrong_or_unclear_changes_nothing(mesh, client, arguments, words):
    assert words in refusal(mesh, *arguments)
    assert not any(each.cordoned for each in (*client.clusters(), *client.nodes().nodes))


def test_a_second_agent_on_the_same_folder_refuses_to_start(mesh):
    (address,) = free_addresses(1)
    command = ["serve", "agent", "--cluster", "east", "--config", "berth.yaml", "--listen", address]
    assert "another agent is using" in refusal(mesh, *command)


def other_folder(mesh, path):
    path.mkdir(mode=0o700)
    shutil.copy(mesh.state_dir / "service-token", path)
    return path


def test_an_agent_with_other_state_is_not_accepted_while_runs_are_open(mesh, client, tmp_path):
    (held,) = running(client, cluster_selector="side=east")
    mesh.kill("agent-east")
    mesh.start("agent-east", "--state-dir", other_folder(mesh, tmp_path / "other"))
    waiting = client.submit(job(cluster_selector="side=east"))
    wait_until(lambda: "lacks the state" in cluster(client, "east").message)
    assert not cluster(client, "east").ready
    assert (client.get(held.id), client.get(waiting).state) == (held, "queued")

    mesh.kill("agent-east")
    mesh.start("agent-east")
    assert reach(client, waiting, "running").cluster == "east"
    assert client.get(held.id) == held


def test_an_older_life_of_an_agent_is_refused(mesh, client, tmp_path):
    services, older = mesh.config["services"], mesh.running["agent-east"]
    (address,) = free_addresses(1)
    mesh.launch("agent-east", "--state-dir", other_folder(mesh, tmp_path / "other"), listen=address)
    try:
        mesh.await_serving("agent-east", address)
        mesh.configure(services=services | {"agents": services["agents"] | {"east": address}})
        wait_until(lambda: address in mesh.cli("services").stdout)
        wait_until(lambda: cluster(client, "east").ready)
    finally:
        mesh.kill("agent-east")
        mesh.running["agent-east"] = older
        mesh.configure(services=services)
    waiting = client.submit(job(cluster_selector="side=east"))
    wait_until(lambda: "a later agent" in cluster(client, "east").message)
    assert client.get(waiting).state == "queued"

    mesh.kill("agent-east")
    mesh.start("agent-east")
    assert len(reach(client, waiting, "running").runs) == 1


def test_a_cluster_is_added_and_removed_with_no_restart(mesh, client, tmp_path):
    before, (address,) = mesh.pids(), free_addresses(1)
    north = simulated(tmp_path, "north", [("north-1", {"cpu": 4})], labels={"side": "north"})
    (tmp_path / "agent.yaml").write_text(json.dumps({"clusters": [north], "stateDir": str(mesh.state_dir)}))
    mesh.launch("agent-north", listen=address, config=tmp_path / "agent.yaml")
    waiting = client.submit(job(cluster_selector="side=north"))
    mesh.configure(remoteClusters={"north": {"address": address}})
    assert reach(client, waiting, "running").cluster == "north"
    client.cancel(waiting)
    reach(client, waiting, "cancelled")

    mesh.configure(remoteClusters={})
    wait_until(lambda: [each.name for each in client.clusters()] == ["east", "west"])
    mesh.kill("agent-north")
    assert {each.cluster for each in running(client, 10)} <= {"east", "west"}
    assert mesh.pids() == before


def test_the_ledger_tells_of_a_stopped_cluster_and_doctor_of_the_runs_on_one_that_is_not_listed(mesh, client, tmp_path):
    (address,) = free_addresses(1)
    south = simulated(tmp_path, "south", [("south-1", {"cpu": 32})], labels={"side": "south"})
    (tmp_path / "agent.yaml").write_text(json.dumps({"clusters": [south], "stateDir": str(mesh.state_dir)}))
    mesh.launch("agent-south", listen=address, config=tmp_path / "agent.yaml")
    mesh.configure(remoteClusters={"south": {"address": address}})
    jobs = running(client, 20, cluster_selector="side=south")
    wait_until(lambda: len(client.clusters()) == 3)
    mesh.cli("clusters", "cordon", "south")
    mesh.kill("agent-south")
    stopped = cluster(client, "south")
    assert (stopped.ready, stopped.run_count, stopped.cordoned) == (False, 20, True)
    (note,) = client.logs(jobs[0].id, skip_unreadable=True)
    assert 'cluster "south"' in note.problem

    mesh.configure(remoteClusters={})
    wait_until(lambda: len(client.clusters()) == 2)
    assert '"south" is not in the configuration, and has 20 open' in Report.of_command(mesh).one("warning", "runs")
    assert "berth clusters give-up south" in client.explain(jobs[0].id).remedy
    mesh.cli("clusters", "give-up", "south")
    assert Report.of_command(mesh).all("warning", "runs") == []
    outline = mesh.client(as_user="another").get(jobs[0].id)
    assert (outline.redacted, outline.runs[0].may_be_alive) == (True, True)
