"""Deals a fleet's nodes round simulated clusters."""

import json
from collections.abc import Sequence
from pathlib import Path

from berth_core.model import CPU, Node


def write_clusters(nodes: Sequence[Node], count: int, folder: Path) -> list[dict[str, object]]:
    """Write a node file for each cluster, and return the clusters' entries for the configuration."""
    folder.mkdir()
    clusters: list[dict[str, object]] = []
    for index in range(count):
        name = f"cluster-{index + 1}"
        file = folder / f"{name}.json"
        items = [_manifest(node) for node in nodes[index::count]]
        file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}), encoding="utf-8")
        clusters.append({"name": name, "connector": "simulated", "nodes": str(file)})
    return clusters


def _manifest(node: Node) -> dict[str, object]:
    taints = [{"key": taint.key, "value": taint.value, "effect": taint.effect} for taint in node.taints]
    allocatable = {name: f"{amount}m" if name == CPU else str(amount) for name, amount in node.capacity.items()}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": node.name, "labels": dict(node.labels)},
        "spec": {"taints": taints, "unschedulable": node.cordoned},
        "status": {"allocatable": allocatable},
    }
