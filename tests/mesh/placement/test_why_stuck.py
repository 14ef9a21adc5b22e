"""A job that has room and does not start names the step that is stuck. One that is starved names the threshold."""

import contextlib

import apsw
import psutil
import pytest

import berth
from tests.support.copies import Copies
from tests.support.mesh import wait_until
from tests.support.ports import free_addresses
from tests.support.sharing import set_limit, work
from tests.support.simulated import reach, simulated
from tests.support.traps import Traps


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return Traps(tmp_path_factory.mktemp("traps"))


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory, traps):
    folder = tmp_path_factory.mktemp("stuck")
    nodes = [(pool, {"cpu": 8}, {"berth/pool": pool}) for pool in ("main", "evict")]
    pools = [{"name": "main"}, {"name": "evict", "preemption": {"intervalSeconds": 0.1}}]
    config = {"clusters": [simulated(folder, "east", nodes)], "pools": pools, "defaultPool": "main"}
    with Copies(folder, config, env=traps.env | {"BERTH_LEDGER": ""}) as mesh:
        yield mesh


@contextlib.contextmanager
def ledger_locked(mesh):
    with contextlib.closing(apsw.Connection(str(mesh.state_dir / "ledger.db"))) as connection:
        connection.set_busy_timeout(30_000)
        connection.execute("BEGIN IMMEDIATE")
        yield connection
        connection.execute("COMMIT")


@contextlib.contextmanager
def paused(mesh, name):
    with ledger_locked(mesh):  # Or it might keep the lock for as long as it is paused.
        mesh.pause(name)
        wait_until(lambda: psutil.Process(mesh.pids()[name]).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        mesh.resume(name)


def told(client, job_id, words):
    """Wait until `why` says these words."""
    return wait_until(lambda: words in (why := client.explain(job_id)).summary and why, interval=0.1)


@pytest.mark.parametrize("service", ["Commit", "Decision", "Sampler"])
def test_a_job_and_a_gang_that_have_room_name_the_service_that_is_paused(mesh, service):
    client = mesh.client()
    with paused(mesh, f"{service.lower()}-0"):
        ids = client.submit_many([work("main"), work("main", group=berth.GroupSpec(2, gang=True))]).ids
        for job_id in ids[:1] if service == "Sampler" else ids:  # Each such answer takes seconds.
            why = told(client, job_id, f"the {service} service")
            assert (why.reason, "turn is coming" in why.summary) == ("out_of_contact", False)
            assert "resume" in why.remedy
    for job_id in ids:
        reach(client, job_id, "running")


def test_a_job_whose_own_reservation_fills_the_node_names_the_agent_that_is_stuck(mesh, traps):
    client = mesh.client()
    with traps.holding("before-create"):
        job_id = client.submit(work("main", cpu=8))
        why = told(client, job_id, 'cluster "east" is slow to reserve room')
        assert "log of that cluster's agent" in why.remedy
        assert "no room" not in why.summary
    reach(client, job_id, "running")


def test_a_job_that_has_room_names_a_ledger_that_takes_no_writes(mesh, traps):
    client = mesh.client()
    with traps.holding("before-record"):
        job_id = client.submit(work("main"))
        why = told(client, job_id, "the ledger is slow")
        assert why.summary.startswith("1 node has room for it, but its start has been held up for")
    reach(client, job_id, "running")


def test_a_starved_user_is_told_which_threshold_keeps_preemption_from_making_room(mesh):
    admin, hog, starved = mesh.client(), mesh.client(as_user="hog"), mesh.client(as_user="starved")
    reach(hog, hog.submit(work("evict", cpu=8)), "running")
    job_id = starved.submit(work("evict", cpu=6))

    def remedy_for(cause):
        why = told(starved, job_id, cause)
        assert why.reason == "no_room"
        assert "add nodes" not in why.remedy
        assert "hog" not in why.summary + why.remedy
        return why.remedy

    assert "berth share set default --pool evict" in remedy_for("have no share")
    set_limit(admin, "share", "default", "evict", cpu=10)
    assert "safeDruThreshold" in remedy_for("is 0.80, under the safeDruThreshold of 1")
    set_limit(admin, "share", "default", "evict", cpu=8)
    assert "berth share set starved" in remedy_for("not above its own 0.75 by more than the minDruDiff of 0.5")
    assert "preemption" not in starved.explain(starved.submit(work("evict", cpu=9))).summary

    with paused(mesh, "commit-0"):
        set_limit(admin, "share", "starved", "evict", cpu=100)
        told(starved, job_id, "room is kept for it on east/evict, but no Commit service passes orders")
    reach(starved, job_id, "running")


def test_a_job_that_has_room_names_an_agent_that_cannot_reserve(mesh):
    client, agent = mesh.client(), psutil.Process(mesh.pids()["agent-east"])
    limits = agent.rlimit(psutil.RLIMIT_FSIZE)
    agent.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))  # It can no longer write its journal.
    try:
        job_id = client.submit(work("main"))
        why = told(client, job_id, 'cluster "east" reserves nothing')
    finally:
        agent.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert "log of that cluster's agent" in why.remedy
    reach(client, job_id, "running")


def test_a_job_that_has_room_says_that_the_submit_which_ranks_its_pool_is_paused(mesh):
    (mesh.addresses["submit-1"],) = free_addresses(1)
    mesh.start("submit-1")
    client = mesh.client("submit-1")
    with paused(mesh, "submit-0"):
        # The other copy would take the pool over within seconds, so the lease is made to last.
        with ledger_locked(mesh) as connection:
            connection.execute("UPDATE leases SET expires_at = expires_at + 600 WHERE name = 'pool/main'")
        job_id = client.submit(work("main"))
        why = told(client, job_id, 'no Submit service that ranks the pool "main" answers')
        assert "berth services" in why.remedy
    reach(client, job_id, "running")
