"""Fits a pod's threads and its /dev/shm to what it asks for, unless it sees to them itself."""

from typing import Any

from berth_connectors.interface import LEAST_SHM_BYTES, THREADS_VARIABLE
from berth_core.jobspec.pod_spec.requests import container_totals, pod_requests
from berth_core.model import CPU, MEMORY
from berth_core.syntax.quantities import parse_quantity

_THREADS = {"name": THREADS_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}  # Rounds up.
_SHM_VOLUME = "berth-shm"


def size_to_requests(spec: dict[str, Any]) -> None:
    containers = [*spec["containers"], *(spec.get("initContainers") or ())]
    for container in containers:
        env = container.get("env") or []
        # `env` would override a value that comes from `envFrom`.
        may_set_it = container.get("envFrom") or any(variable.get("name") == THREADS_VARIABLE for variable in env)
        if not may_set_it and container_totals({"containers": [container]}).get(CPU):
            container["env"] = [_THREADS, *env]
    size = _memory_bytes(spec)
    if size > LEAST_SHM_BYTES and _has_default_shm(spec, containers):
        volume = {"name": _SHM_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}}
        spec["volumes"] = [*(spec.get("volumes") or ()), volume]
        for container in containers:  # They share the runtime's own too.
            mount = {"name": _SHM_VOLUME, "mountPath": "/dev/shm"}
            container["volumeMounts"] = [*(container.get("volumeMounts") or ()), mount]


def _memory_bytes(spec: dict[str, Any]) -> int:
    limits = ((each.get("resources") or {}).get("limits") or {} for each in (spec, *spec["containers"]))
    stated = (parse_quantity(MEMORY, each[MEMORY]) for each in limits if MEMORY in each)
    return max([dict(pod_requests(spec)).get(MEMORY, 0), *stated])


def _has_default_shm(spec: dict[str, Any], containers: list[dict[str, Any]]) -> bool:
    if spec.get("hostIPC") or spec.get("os") == {"name": "windows"}:
        return False
    try:
        paths = {mount["mountPath"].rstrip("/") for each in containers for mount in each.get("volumeMounts") or ()}
        names = {volume["name"] for volume in spec.get("volumes") or ()}
    except (TypeError, KeyError, AttributeError):  # The API server says what is wrong with them.
        return False
    return not paths & {"/dev", "/dev/shm"} and _SHM_VOLUME not in names
