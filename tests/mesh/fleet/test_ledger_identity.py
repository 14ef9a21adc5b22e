"""A scheduler that is pointed at the wrong ledger ends nothing."""

import shutil

import pytest

from berth import JobSpec
from tests.support.copies import Copies
from tests.support.mesh import is_alive, wait_until
from tests.support.simulated import reach

SCHEDULER = ("submit-0", "commit-0")


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    config = {"clusters": [{"name": "here", "connector": "local", "capacity": {"cpu": 8}}]}
    with Copies(tmp_path_factory.mktemp("identity"), config) as mesh:
        yield mesh


def use_ledger(mesh, source=None, keep_as=None):
    """Restart the scheduler on a saved ledger, or on an empty one."""
    for name in SCHEDULER:
        mesh.kill(name)
    if keep_as:
        keep_as.mkdir()
    for file in mesh.state_dir.glob("ledger.db*"):
        if file.is_file():
            file.rename(keep_as / file.name) if keep_as else file.unlink()
    for file in source.iterdir() if source else ():
        shutil.copy(file, mesh.state_dir)
    for name in SCHEDULER:
        mesh.launch(name)
    for name in SCHEDULER:
        mesh.await_serving(name)


def start(mesh, folder, name):
    """Return a running job, its process, and a file whose making ends it."""
    pid, gate = folder / f"{name}.pid", folder / f"{name}.gate"
    script = f"echo $$ > {pid}; until [ -e {gate} ]; do sleep 0.05; done; exit 3"
    job_id = mesh.client().submit(JobSpec(["sh", "-c", script], requests={"cpu": 1}))
    reach(mesh.client(), job_id, "running")
    return job_id, int(wait_until(lambda: pid.exists() and pid.read_text())), gate


def await_refusal(mesh):
    return wait_until(
        lambda: "another ledger" in (found := mesh.client().clusters()[0]).message and found, interval=0.2
    )


@pytest.mark.parametrize("upgraded", [False, True], ids=["bound", "from before identities"])
def test_an_empty_ledger_neither_stops_runs_nor_takes_their_results(mesh, tmp_path, upgraded):
    lasting, process, lasting_gate = start(mesh, tmp_path, "lasting")
    brief, brief_process, brief_gate = start(mesh, tmp_path, "brief")
    mesh.kill("agent-here")
    if upgraded:
        (mesh.state_dir / "clusters/here/ledger-id").unlink()
    brief_gate.touch()
    wait_until(lambda: not is_alive(brief_process))
    logged = len(mesh.log("commit-0")), len(mesh.log("agent-here"))
    mesh.launch("agent-here")
    use_ledger(mesh, keep_as=tmp_path / "right")

    refused = await_refusal(mesh)
    assert (refused.ready, '"berth clusters adopt here"' in refused.message) == (False, True)
    wait_until(lambda: "another ledger" in mesh.log("commit-0")[logged[0] :])
    assert "another ledger" in mesh.log("agent-here")[logged[1] :]
    assert is_alive(process)

    use_ledger(mesh, tmp_path / "right")
    lasting_gate.touch()
    for job in mesh.client().wait_many([lasting, brief], timeout=60):
        assert [(run.end_reason, run.exit_code) for run in job.runs] == [("failed", 3)]


def test_a_restored_backup_is_the_same_ledger_and_logs_each_run_that_it_lacks(mesh, tmp_path):
    kept, kept_process, _ = start(mesh, tmp_path, "kept")
    (tmp_path / "backup").mkdir()
    mesh.cli("backup", tmp_path / "backup/ledger.db")
    later, later_process, _ = start(mesh, tmp_path, "later")
    uid = mesh.client().get(later).runs[0].uid
    use_ledger(mesh, tmp_path / "backup")
    wait_until(lambda: not is_alive(later_process))
    assert f"stops the run {uid} of job {later} in cluster here, which this ledger lacks" in mesh.log("commit-0")
    assert (is_alive(kept_process), mesh.client().get(kept).state) == (True, "running")

    mesh.client().cancel(kept)
    reach(mesh.client(), kept, "cancelled")
    assert f"stops runs in cluster here (cancelled), of jobs {kept}" in mesh.log("commit-0")


def test_adopting_a_cluster_stops_the_other_ledgers_runs_and_opens_it_to_new_jobs(mesh, tmp_path):
    job_id, process, _ = start(mesh, tmp_path, "old")
    uid = mesh.client().get(job_id).runs[0].uid
    use_ledger(mesh)
    await_refusal(mesh)
    waiting = mesh.client().submit(JobSpec(["true"]))
    assert is_alive(process)
    assert "there is no cluster" in mesh.cli("clusters", "adopt", "there", check=False).stderr

    assert mesh.cli("clusters", "adopt", "here").stdout.startswith("adopted cluster here")
    wait_until(lambda: not is_alive(process))
    assert f"stops the run {uid}" in mesh.log("commit-0")
    assert mesh.client().wait(waiting, timeout=60).state == "succeeded"
