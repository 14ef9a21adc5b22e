"""Judges a cluster's journal by the pods as they were submitted. It shares no code with Berth."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tests.benchmarks.figures import WrongResultError

Object = Mapping[str, Any]
_UNITS = {"Gi": 2**30, "Mi": 2**20, "m": 0.001}


def check(nodes: Sequence[Object], pods: Mapping[str, Object], journal_folder: Path) -> None:
    """`pods` are by job id. They never end, and each rule of theirs selects the pods with just their own labels."""
    lines = (line for journal in journal_folder.glob("journal*.jsonl") for line in journal.read_text().split("\n")[:-1])
    starts = [entry for entry in map(json.loads, lines) if entry["event"] == "start"]
    if sorted(str(start["job"]) for start in starts) != sorted(pods):
        raise WrongResultError("the cluster did not start every pod just once")
    by_name = {node["name"]: node for node in nodes}
    used: dict[str, Counter[str]] = {name: Counter() for name in by_name}
    groups: dict[str, list[tuple[Object, Object]]] = {}
    for start in starts:
        pod = pods[str(start["job"])]
        requests = pod["spec"]["containers"][0]["resources"]["requests"]
        used[start["node"]].update({name: _amount(text) for name, text in {**requests, "pods": "1"}.items()})
        groups.setdefault(json.dumps(pod["metadata"]["labels"]), []).append((pod, by_name[start["node"]]))
    for name, amounts in used.items():
        if any(amount > _amount(by_name[name]["capacity"][resource]) for resource, amount in amounts.items()):
            raise WrongResultError(f"{name} is overbooked")
    for labels, members in groups.items():
        _check_group(labels, members[0][0]["spec"], [node for _, node in members], nodes)


def _check_group(labels: str, spec: Object, taken: Sequence[Object], nodes: Sequence[Object]) -> None:
    anti = spec.get("affinity", {}).get("podAntiAffinity", {})
    # Every group is far smaller than the number of domains with room, so a preference can always be met.
    preferred = [each["podAffinityTerm"] for each in anti.get("preferredDuringSchedulingIgnoredDuringExecution", ())]
    for term in (*anti.get("requiredDuringSchedulingIgnoredDuringExecution", ()), *preferred):
        if len({_domain(node, term["topologyKey"]) for node in taken}) < len(taken):
            raise WrongResultError(f"two pods with the labels {labels} share a {term['topologyKey']}")
    for spread in spec.get("topologySpreadConstraints", ()):
        counts = Counter(_domain(node, spread["topologyKey"]) for node in taken)
        levels = [counts[_domain(node, spread["topologyKey"])] for node in nodes]
        if max(levels) - min(levels) > spread["maxSkew"]:
            raise WrongResultError(f"the pods with the labels {labels} have a skew of {max(levels) - min(levels)}")


def _domain(node: Object, key: str) -> str:
    return str(node["name"] if key == "kubernetes.io/hostname" else node["labels"][key])


def _amount(text: str) -> float:
    unit = next((unit for unit in _UNITS if text.endswith(unit)), "")
    return float(text.removesuffix(unit)) * _UNITS.get(unit, 1)
