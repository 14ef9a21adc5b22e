"""A released worker runs no command inside a job, and gets no job that is interactive, has files or shares a GPU."""

import subprocess

import pytest

import berth
from tests.support.mesh import Mesh, wait_until
from tests.support.terminal import running_job
from tests.support.workers import Worker, hosts_cluster


def test_users_are_told_that_it_is_too_old(release, tmp_path):
    with Mesh(tmp_path, {"clusters": [hosts_cluster()]}, ledger="sqlite") as mesh:
        command = [release.python, "-m", "berth", "worker", "--no-isolation", "--capacity", "cpu=2"]
        command += ["--capacity", "gpu=1"]
        client = mesh.client()
        with subprocess.Popen(command, cwd=tmp_path, env=release.environment(tmp_path)) as worker:
            try:
                with pytest.raises(berth.InvalidRequestError, match="too old"):
                    client.exec(running_job(client), ["true"])
                job_id = client.submit(berth.JobSpec(["sh"], annotations={"berth/interactive": "true"}))
                wait_until(lambda: "not run interactive jobs" in client.explain(job_id).summary, interval=0.1)
                share = client.submit(berth.JobSpec(["true"], gpu=0.5))
                wait_until(lambda: "not share GPUs" in client.explain(share).summary, interval=0.1)
                keeping = client.submit(berth.JobSpec(["touch", "out"], keep=["out"]))
                assert client.wait(client.submit(berth.JobSpec(["true"])), timeout=60).state == "succeeded"
                assert client.get(keeping).runs == ()
                Worker(mesh, "newer")
                assert [run.node for run in client.wait(keeping, timeout=60).runs] == ["newer"]
                client.download(keeping, to=tmp_path / "kept")
                assert (tmp_path / "kept" / "out").exists()
            finally:
                mesh.cancel_all()
                worker.terminate()
