"""Jobs that must not run twice, on a real worker that stops answering."""

import json
import signal

import pytest

from berth import InvalidRequestError, JobSpec
from tests.support.mesh import is_alive, wait_until
from tests.support.sharing import set_limit
from tests.support.simulated import reach
from tests.support.workers import Worker, hosts, hosts_cluster

MESH_CONFIG = {"clusters": [hosts_cluster()], "pools": [{"name": "default", "preemption": {"intervalSeconds": 0.1}}]}
ONCE = {"berth/at-most-once": "true"}


@pytest.fixture(scope="module", autouse=True)
def worker(module_mesh):
    return Worker(module_mesh, "only", cpu="3").joined()


def start(client, starts, **fields):
    """Return a running job, which notes the process of each start in a file."""
    script = f"echo $$ >> {starts}; exec sleep 300"
    job_id = client.submit(JobSpec(["sh", "-c", script], requests={"cpu": 1}, **fields))
    wait_until(lambda: starts.exists() and starts.read_text())
    return reach(client, job_id, "running").id


@pytest.mark.parametrize("fail", [False, True], ids=["at most once", "give-up --fail"])
def test_a_job_that_is_given_up_fails_and_is_shown_as_maybe_alive_until_its_worker_confirms(
    mesh, worker, tmp_path, fail
):
    client, starts = mesh.client(), tmp_path / "starts"
    job_id = start(client, starts, **({"retries": 3} if fail else {"annotations": ONCE}))
    worker.kill(signal.SIGKILL)
    wait_until(lambda: not hosts(client)["only"].connected)
    listed = json.loads(mesh.cli("nodes", "give-up", "metal/only", "--dry-run", "-o", "json").stdout)
    assert (listed["job_ids"], client.get(job_id).state) == ([job_id], "running")

    mesh.cli("nodes", "give-up", "metal/only", *["--fail"] * fail)
    if fail:
        mesh.kill("agent-metal")  # The doubt must outlast the agent.
        wait_until(lambda: client.clusters()[0].ready, interval=0.1)
    wait_until(lambda: f"(given_up), of jobs {job_id}" in mesh.log("commit"))
    assert "run 1 may still be alive on metal/only" in mesh.cli("get", job_id).stdout
    job, process = client.get(job_id), int(starts.read_text())
    assert (job.state, [(run.end_reason, run.may_be_alive) for run in job.runs]) == ("failed", [("given_up", True)])
    assert is_alive(process)

    worker.start().joined()
    wait_until(lambda: not client.get(job_id).runs[0].may_be_alive, interval=0.1)
    assert (is_alive(process), starts.read_text()) == (False, f"{process}\n")
    assert f"stops the run {job.runs[0].uid} on the host" in mesh.log("agent-metal")


def test_a_job_that_runs_at_most_once_is_neither_preempted_nor_moved(mesh, tmp_path):
    admin, hog = mesh.client(), mesh.client(as_user="hog")
    set_limit(admin, "share", "hog", "default", cpu="100m")
    plain = start(hog, tmp_path / "plain")
    spared = [start(hog, tmp_path / f"once-{n}", annotations=ONCE) for n in range(2)]  # The newest would go first.
    assert admin.wait(admin.submit(JobSpec(["true"], requests={"cpu": 1})), timeout=60).state == "succeeded"
    assert admin.get(plain).runs[0].end_reason == "preempted"
    assert [[run.end_reason for run in admin.get(each).runs] for each in spared] == [[None], [None]]
    drain = mesh.cli("moves", "plan", "--drain", "metal/only", "--force", check=False)
    assert "at most once" in drain.stdout + drain.stderr


@pytest.mark.parametrize("fields", [{"retries": 1}, {"movable": True}])
def test_at_most_once_is_refused_beside_a_setting_that_would_repeat_the_job(mesh, fields):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(fields))}: .* at most once"):
        mesh.client().submit(JobSpec(["true"], annotations=ONCE, **fields))
