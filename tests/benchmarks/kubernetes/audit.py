"""Judges a scheduler by the pods that the API server holds, with no code of Berth's."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from tests.benchmarks.kubernetes.manifests import GPU, Amounts
from tests.support.kubernetes.api import Api
from tests.support.kubernetes.binding_watch import BOUND
from tests.support.placement_checker import RESOURCES

UNITS = {"m": Fraction(1, 1000), "": 1, "k": 10**3, "M": 10**6, "G": 10**9}
UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}


def bound_pods(api: Api) -> Iterator[dict]:
    query = BOUND | {"limit": 1000}
    while True:
        page = api.get("/api/v1/pods", **query)
        yield from page["items"]
        if not (token := page["metadata"].get("continue")):
            return
        query["continue"] = token


def find_faults(pods: Sequence[dict], nodes: Mapping[str, Amounts], jobs: Mapping[str, Amounts]) -> list[str]:
    # A pod that asked for less than its job would hide an overbooked node.
    unasked = Counter(map(_needs, pods)) - Counter(jobs.values())
    used = Counter()
    for pod in pods:
        for resource, amount in zip(RESOURCES, _needs(pod), strict=True):
            used[pod["spec"]["nodeName"], resource] += amount
    return [f"{count} pods too many ask for {needs}" for needs, count in unasked.items()] + [
        f"{node} is overbooked in {resource}"
        for (node, resource), amount in used.items()
        if amount > nodes[node][RESOURCES.index(resource)]
    ]


def _needs(pod: dict) -> tuple[Fraction | int, ...]:
    (container,) = pod["spec"]["containers"]
    requests = container["resources"].get("requests", {})
    cpu, memory, gpus = (_quantity(requests.get(name, "0")) for name in ("cpu", "memory", GPU))
    return cpu * 1000, memory / 2**20, gpus, 1


def _quantity(text: str) -> Fraction:
    digits, unit = re.fullmatch(r"(\d+)(\D*)", text).groups()
    return Fraction(digits) * UNITS[unit]
