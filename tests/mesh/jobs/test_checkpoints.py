"""Checkpoints and results on a real worker, with the real store."""

import re
import sys
from pathlib import Path

import pytest

import berth
from berth_api.v1.hosts_pb2 import DisableHostRequest
from tests.support.kubernetes.programs import PROJECT
from tests.support.mesh import wait_until
from tests.support.sharing import set_limit
from tests.support.simulated import reach
from tests.support.workers import Worker, hosts_cluster

MESH_CONFIG = {
    "clusters": [hosts_cluster()],
    "pools": [{"name": "default", "preemption": {"intervalSeconds": 0.1}}],
    "store": {"maxArchiveSize": "1Mi"},
}


@pytest.fixture(scope="module", autouse=True)
def worker(module_mesh):
    return Worker(module_mesh, "one").joined()


def log_of(mesh, job_id, words):
    return wait_until(lambda: words in (log := mesh.cli("logs", job_id).stdout) and log, interval=0.2)


def test_the_guides_program_goes_on_after_a_preemption(mesh, tmp_path):
    guide = (PROJECT / "docs/guide/checkpoints.md").read_text()
    (tmp_path / "train.py").write_text(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1])
    admin, ann, bob = mesh.client(), mesh.client(as_user="ann"), mesh.client(as_user="bob")
    set_limit(admin, "share", "ann", "default", cpu=1)
    set_limit(admin, "share", "bob", "default", cpu=100)
    job_id = ann.submit(
        berth.JobSpec([sys.executable, "train.py"], requests={"cpu": 2}, upload=tmp_path, checkpoint=True)
    )
    log_of(mesh, job_id, "run 1 starts at step 0")
    bob.wait(bob.submit(berth.JobSpec(["true"], requests={"cpu": 2})), timeout=60)
    second = log_of(mesh, job_id, "run 2 starts")
    step = re.search(r"stopped at step (\d+)", mesh.cli("logs", "--run", 1, job_id).stdout)[1]
    assert second.endswith(f"run 2 starts at step {step}\n")
    assert "no checkpoint" not in second
    assert [run.end_reason for run in ann.get(job_id).runs] == ["preempted", None]
    ann.cancel(job_id)
    ann.wait(job_id, timeout=60)


def test_a_job_with_a_checkpoint_is_preempted_before_a_younger_one_without(mesh):
    admin, cy, dee = mesh.client(), mesh.client(as_user="cy"), mesh.client(as_user="dee")
    set_limit(admin, "share", "cy", "default", cpu=1)
    set_limit(admin, "share", "dee", "default", cpu=100)
    specs = [berth.JobSpec(["sleep", "600"], requests={"cpu": 1}, checkpoint=saves) for saves in (True, False)]
    older, younger = (reach(cy, cy.submit(spec), "running").id for spec in specs)
    dee.wait(dee.submit(berth.JobSpec(["true"], requests={"cpu": 1})), timeout=60)
    assert [cy.get(job_id).runs[0].end_reason for job_id in (older, younger)] == ["preempted", None]
    cy.cancel([older, younger])
    cy.wait_many([older, younger], timeout=60)


def test_what_the_store_refuses_is_told_and_can_be_downloaded_once_it_is_taken(mesh, worker, tmp_path):
    client, large = mesh.client(), "head -c 2000000 /dev/zero"
    results = client.submit(berth.JobSpec(["sh", "-c", f"echo 1 > model; {large} > junk"], keep=["*"], retries=2))
    script = f'test $BERTH_RUN_NUMBER = 2 || {{ {large} > "$BERTH_CHECKPOINT_DIR/state"; exit 3; }}'
    checkpoint = client.submit(berth.JobSpec(["sh", "-c", script], checkpoint=True, retries=1))

    why = wait_until(lambda: "held up" in (why := client.explain(results)).summary and why)
    assert why.state == "running"
    assert "its files are being stored, which is held up: the files take over 1,048,576 bytes" in why.summary
    (run,) = reach(client, results, "failed").runs
    assert (run.end_reason, run.exit_code) == ("results_not_stored", 0)
    assert mesh.cli("download", results, "--to", tmp_path, check=False).returncode == 1

    first, _ = reach(client, checkpoint, "succeeded").runs
    assert first.end_reason == "failed"
    assert first.message.startswith("its checkpoint could not be stored")
    assert "the store has no checkpoint from run 1, so this run starts with none" in log_of(mesh, checkpoint, "berth:")

    removal = DisableHostRequest(cluster="metal", host="one", seconds=60, only_if_idle=True)
    answer = client._transport.call("DisableHost", removal)
    assert (answer.disabled, answer.host.idle, answer.host.run_count) == (False, False, 0)

    worker.kill()
    Path(re.search(r'The files are in (.*) on the host "one"', first.message)[1], "state").unlink()
    Path(re.search(r'The files are in (.*) on the host "one"', run.message)[1], "junk").unlink()
    worker.start()
    wait_until(lambda: worker.log().count("has now stored the files of run") == 2)
    mesh.cli("download", results, "--to", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "1\n")]
    wait_until(lambda: client._transport.call("DisableHost", removal).disabled, interval=0.2)
    mesh.cli("hosts", "enable", "one")
