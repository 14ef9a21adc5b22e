"""Finds out what this machine has to offer. Blocks."""

import os
import platform
import shutil
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from berth_connectors.local.gpus import find_gpus
from berth_core.model import CPU, GPU, MEMORY, PODS, Ability, Node
from berth_core.syntax.node_files import DEFAULT_POD_SLOTS, GPU_MODEL_LABEL, HOSTNAME_LABEL, parse_capacity

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Machine(NamedTuple):
    node: Node
    gpu_ids: list[str]  # As CUDA_VISIBLE_DEVICES names them.


def inspect_machine(quantities: Mapping[str, str], labels: Mapping[str, str], work_folder: Path) -> Machine:
    """`quantities` and `labels` replace or add to what is found, but add no GPU to those that are known."""
    name = socket.gethostname()
    found = {
        CPU: _cpu_millicores(),
        MEMORY: _memory_bytes(),
        PODS: DEFAULT_POD_SLOTS,
        "ephemeral-storage": shutil.disk_usage(work_folder).total,
    }
    found_labels = {
        HOSTNAME_LABEL: name,
        "kubernetes.io/os": platform.system().lower(),
        "kubernetes.io/arch": _ARCHITECTURES.get(platform.machine(), platform.machine()),
    }
    capacity = parse_capacity(quantities, defaults=found)
    gpus = find_gpus(capacity.get(GPU))
    if gpus or GPU in capacity:
        capacity[GPU] = len(gpus)
    if len(models := set(gpus.values())) == 1 and (model := models.pop()):
        found_labels[GPU_MODEL_LABEL] = model.replace(" ", "-")
    node = Node(name, capacity, found_labels | dict(labels), abilities=frozenset({Ability.PROCESSES}))
    return Machine(node, list(gpus))


def _cgroup_limits(filename: str) -> Iterator[list[int]]:
    """Yield the limits that this process's cgroup and those above it set, as in a container."""
    try:
        own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    except OSError:
        return
    for group in (Path(own), *Path(own).parents):
        try:
            yield [int(word) for word in (_CGROUP_ROOT / group / filename).read_text().split()]
        except (OSError, ValueError):  # No file, or "max".
            continue


def _cpu_millicores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([1000 * cores, *(1000 * quota // period for quota, period in _cgroup_limits("cpu.max"))])


def _memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for (limit,) in _cgroup_limits("memory.max"))])
