import json

import pytest

from berth_core.errors import InputError
from berth_core.model import GPU, Node, Taint
from berth_core.syntax.node_files import GPU_MODEL_LABEL, SIMULATED_ABILITIES, read_nodes

LABELS = {"kubernetes.io/hostname": "a", GPU_MODEL_LABEL: "T4", "spot": "true"}
KUBERNETES_NODE = {
    "kind": "Node",
    "metadata": {"name": "a", "labels": LABELS, "uid": "1"},
    "spec": {"taints": [{"key": "gpu", "value": "1", "effect": "NoSchedule", "timeAdded": None}]},
    "status": {"capacity": {"cpu": "9"}, "allocatable": {"cpu": "1500m", "memory": "2Gi", GPU: "2"}},
}
PLAIN_LIST = f"""
# One node.
- name: a
  capacity: {{cpu: 1.5, memory: 2Gi, gpu: 2}}
  labels: {{spot: true, {GPU_MODEL_LABEL}: T4}}
  taints: ["gpu=1:NoSchedule"]
"""


@pytest.mark.parametrize("has_ending", [True, False])
@pytest.mark.parametrize(
    ("ending", "text"),
    [
        (".csv", "sn,cpu_milli,memory_mib,gpu,model,labels,taints\na,1500,2048,2,T4,spot=true,gpu=1:NoSchedule"),
        (".csv", f"name,cpu,memory,gpu,labels,taints\na,1.5,2Gi,2,spot=true;{GPU_MODEL_LABEL}=T4,gpu=1:NoSchedule"),
        (".json", json.dumps(KUBERNETES_NODE)),
        (".json", json.dumps({"kind": "List", "items": [KUBERNETES_NODE]})),
        (".yaml", PLAIN_LIST),
    ],
)
def test_every_format_gives_the_same_node(ending, text, has_ending):
    capacity = {"cpu": 1500, "memory": 2**31, GPU: 2, "pods": 110}
    expected = Node("a", capacity, LABELS, (Taint("gpu", "1", "NoSchedule"),), False, SIMULATED_ABILITIES)
    assert read_nodes(text.encode(), "nodes" + ending * has_ending) == [expected]


def test_count_numbers_the_nodes():
    nodes = read_nodes(b"- {name: n, count: 2, cordoned: true, capacity: {cpu: 1}}", "nodes.yaml")
    assert [(node.name, node.labels["kubernetes.io/hostname"], node.cordoned) for node in nodes] == [
        ("n-0", "n-0", True),
        ("n-1", "n-1", True),
    ]


def test_equal_capacities_are_shared():
    first, second = read_nodes(b"name,cpu,memory,labels\na,1,1Gi,x=1\nb,1,1Gi,x=2\n", "nodes.csv")
    assert first.capacity is second.capacity


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,cpu,memory\n", "lists no nodes"),
        ("name,cpu,memory,colour\na,1,1Gi,red", 'unknown column "colour"'),
        ("name,cpu\na,1", 'no column "memory" or "memory_mib"'),
        ("name,cpu,memory\na,1,2GB", "line 2, column memory: .*2Gi"),
        ("name,cpu,cpu_milli,memory\na,1,1000,1Gi", "clear one"),
        ("name,cpu,memory\na,1,1Gi\na,1,1Gi", 'line 3: the node "a" is listed twice'),
        ("name,cpu,memory\n,1,1Gi", 'line 2: the name is ""'),
        ("name,cpu,memory,labels\na,1,1Gi,ssd", "KEY=VALUE"),
        ("name,cpu,memory,taints\na,1,1Gi,gpu:Never", '"gpu:Never" is not a taint'),
        ("- {name: a, capacity: {cpu: 1}, lables: {}}", "entry 1: .*lables"),
        ("- {name: a, capacity: {CPU: 1}}", 'write "cpu"'),
        ("- {name: a, capacity: {cpu: [1]}}", "capacity of cpu"),
        ("- {name: a, count: -1, capacity: {}}", "count"),
        ("name,cpu,memory\na,1,1Gi\nTotal,1,1Gi", "line 3: .*a row of sums"),
        ("kind: Pod", 'the kind is "Pod"'),
        ("{kind: Node, metadata: {name: a}}", "status.allocatable"),
    ],
)
def test_errors_name_the_file_and_the_cause(text, message):
    with pytest.raises(InputError, match=f"^nodes.*{message}"):
        read_nodes(text.encode(), "nodes")
