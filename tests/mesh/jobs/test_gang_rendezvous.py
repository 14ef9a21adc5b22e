"""Gangs of real processes on this machine find their rank 0."""

import sys

import pytest

from tests.support.gang_jobs import log_of, members_of, submit_gang
from tests.support.mesh import Mesh, wait_until

MEMBER = """
import os, socket, time
rank, size = int(os.environ["BERTH_RANK"]), int(os.environ["BERTH_GANG_SIZE"])
if rank == 0:
    with socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))) as server:
        peers = [server.accept()[0] for _ in range(size - 1)]
    print("heard", *sorted(peer.makefile().readline().strip() for peer in peers))
    for peer in peers:
        peer.sendall(os.environ["BERTH_JOB_ID"].encode())
else:
    host, port = os.environ["BERTH_GANG_ADDRESS"].rsplit(":", 1)
    while (link := socket.socket()).connect_ex((host, int(port))):
        time.sleep(0.02)
    link.sendall(b"%d\\n" % rank)
    print("led by", link.makefile().read())
"""


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mesh")
    (folder / "nodes.csv").write_text("name,cpu,memory,labels\nplain,1,1Gi,\nmarked,1,1Gi,berth/pool=main\n")
    here = {"name": "here", "connector": "local", "pool": "spare", "nodeLabels": {"berth/pool": "main"}}
    clusters = [
        here | {"capacity": {"cpu": 8, "memory": "16Gi"}},
        {"name": "there", "connector": "local", "pool": "spare"},
        {"name": "sim", "connector": "simulated", "nodes": "nodes.csv", "pool": "spare"},
    ]
    config = {"clusters": clusters, "pools": [{"name": "main"}, {"name": "spare"}], "defaultPool": "main"}
    with Mesh(folder, config) as mesh:
        yield mesh


def test_two_gangs_at_once_each_connect_to_their_own_rank_0(mesh):
    client = mesh.client()
    container = {"command": [sys.executable, "-c", MEMBER], "resources": {"requests": {"cpu": "1100m"}}}
    gangs = [submit_gang(client, 3, container) for _ in range(2)]
    assert [gang.state for gang in client.wait_many(gangs, timeout=60)] == ["succeeded"] * 2
    for gang in gangs:
        members = members_of(client, gang)
        assert [log_of(client, job.id) for job in members] == ["heard 1 2\n"] + [f"led by {members[0].id}\n"] * 2


def test_a_nodes_label_names_its_pool_and_else_its_cluster_does(mesh):
    client = mesh.client()
    wait_until(lambda: all(cluster.ready for cluster in client.clusters()))
    pools = {node.name if node.cluster == "sim" else node.cluster: node.pool for node in client.nodes().nodes}
    assert pools == {"here": "main", "there": "spare", "marked": "main", "plain": "spare"}
