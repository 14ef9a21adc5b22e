from berth import JobSpec
from berth.replay.placements import write_placements
from tests.support import testbed
from tests.support.mesh import wait_until
from tests.support.placement_checker import find_faults

ON_A_NODE = ("placed", "running")


def job(number):
    requests = {"cpu": testbed.JOB_CPUS, "memory": f"{testbed.JOB_GIB}Gi"}
    return JobSpec(["true"], name=f"job-{number:05}", requests=requests)


def test_the_testbed_takes_exactly_11200_jobs_and_the_next_waits_for_a_cancel(make_mesh, tmp_path):
    clusters = [
        {"name": name, "connector": "simulated", "nodes": testbed.write_cluster(tmp_path / f"{name}.csv", name)}
        for name in testbed.CLUSTERS
    ]
    mesh = make_mesh(testbed.SETTINGS | {"clusters": clusters})
    client = mesh.client()

    ids = []
    for start in range(0, 11_200, 800):
        ids += client.submit_many(map(job, range(start, start + 800))).ids
    wait_until(lambda: next(client.list(states=["queued", "committing"]), None) is None, timeout=120, interval=1)
    placements = [(each.name, each.cluster, each.node) for each in client.list(states=ON_A_NODE)]
    assert len(placements) == 11_200

    last = client.submit(job(11_200))
    wait_until(lambda: client.explain(last).reason == "no_room")
    assert "no room on 20,000 nodes" in mesh.cli("why", last).stdout
    assert client.get(last).state == "queued"
    nodes, jobs = testbed.write_nodes(tmp_path / "nodes.csv"), testbed.write_jobs(tmp_path / "jobs.csv", 11_201)
    write_placements(tmp_path / "placements.csv", placements)
    assert find_faults(nodes, jobs, tmp_path / "placements.csv", mesh.state_dir) == []

    leaver = client.get(ids[5000])
    client.cancel(leaver.id)
    wait_until(lambda: client.get(last).state in ON_A_NODE)
    assert client.get(last).node == leaver.node
    assert client.wait(leaver.id, timeout=60).state == "cancelled"
