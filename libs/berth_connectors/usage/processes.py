"""One look at all of this machine's processes, for however many runs. Only Linux shows them. Blocks."""

import os
from typing import NamedTuple

from berth_connectors.local.shim import read_file, stat_fields

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class _Process(NamedTuple):
    parent: int
    ticks: int  # With those of the children that it has waited for.
    resident_bytes: int


class ProcessTable:
    def __init__(self) -> None:
        self._processes: dict[int, _Process] = {}
        self._children: dict[int, list[int]] = {}
        for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
            if name.isdigit() and (fields := stat_fields(pid := int(name))):
                parent = int(fields[1])
                self._processes[pid] = _Process(parent, sum(map(int, fields[11:15])), int(fields[21]) * _PAGE_BYTES)
                self._children.setdefault(parent, []).append(pid)

    def parent(self, pid: int) -> int:
        return self._processes[pid].parent if pid in self._processes else 0

    def tree(self, root: int) -> list[int]:
        """Return it and then its descendants, or nothing if it is gone."""
        found = [root] if root in self._processes else []
        for pid in found:
            found += (child for child in self._children.get(pid, ()) if child != root)
        return found

    def cpu_seconds(self, pids: list[int]) -> float:
        return sum(self._processes[pid].ticks for pid in pids) / _TICKS_PER_SECOND

    def memory_bytes(self, pids: list[int]) -> int:
        """A page that several of them share, as a program's forked workers do, counts once."""
        if len(pids) == 1:
            return self._processes[pids[0]].resident_bytes
        return sum(_proportional_bytes(pid) or self._processes[pid].resident_bytes for pid in pids)


def _proportional_bytes(pid: int) -> int:
    _, found, rest = read_file(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")
    return int(rest.split()[0]) * 1024 if found else 0
