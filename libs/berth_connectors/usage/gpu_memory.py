"""One look at the memory in use on all of this machine's NVIDIA GPUs, for however many runs."""

import os
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # Linux fixes its number. The driver names processes as they are known there.
_ANSWER_SECONDS = 20


class _Use(NamedTuple):
    name: str  # A GPU's number, or a process's pid.
    gpu: str  # The UUID.
    memory_bytes: int | None


class GpuMemory:
    def __init__(self) -> None:
        """Blocks. If nvidia-smi fails, every figure is unknown."""
        self._gpus = _query("--query-gpu=index,uuid,memory.used") or []
        programs = _query("--query-compute-apps=pid,gpu_uuid,used_memory") if _shares_drivers_pids() else None
        self._programs = programs or []
        self._lists_programs = programs is not None

    def of(self, gpu_ids: Sequence[str], pids: Collection[int], *, shared: bool = False) -> int | None:
        """Go by the run's processes if the driver names any, and otherwise by the GPUs, if it has them to itself."""
        parts = [each for each in self._programs if each.name.isdecimal() and int(each.name) in pids]
        if shared and not parts:
            is_hidden = not (self._lists_programs and pids) or any(_is_mps_server(each.name) for each in self._programs)
            return None if is_hidden else 0
        if not parts:
            parts = [each for each in self._gpus if each.name in gpu_ids]  # A MIG slice is not among them.
            if len(parts) < len(gpu_ids) or {each.gpu for each in parts} & {each.gpu for each in self._programs}:
                return None  # Or a stranger has memory there, such as an MPS server that holds the run's too.
        amounts = [each.memory_bytes for each in parts if each.memory_bytes is not None]
        return sum(amounts) if len(amounts) == len(parts) else None


def _is_mps_server(pid: str) -> bool:
    """Some drivers list it in place of its clients. So may be a process whose name cannot be read."""
    try:
        return Path("/proc", pid, "comm").read_bytes().startswith(b"nvidia-cuda-mps")
    except OSError:
        return True


def _shares_drivers_pids() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE
    except OSError:
        return False


def _query(question: str) -> list[_Use] | None:
    command = ["nvidia-smi", question, "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    rows = [row for line in listing.splitlines() if len(row := line.strip().split(", ")) == 3]
    return [_Use(name, gpu, int(mib) * 2**20 if mib.isdecimal() else None) for name, gpu, mib in rows]
