"""Crashes and delays at each step of submitting and committing, judged by what the cluster really started."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import berth
from berth import JobSpec
from tests.support.mesh import Mesh, wait_until
from tests.support.ports import free_address
from tests.support.simulated import is_listening, journal, reach, simulated
from tests.support.traps import Traps


@pytest.fixture(scope="module")
def traps(tmp_path_factory, ledger):
    return Traps(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def ledger(request):
    return request.param


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory, traps, ledger):
    folder = tmp_path_factory.mktemp("mesh")
    nodes = [
        ("solo", {"cpu": 4}, {"case": "solo"}),
        ("a", {"cpu": 8}, {"case": "pair"}),
        ("b", {"cpu": 8}, {"case": "pair"}),
    ]
    config = {"clusters": [simulated(folder, "sim", nodes)], "reservationSeconds": 1, "agentTimeoutSeconds": 1}
    with Mesh(folder, config, traps.env, ledger) as mesh:
        yield mesh


def whole_node(**more):
    return JobSpec(["work"], requests={"cpu": 4}, node_selector="case=solo", **more)


def is_empty(client):
    (cluster,) = client.clusters()
    return cluster.ready and (cluster.used["cpu"], cluster.run_count, cluster.reservation_count) == (0, 0, 0)


@pytest.mark.parametrize("point", ["before-submit", "after-submit"])
def test_a_submit_that_is_cut_off_and_sent_again_makes_one_job(mesh, traps, point):
    """Submit is killed just before or after its write. The request's id and the job are saved together."""
    client = mesh.client(retry_seconds=60)
    traps.kill_at(point)
    job_id = client.submit(whole_node(name=point), request_id=point)
    traps.wait_for(point)
    assert client.submit(whole_node(name=point), request_id=point) == job_id
    assert [job.id for job in client.list() if job.name == point] == [job_id]
    reach(client, job_id, "running")
    assert journal(mesh, "sim", job_id) == [("start", "solo")]


def test_one_request_sent_to_two_submits_at_once_makes_one_job(mesh, traps):
    address = free_address()
    replica = mesh.spawn("serve", "submit", "--config", mesh.state_dir / "mesh.yaml", "--listen", address)
    wait_until(lambda: is_listening(address))
    with berth.Client(address, token=mesh.token, retry_seconds=60) as second, ThreadPoolExecutor() as threads:
        clients = [mesh.client(), second]
        with traps.holding("before-submit"):
            replies = [threads.submit(client.submit, whole_node(name="twice"), request_id="k") for client in clients]
            traps.wait_for("before-submit", times=2)
        (job_id,) = {reply.result() for reply in replies}
        assert [job.id for job in second.list() if job.name == "twice"] == [job_id]
        reach(second, job_id, "running")
    replica.terminate()
    assert replica.wait(30) == 0
    assert journal(mesh, "sim", job_id) == [("start", "solo")]


@pytest.mark.parametrize(
    "point",
    [
        "before-create",
        "after-create",
        "before-record",
        "after-record",
        "before-start",
        "after-start",
        "before-apply_reports",
    ],
)
def test_a_crash_at_any_step_of_the_commit_starts_the_job_once_and_leaves_nothing_reserved(mesh, traps, point):
    client = mesh.client()
    wait_until(lambda: is_empty(client))
    traps.kill_at(point)
    job_id = client.submit(whole_node())
    traps.wait_for(point)
    reach(client, job_id, "running")
    assert journal(mesh, "sim", job_id) == [("start", "solo")]
    client.cancel(job_id)
    reach(client, job_id, "cancelled")
    wait_until(lambda: is_empty(client))


def test_a_cancel_during_a_retry_leaves_nothing_running(mesh, traps):
    """The second run's launch is delayed, and reaches the cluster only after the job is cancelled."""
    client = mesh.client()
    script = {"simulated.berth/duration": "0.5", "simulated.berth/exit-code": "1"}
    with traps.holding("after-start"):
        job_id = client.submit(
            JobSpec(["work"], requests={"cpu": 4}, node_selector="case=pair", annotations=script, retries=9)
        )
        traps.wait_for("after-start")
        with traps.holding("before-start"):
            wait_until(lambda: len(client.get(job_id).runs) >= 2)
            traps.wait_for("before-start")
            client.cancel(job_id)
            job = reach(client, job_id, "cancelled")
    # The delayed launch has now reached the cluster, and so has this later one.
    reach(client, client.submit(whole_node()), "running")
    assert client.get(job_id) == job
    assert job.runs[0].end_reason == "failed"
    assert all(run.start_time is None for run in job.runs[1:])
    assert [event for event, _ in journal(mesh, "sim", job_id)] == ["start", "end"]
    assert {node.name: node.used["cpu"] for node in client.nodes().nodes} == {"a": 0, "b": 0, "solo": 4000}


def test_a_slow_launch_keeps_its_room_past_every_timeout(mesh, traps):
    """The run may have started although no answer came, so a timer alone must not free its room."""
    client = mesh.client()
    timeouts = mesh.log("commit").count("no answer in time")
    with traps.holding("after-start"), traps.holding("after-abort"):
        first = client.submit(whole_node())
        traps.wait_for("after-start")
        second = client.submit(whole_node())
        traps.wait_for("after-abort")  # The reservation has expired.
        wait_until(lambda: mesh.log("commit").count("no answer in time") > timeouts)
        assert client.explain(second).reason == "no_room"
        assert journal(mesh, "sim", second) == []
    assert len(reach(client, first, "running").runs) == 1
    client.cancel(first)
    reach(client, second, "running")
    assert journal(mesh, "sim")[-3:] == [("start", "solo"), ("end", "solo"), ("start", "solo")]


def test_a_cancel_between_reserve_and_record_aborts_the_reservation(mesh, traps):
    client = mesh.client()
    with traps.holding("before-record"):
        job_id = client.submit(whole_node())
        traps.wait_for("before-record")
        client.cancel(job_id)
    wait_until(lambda: is_empty(client))
    assert (client.get(job_id).state, client.get(job_id).runs, journal(mesh, "sim", job_id)) == ("cancelled", (), [])


def test_a_reservation_that_expires_before_its_commit_costs_no_retry(mesh, traps):
    client = mesh.client()
    with traps.holding("before-record"):
        job_id = client.submit(whole_node(retries=0))
        traps.wait_for("before-record")
        wait_until(lambda: is_empty(client))
    job = reach(client, job_id, "running")
    assert job.runs[0].end_reason == "reservation_lost"
    assert journal(mesh, "sim", job_id) == [("start", "solo")]
