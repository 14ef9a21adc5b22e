"""The nodes and pods of every row. Amounts are millicores, MiB, GPUs and pods, as the placement checker reads them."""

from tests.support.kubernetes.objects import ready_node

IMAGE = "localhost/box:1"
COMMAND = ["true"]
GPU = "nvidia.com/gpu"

Amounts = tuple[int, ...]


def resources(amounts: Amounts) -> dict[str, str]:
    cpu, memory, gpus, _ = amounts
    return {"cpu": f"{cpu}m", "memory": f"{memory}Mi"} | ({GPU: str(gpus)} if gpus else {})


def node(name: str, capacity: Amounts) -> dict:
    return ready_node(name, resources(capacity) | {"pods": str(capacity[-1])})


def pod(name: str, needs: Amounts) -> dict:
    requests = resources(needs)
    limits = {GPU: requests[GPU]} if GPU in requests else {}
    container = {"name": "main", "image": IMAGE, "command": COMMAND}
    container["resources"] = {"requests": requests, "limits": limits}
    return {"metadata": {"name": name}, "spec": {"restartPolicy": "Never", "containers": [container]}}


def binding(pod_name: str, node_name: str) -> dict:
    return {"metadata": {"name": pod_name}, "target": {"kind": "Node", "name": node_name}}
