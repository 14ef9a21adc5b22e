"""Two copies of each scheduler service, on one ledger."""

from importlib.metadata import version

import pytest

from berth import JobSpec
from tests.support.copies import SCHEDULER, Copies
from tests.support.mesh import wait_until
from tests.support.postgres import Postgres
from tests.support.simulated import journal, simulated

CLUSTERS = ("east", "west")
BRIEF = JobSpec(["true"], requests={"cpu": 1}, annotations={"simulated.berth/duration": "0.05"})


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    clusters = [simulated(folder, name, [(f"{name}-{n}", {"cpu": 16}) for n in range(4)]) for name in CLUSTERS]
    with Postgres(tmp_path_factory.mktemp("postgres")) as postgres:
        config = {"clusters": clusters, "ledger": postgres.new_database(), "reservationSeconds": 3}
        with Copies(folder / "mesh", config, 2, by_name=["decision"]) as mesh:
            yield mesh


@pytest.fixture
def mesh(module_mesh):
    module_mesh.restore()
    return module_mesh


def starts(mesh):
    return sum(event == "start" for cluster in CLUSTERS for event, _ in journal(mesh, cluster))


def assert_each_runs_once(mesh, client, ids, starts_before):
    assert {job.state for job in client.wait_many(ids, timeout=60)} == {"succeeded"}
    assert starts(mesh) - starts_before == len(ids)


def test_every_copy_reports_its_version_whether_listed_by_name_or_by_address(mesh):
    assert all(entry.startswith("localhost:") for entry in mesh.config["services"]["decision"])
    listed = mesh.json("services")
    assert {each["version"] for each in listed} == {version("berth-scheduler")}
    expected = {(name.split("-")[0], address) for name, address in mesh.addresses.items() if name != "submit-1"}
    assert {(each["service"], each["address"]) for each in listed} >= expected
    assert {mesh.status(name).version for name in mesh.addresses} == {version("berth-scheduler")}


def test_the_copies_share_the_load(mesh):
    clients, before, ids = [mesh.client(name) for name in mesh.copies["submit"]], starts(mesh), []

    def all_have_worked():
        for client in clients:
            ids.extend(client.submit_many([BRIEF] * 20).ids)
        clients[0].wait_many(ids[-40:], timeout=60)
        return all(mesh.counts("decision", "attempts") + mesh.counts("commit", "attempts"))

    wait_until(all_have_worked)
    assert_each_runs_once(mesh, clients[1], ids, before)
    assert sum(mesh.counts("commit", "attempts")) >= len(ids)


def test_sigterm_drains_each_service_and_loses_nothing(mesh):
    leaving, staying = mesh.client("submit-0"), mesh.client("submit-1")
    before, ids = starts(mesh), []
    for service in reversed(SCHEDULER):
        ids += leaving.submit_many([BRIEF] * 200).ids
        assert mesh.drain(f"{service}-0") == 0, mesh.log(f"{service}-0")
    ids += staying.submit_many([BRIEF] * 200).ids
    assert mesh.drain("agent-east") == 0
    mesh.start("agent-east")
    assert_each_runs_once(mesh, staying, ids, before)


def test_the_other_copies_carry_on_when_one_of_each_is_killed(mesh):
    # After the test above these hold the leases, so that the others have to take them over.
    dying, staying = mesh.client("submit-1"), mesh.client("submit-0")
    before = starts(mesh)
    ids = list(dying.submit_many([BRIEF] * 400).ids)
    wait_until(lambda: starts(mesh) > before)
    for service in SCHEDULER:
        mesh.kill(f"{service}-1")
    ids += staying.submit_many([BRIEF] * 100).ids
    assert_each_runs_once(mesh, staying, ids, before)
    silent = [line.split()[0] for line in mesh.cli("services").stdout.splitlines() if "no answer" in line]
    assert [name for name in silent if name != "submit"] == ["sampler", "decision", "commit"]
