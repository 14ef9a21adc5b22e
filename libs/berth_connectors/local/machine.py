"""Finds out what this machine has to offer. Blocks."""

import logging
import os
import platform
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from berth_core.model import CPU, GPU, MEMORY, PODS, Ability, Node
from berth_core.syntax.node_files import DEFAULT_POD_SLOTS, GPU_MODEL_LABEL, HOSTNAME_LABEL, parse_capacity

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_log = logging.getLogger(__name__)


class Machine(NamedTuple):
    node: Node
    gpu_ids: list[str]  # As CUDA_VISIBLE_DEVICES names them.


def inspect_machine(quantities: Mapping[str, str], labels: Mapping[str, str], work_folder: Path) -> Machine:
    """`quantities` and `labels` replace or add to what is found."""
    name = socket.gethostname()
    gpus = _find_gpus()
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
    if gpus:
        found[GPU] = len(gpus)
    if len(models := set(gpus.values())) == 1:
        found_labels[GPU_MODEL_LABEL] = models.pop().replace(" ", "-")
    capacity = parse_capacity(quantities, defaults=found)
    count = capacity.get(GPU, 0)
    gpu_ids = [*gpus, *(str(index) for index in range(count) if str(index) not in gpus)][:count]
    node = Node(name, capacity, found_labels | dict(labels), abilities=frozenset({Ability.PROCESSES}))
    return Machine(node, gpu_ids)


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


def _find_gpus() -> dict[str, str]:
    """Return the model of each NVIDIA GPU that this process may use, by index."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout
    except FileNotFoundError:
        return {}
    except (OSError, subprocess.SubprocessError) as error:
        _log.warning("offering no GPUs, since nvidia-smi failed: %s", error)
        return {}
    rows = [row for line in listing.splitlines() if len(row := line.split(", ", 2)) == 3]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        ids = [word.strip() for word in visible.split(",")]
        uuid_prefixes = tuple(word for word in ids if word.startswith("GPU-"))
        rows = [row for row in rows if row[0] in ids or row[1].startswith(uuid_prefixes)]
    return {index: model.strip() for index, _, model in rows}
