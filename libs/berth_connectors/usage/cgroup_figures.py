"""Reads a run's cgroups, of either version. None is unknown. Shims import this, so it imports next to nothing."""

from collections.abc import Sequence


def cpu_seconds(folders: Sequence[str]) -> float | None:
    if (nanoseconds := _read(folders, "cpuacct.usage")) is not None:
        return nanoseconds / 1e9
    microseconds = _read(folders, "cpu.stat", b"usage_usec ")
    return None if microseconds is None else microseconds / 1e6


def peak_memory(folders: Sequence[str]) -> int | None:
    """It includes cached files, as the limit does. Version 2 has it from Linux 5.19."""
    return _read(folders, "memory.peak") or _read(folders, "memory.max_usage_in_bytes") or None


def working_set(folders: Sequence[str]) -> int | None:
    """Return its memory less the cached files that it has not used lately, as Kubernetes counts it."""
    for total, cached in (("memory.current", b"inactive_file "), ("memory.usage_in_bytes", b"total_inactive_file ")):
        if used := _read(folders, total):
            return max(used - (_read(folders, "memory.stat", cached) or 0), 0)
    return None


def _read(folders: Sequence[str], name: str, key: bytes = b"") -> int | None:
    for folder in folders:
        try:
            with open(f"{folder}/{name}", "rb") as lines:
                return next(int(line[len(key) :]) for line in lines if line.startswith(key))
        except (OSError, ValueError, StopIteration):
            continue
    return None
