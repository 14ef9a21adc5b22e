from collections import Counter
from pathlib import Path

from berth.replay.fleet import write_clusters
from berth_core.syntax.node_files import read_nodes
from tests.support import testbed

FLEET = b"""
- {name: gpu, count: 3, capacity: {cpu: 1500m, memory: 1000001, gpu: 2, pods: 7}, taints: ["team=ml:NoSchedule"]}
- {name: "007", capacity: {cpu: 2, example.com/fpga: 1}, labels: {zone: "01", spot: true}, cordoned: true}
"""


def deal(nodes, count, folder):
    files = [Path(cluster["nodes"]) for cluster in write_clusters(nodes, count, folder / "clusters")]
    return [read_nodes(file.read_bytes(), file.name) for file in files]


def test_nodes_are_dealt_in_turn_and_arrive_unchanged(tmp_path):
    nodes = read_nodes(FLEET, "fleet.yaml")
    assert deal(nodes, 3, tmp_path) == [[nodes[0], nodes[3]], [nodes[1]], [nodes[2]]]


def test_dealing_the_testbed_gives_its_seven_edge_and_three_cloud_clusters(tmp_path):
    nodes = read_nodes(testbed.write_nodes(tmp_path / "nodes.csv").read_bytes(), "nodes.csv")
    sizes = [
        Counter((node.capacity["cpu"] // 1000, node.capacity["memory"] >> 30) for node in cluster)
        for cluster in deal(nodes, 10, tmp_path)
    ]
    edge = {(4, 1): 600, (4, 2): 400, (4, 4): 800, (4, 8): 200}
    cloud = {(2, 4): 1000, (4, 8): 600, (8, 16): 400}
    assert sizes == [edge] * 7 + [cloud] * 3
