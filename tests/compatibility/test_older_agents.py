"""Today's scheduler, with a release's agent that cannot read all of today's jobs."""

import json
import subprocess

import berth
from tests.support.mesh import Mesh, wait_until
from tests.support.ports import free_address
from tests.support.simulated import is_listening, reach, simulated


def test_jobs_with_files_never_reach_a_released_agent_and_hold_up_no_others(release, tmp_path):
    address = free_address()
    config = {
        "clusters": [{"name": "new", "connector": "local", "capacity": {"cpu": 1}}],
        "remoteClusters": {"old": {"address": address}},
        "pools": [{"name": "default", "keepRoomAfterSeconds": 0.1, "preemption": {"intervalSeconds": 0.2}}],
    }
    old = simulated(tmp_path, "old", [("a", {"cpu": 64}), ("b", {"cpu": 64})])
    (tmp_path / "old.yaml").write_text(json.dumps({"clusters": [old]}))
    command = [release.python, "-m", "berth", "serve", "agent", "--config", "old.yaml", "--listen", address]
    log = tmp_path / "old.log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=tmp_path, env=release.environment(tmp_path), stderr=output) as agent,
    ):
        try:
            wait_until(lambda: is_listening(address))
            with Mesh(tmp_path, config) as mesh:
                check(mesh)
        finally:
            agent.terminate()
    assert "Traceback" not in log.read_text()
    assert '"error"' not in log.read_text()


def check(mesh):
    client = mesh.client()
    wait_until(lambda: all(cluster.ready for cluster in client.clusters()))
    large = {"command": ["true"], "requests": {"cpu": "2"}}
    with_files, plain = client.submit_many([berth.JobSpec(**large, keep=["out"]), berth.JobSpec(**large)]).ids
    gang = client.submit(berth.JobSpec(**large, checkpoint=True, group=berth.GroupSpec(2, gang=True)))
    assert reach(client, plain, "running").runs[0].cluster == "old"
    for job in (with_files, gang):
        why = wait_until(lambda job=job: (why := client.explain(job)).rejections and why)
        assert "2 are in a cluster whose agent is too old for files" in why.summary
    assert "too old for files" in mesh.cli("moves", "plan", "--make-room", with_files, check=False).stdout

    reach(client, client.submit(berth.JobSpec(**large, time_limit_seconds=600)), "running")
    too_large = client.submit(berth.JobSpec(["true"], requests={"cpu": "65"}))
    wait_until(lambda: '"old" might take it, and its agent is too old' in client.explain(too_large).estimate_note)

    small = berth.JobSpec(["touch", "out"], requests={"cpu": "100m"}, keep=["out"])
    done = client.wait(client.submit(small), timeout=60)
    assert (done.state, done.runs[0].cluster) == ("succeeded", "new")
    assert "gave no sample" not in mesh.log("sampler")
    assert "store" not in mesh.log("submit")
