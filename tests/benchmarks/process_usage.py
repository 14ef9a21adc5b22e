"""The CPU time and memory of a mesh's processes."""

import json
import re
import time
from pathlib import Path

import psutil

from berth.replay.playback import Observer
from tests.benchmarks.figures import Figure, WrongResultError

MEMORY_TARGET_MIB = 200


class ProcessUsage(Observer):
    """Reads the CPU clocks as the timing starts, and at the first pause after the last placement."""

    def __init__(self, state_dir: Path) -> None:
        self._pids_file = state_dir / "pids.json"
        self._pids: dict[str, int] = json.loads(self._pids_file.read_text())
        self._placed = 0
        self._before: dict[str, float] = {}
        self._after: dict[str, float] = {}

    def starting(self) -> None:
        self._before = self._cpu_seconds()

    def progressed(self, placed: int) -> None:
        if placed > self._placed:
            self._placed, self._after = placed, {}

    def paused(self) -> None:
        self._after = self._after or self._cpu_seconds()

    def figures(self) -> list[Figure]:
        if json.loads(self._pids_file.read_text()) != self._pids:
            raise WrongResultError("a service died and was restarted")
        cpu = {name: self._after[name] - before for name, before in self._before.items()}
        return [
            Figure("CPU, all processes", sum(cpu.values()), "s", decimals=2),
            *(Figure(f"CPU, {name}", seconds, "s", decimals=2) for name, seconds in cpu.items()),
            *(
                Figure(f"peak memory, {name}", peak_mib(pid), "MiB", under=MEMORY_TARGET_MIB)
                for name, pid in self._pids.items()
            ),
        ]

    def _cpu_seconds(self) -> dict[str, float]:
        return {"client": time.process_time()} | {name: cpu_seconds(pid) for name, pid in self._pids.items()}


def cpu_seconds(pid: int) -> float:
    used = psutil.Process(pid).cpu_times()
    return used.user + used.system


def peak_mib(pid: int) -> float:
    (kib,) = re.findall(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kib) / 1024
