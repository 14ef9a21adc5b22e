"""What users and operators are told while a worker or a cluster is away, and no logs are stored."""

import signal

import pytest

from berth import GroupSpec, JobSpec
from tests.support.doctor import Report
from tests.support.mesh import Mesh, wait_until
from tests.support.prometheus import metrics_address, scrape
from tests.support.simulated import reach
from tests.support.workers import Worker, hosts_cluster


def local(name):
    return {"name": name, "connector": "local", "labels": {"kind": "local"}, "capacity": {"cpu": "4"}}


def shell(script, **fields):
    return JobSpec(["sh", "-c", script], requests={"cpu": "100m"}, **fields)


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    config = {"clusters": [hosts_cluster(labels={"kind": "hosts"}), local("old")], "store": {"logCapacity": 0}}
    with Mesh(tmp_path_factory.mktemp("absences"), config, metrics=True) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def worker(module_mesh):
    return Worker(module_mesh, "sleepy").joined()


def test_logs_after_a_cluster_was_renamed_shows_the_runs_that_can_be_read(mesh):
    client = mesh.client()
    job_id = client.submit(shell("echo hello; exit 1", cluster_selector="kind=local"))
    client.wait(job_id, timeout=60)
    mesh.config["clusters"][1] = local("new")
    mesh.write_config()
    mesh.cli("reload")
    wait_until(lambda: {each.name for each in client.clusters()} == {"metal", "new"})
    client.retry(job_id)
    client.wait(job_id, timeout=60)

    done = mesh.cli("logs", job_id, check=False)
    assert (done.returncode, done.stdout) == (1, "hello\n")
    assert 'run 1, cannot be read: it is kept by cluster "old", which is no longer' in done.stderr
    note, output = client.logs(job_id, follow=True)
    assert (note.run, output.run, output.data, output.problem) == (1, 2, b"hello\n", None)
    assert note.problem.encode() in note.data  # All that a released client shows.
    assert list(client.logs(job_id, cursor=note.cursor)) == [output]


def test_a_log_that_its_worker_cannot_open_is_an_error_and_not_output(mesh, worker):
    job = mesh.client().wait(mesh.client().submit(shell("echo hello", cluster_selector="kind=hosts")), timeout=60)
    (log,) = worker.folder.glob(f"*/{job.runs[0].uid}/log")
    log.unlink()
    log.mkdir()
    done = mesh.cli("logs", job.id, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Is a directory" in done.stderr


def test_a_gang_members_progress_bar_shows_as_it_is_drawn(mesh):
    script = 'printf "\\r10%%"; sleep 300'
    gang = mesh.client().submit(shell(script, cluster_selector="kind=local", group=GroupSpec(2, gang=True)))
    follower, shown = mesh.spawn("logs", "--follow", gang), ""
    while "[0] 10%" not in shown or "[1] 10%" not in shown:
        shown += (character := follower.stdout.read(1))
        assert character
    assert mesh.client().get(gang).finish_time is None


def test_logs_of_a_run_whose_worker_is_away_fails_with_a_note_and_shows_the_rest(mesh, worker):
    client = mesh.client()
    ended = client.wait(client.submit(shell("echo hello", cluster_selector="kind=hosts")), timeout=60)
    # Only one member fits on the worker, so the others run on this machine.
    sweep = client.submit(JobSpec(["sh", "-c", "echo hi; sleep 300"], requests={"cpu": 2}, group=GroupSpec(3)))
    wait_until(lambda: len(list(client.logs(sweep))) == 3)
    (away,) = client.list(group=sweep, node="sleepy")
    assert "does not answer" not in client.explain(sweep).summary
    worker.kill()
    try:
        wait_until(lambda: client.nodes(cluster="metal").nodes[0].problem)
        done = mesh.cli("logs", ended.id, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert 'the host "sleepy", which is out of contact' in done.stderr
        assert ["sleepy" in chunk.problem for chunk in client.logs(ended.id)] == [True]
        assert "1 member(s) are on a node or a cluster that does not answer" in client.explain(sweep).summary
        done = mesh.cli("logs", sweep, check=False)
        assert (done.returncode, done.stdout) == (1, "".join(f"[{n}] hi\n" for n in range(3) if n != away.index))
        assert f"output of job {away.id}, run 1, cannot be read" in done.stderr
    finally:
        worker.start().joined()
    assert [chunk.data for chunk in client.logs(ended.id)] == [b"hello\n"]


def test_a_paused_worker_that_has_jobs_shows_in_nodes_why_doctor_and_a_metric(mesh, worker):
    def silent_runs():
        return scrape(metrics_address(mesh, "agent-metal"))["berth_cluster_silent_runs", "metal"]

    client = mesh.client()
    job_id = reach(client, client.submit(shell("sleep 300", cluster_selector="kind=hosts")), "running").id
    assert silent_runs() == 0
    worker.process.send_signal(signal.SIGSTOP)
    try:
        client.submit(shell("true", cluster_selector="kind=hosts"))  # An order with no answer is noticed soonest.
        wait_until(lambda: client.nodes(cluster="metal").nodes[0].problem == "out of contact", interval=0.2)
        mesh.cli("nodes", "cordon", "metal/sleepy")
        wait_until(lambda: client.nodes(cluster="metal").nodes[0].cordoned)
        assert "cordoned, out of contact" in mesh.cli("nodes").stdout
        why = client.explain(job_id)
        assert "its node, which is out of contact" in why.summary
        assert "berth nodes give-up metal/sleepy" in why.remedy
        assert 'node "sleepy" is out of contact, and has 1 run' in Report.of_command(mesh).one("warning", "nodes")
        assert silent_runs() == 1
    finally:
        worker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: silent_runs() == 0, interval=0.2)
    assert client.nodes(cluster="metal").nodes[0].problem is None
