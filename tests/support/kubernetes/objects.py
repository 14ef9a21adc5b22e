"""Manifests for a control plane that has no kubelet."""

NODES = "/api/v1/nodes"
PODS = "/api/v1/namespaces/default/pods"


def ready_node(name, resources, labels=None):
    resources = {"memory": "64Gi", "pods": "110"} | resources
    return {
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name} | (labels or {})},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }
