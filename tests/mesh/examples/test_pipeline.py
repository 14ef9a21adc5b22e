"""The example pipeline, and inputs in general, on two real workers."""

import json
import os
import sys

import numpy as np
import pytest

import berth
from tests.mesh.examples.test_examples import EXAMPLES
from tests.support.file_service import write_files
from tests.support.gang_jobs import log_of
from tests.support.mesh import Mesh, wait_until
from tests.support.workers import Worker, hosts_cluster

# The workers' python3 notes each start, and holds back all models but the first two until the gate opens.
PYTHON = """#!/bin/sh
echo $BERTH_JOB_ID >> '{folder}/starts'
until [ "${{JOB_COMPLETION_INDEX:-0}}" -lt 2 ] || [ -e '{folder}/gate' ]; do sleep 0.1; done
exec '{python}' "$@"
"""


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    write_files(folder, {"bin/python3": PYTHON.format(folder=folder, python=sys.executable), "starts": ""})
    (folder / "bin/python3").chmod(0o755)
    with Mesh(folder, {"clusters": [hosts_cluster()]}) as mesh:
        env = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
        mesh.workers = [Worker(mesh, name, cpu="1", env=env) for name in ("one", "two")]
        for worker in mesh.workers:
            worker.joined()
        yield mesh


def solve(data, gamma, ridge):
    """Return the weights, the validation error and the test accuracy, by other means than the example's."""

    def kernel(rows):
        return np.exp(-gamma * ((rows[:, None, :2] - train[None, :, :2]) ** 2).sum(axis=2))

    train, validation, test = (np.loadtxt(data / f"{n}.csv", delimiter=",") for n in ("train", "validation", "test"))
    weights = np.linalg.solve(kernel(train) + ridge * np.eye(len(train)), train[:, 2])
    error = np.mean((kernel(validation) @ weights - validation[:, 2]) ** 2)
    return weights, error, np.mean(np.sign(kernel(test) @ weights) == test[:, 2])


def test_the_example_picks_the_best_model_through_a_restart_of_the_whole_mesh(mesh, tmp_path):
    def starts():
        return (mesh.folder / "starts").read_text().split()

    with mesh.client() as client:
        prepare, train, pick = client.submit_files(EXAMPLES / "pipeline/pipeline.yaml").ids
        wait_until(lambda: len(starts()) == 5)  # The data and two models are done, and each worker has another.
        assert not client.get(pick).runs
    for worker in mesh.workers:
        worker.kill()
    mesh.kill_all()
    (mesh.folder / "gate").touch()
    mesh.up()
    for worker in mesh.workers:
        worker.start()

    client = mesh.client()
    assert client.wait(pick, timeout=90).state == "succeeded"
    jobs = [client.get(job_id) for job_id in starts()]
    assert len({job.id for job in jobs}) == len(jobs) == 8
    assert {(job.state, len(job.runs)) for job in jobs} == {("succeeded", 1)}
    assert {job.runs[0].node for job in jobs[1:-1]} == {"one", "two"}
    assert client.get(pick).details.inputs == {"data": prepare, "models": train}

    client.download(prepare, to=tmp_path)
    client.download(pick, to=tmp_path)
    solved = {(gamma, ridge): solve(tmp_path, gamma, ridge) for gamma in (0.1, 5, 500) for ridge in (0.1, 10)}
    point = min(solved, key=lambda each: solved[each][1])
    weights, error, accuracy = solved[point]
    best = json.loads((tmp_path / "best.json").read_text())
    assert (best["gamma"], best["ridge"]) == point
    assert best["weights"] == pytest.approx(list(weights), abs=1e-8)
    assert (best["validation_error"], best["test_accuracy"]) == pytest.approx((error, accuracy))
    assert accuracy > 0.95
    assert log_of(client, pick).startswith("best of 6: ")


def test_a_member_that_waits_for_its_counterpart_gets_only_its_files_and_a_gang_gets_all(mesh, tmp_path):
    client, gate = mesh.client(), tmp_path / "gate"
    script = f"until [ $JOB_COMPLETION_INDEX = 0 -o -e {gate} ]; do sleep 0.1; done; echo $JOB_COMPLETION_INDEX >n"
    first = client.submit(berth.JobSpec(["sh", "-c", script], keep=["n"], group=berth.GroupSpec(2)))
    listing = ["sh", "-c", "grep -r . inputs | sort"]
    paired = client.submit(berth.JobSpec(listing, inputs={"x": first}, after_each=first, group=berth.GroupSpec(2)))
    gang = mesh.cli("run", "--detach", "--gang", "2", "--input", f"x={first}", "--", *listing).stdout.strip()

    def members(group):
        return [job.id for job in client.list(group=group)]

    assert client.wait(members(paired)[0], timeout=60).state == "succeeded"
    assert not client.get(members(paired)[1]).runs
    gate.touch()
    assert {job.state for job in client.wait_many([paired, gang], timeout=60)} == {"succeeded"}
    assert [log_of(client, each) for each in members(paired)] == ["inputs/x/n:0\n", "inputs/x/n:1\n"]
    assert [log_of(client, each) for each in members(gang)] == ["inputs/x/0/n:0\ninputs/x/1/n:1\n"] * 2
    assert f"x={first}" in mesh.cli("get", gang).stdout
    with pytest.raises(berth.BerthError, match=f'"y" comes from job {paired}, "sh", which keeps no files'):
        client.submit(berth.JobSpec(["true"], inputs={"y": paired}))
