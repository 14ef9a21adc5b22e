"""Deals a fleet's nodes round simulated clusters."""

import json
from collections.abc import Sequence
from pathlib import Path

from berth_core.model import CPU, Node


def deal(nodes: Sequence[Node], count: int) -> dict[str, Sequence[Node]]:
    return {f"cluster-{index + 1}": nodes[index::count] for index in range(count)}


def write_clusters(nodes: Sequence[Node], count: int, folder: Path) -> list[dict[str, object]]:
    """Write a node file for each cluster, and return the clusters' entries for the configuration."""
    folder.mkdir()
    clusters: list[dict[str, object]] = []
    for name, dealt in deal(nodes, count).items():
        file = folder / f"{name}.json"
        file.write_text(json.dumps([_entry(node) for node in dealt]), encoding="utf-8")
        clusters.append({"name": name, "connector": "simulated", "nodes": str(file)})
    return clusters


def _entry(node: Node) -> dict[str, object]:
    return {
        "name": node.name,
        "capacity": {name: f"{amount}m" if name == CPU else str(amount) for name, amount in node.capacity.items()},
        "labels": dict(node.labels),
        "taints": [{"key": taint.key, "value": taint.value, "effect": taint.effect} for taint in node.taints],
        "cordoned": node.cordoned,
    }
