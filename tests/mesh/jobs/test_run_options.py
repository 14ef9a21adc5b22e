"""The limits and tolerations of `berth run`, on a real process and on a tainted node."""

import json

import pytest

from berth_connectors.local.cgroups import Cgroups
from tests.support.mesh import Mesh
from tests.support.simulated import reach


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    nodes = folder / "nodes.json"
    nodes.write_text(json.dumps([{"name": "kept", "capacity": {"cpu": 4}, "taints": ["team=ml:NoSchedule"]}]))
    clusters = [
        {"name": "here", "connector": "local", "labels": {"kind": "real"}},
        {"name": "tainted", "connector": "simulated", "nodes": str(nodes), "labels": {"kind": "tainted"}},
    ]
    with Mesh(folder, {"clusters": clusters}) as mesh:
        yield mesh


@pytest.mark.skipif(not {"cpu", "memory"} <= Cgroups().parents.keys(), reason="no cgroup here allows limits")
def test_a_job_is_stopped_at_its_memory_limit_and_slowed_at_its_cpu_limit(mesh):
    here = ["--cluster-selector", "kind=real"]
    hungry = "head -c 200000000 /dev/zero | tail > /dev/null"
    result = mesh.cli("run", *here, "--memory", "8Mi", "--memory-limit", "32Mi", "sh", "-c", hungry, check=False)
    job = mesh.json("list")[-1]
    assert (result.returncode, job["runs"][0]["end_reason"]) == (137, "out_of_memory")
    assert job["requests"] == {"memory": 8 * 2**20}

    cgroups = Cgroups()
    file = "cpu.cfs_quota_us" if cgroups.is_version_1 else "cpu.max"
    show = f"cat $(dirname $(grep -lx $$ {cgroups.parents['cpu']}/berth-*/cgroup.procs))/{file}"
    assert mesh.cli("run", *here, "--cpu-limit", "500m", "sh", "-c", show).stdout.split()[0] == "50000"


def test_only_a_job_with_a_matching_toleration_gets_a_tainted_node(mesh):
    run = ["run", "--detach", "--cluster-selector", "kind=tainted", "--toleration", "spot"]
    other = mesh.cli(*run, "--toleration", "team=web", "true").stdout.strip()
    matching = mesh.cli(*run, "--toleration", "team=ml:NoSchedule", "true").stdout.strip()
    client = mesh.client()
    reach(client, matching, "running")
    assert client.get(matching).node == "kept"
    assert "team=ml:NoSchedule" in client.explain(other).summary + str(client.explain(other).rejections)
