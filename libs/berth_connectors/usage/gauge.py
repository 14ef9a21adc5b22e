"""What is known of one running run's use. `sample` and `find_container` block."""

import time
from collections.abc import Mapping
from pathlib import Path

from berth_connectors.local import shim
from berth_connectors.local.cgroups import find_cgroups
from berth_connectors.local.container_shim import Handle
from berth_connectors.local.run_folder import Command, RunFolder
from berth_connectors.usage import cgroup_figures
from berth_connectors.usage.gpu_memory import GpuMemory
from berth_connectors.usage.processes import ProcessTable
from berth_core.model import WHOLE_GPU, LiveUse, RecordedUse

_SEARCHES = 5  # A container that is slow to start has no process at first.


class Gauge:
    def __init__(self, folder: RunFolder, command: Command) -> None:
        self.since = time.monotonic()
        self.gpu_ids = command.gpu_ids
        self._gpu_share = command.gpu_share
        self._gpu_share_bytes: int | None = None
        self.exec_shims: set[int] = set()  # Users' commands inside it descend from these, and not from its shim.
        self._exec_seconds: dict[int, float] = {}  # By exec shim, where no cgroup counts them.
        self._folder = folder
        container = command.container
        self.container = Handle(folder.uid, container.engine, container.engine_env) if container else None
        self.is_hidden = False  # Its container's processes cannot be seen from here.
        self._searches_left = _SEARCHES if command.container else 0
        self._cgroups = [cgroup.path for cgroup in command.cgroups]
        self._root = 0  # The run's shim, which adopts its orphans, or its container's first process.
        self._pids: set[int] = set()
        self._problem = "it has just started"
        self._cpu_seconds: float | None = None  # For plain processes, from no particular time.
        self._sampled_at = 0.0
        self._millicores: int | None = None
        self._memory: int | None = None
        self._gpu_memory: int | None = None
        self._gpu_problem = self._problem if self.gpu_ids else ""
        self._peak_memory: int | None = None
        self._peak_gpu_memory: int | None = None

    @property
    def seeks_container(self) -> bool:
        return bool(self._searches_left)

    @property
    def seeks_gpu_size(self) -> bool:
        return bool(self._gpu_share) and self._gpu_share_bytes is None

    def take_gpu_size(self, memory_bytes: int) -> None:
        self._gpu_share_bytes = memory_bytes * self._gpu_share // WHOLE_GPU

    def find_container(self) -> None:
        handle = self.container
        assert handle is not None
        answer = handle.ask("container", "inspect", "--format={{.Id}} {{.State.Pid}}", handle.name) or b""
        name, _, pid = answer.decode(errors="replace").strip().partition(" ")
        # The pid is another process's if the engine is on another machine, or in another namespace.
        if pid.isdecimal() and any(name in _read(f"/proc/{pid}/{file}") for file in ("cgroup", "mountinfo")):
            folders = map(str, find_cgroups(Path("/proc", pid), Path("/proc/self")).values())
            self._cgroups = sorted({folder for folder in folders if name in folder})
            self._root, self._searches_left = int(pid), 0
            return
        self._searches_left -= 1
        if not self._searches_left or pid not in ("", "0"):
            self._searches_left, self.is_hidden = 0, True

    def take_engine_stats(self, stats: Mapping[str, tuple[int, int]]) -> None:
        assert self.container is not None
        self._millicores, self._memory = stats.get(self.container.name, (None, None))
        self._peak_memory = _highest(self._peak_memory, self._memory)
        self._problem = "" if self._memory else "its container's engine has no figures for it"

    def sample(self, table: ProcessTable) -> None:
        if not self._root and not self.container:
            pid, identity = self._folder.main_process()
            if not identity:
                self._problem = "its node does not show its processes"
            elif identity == shim.process_identity(pid):
                self._root = table.parent(pid)
        tree = table.tree(self._root)
        if not (own := tree if self.container else tree[1:]):
            return
        now, in_cgroup = time.monotonic(), cgroup_figures.cpu_seconds(self._cgroups)
        for kept in filter(None, map(table.tree, list(self.exec_shims))):
            own += kept[1:]
            self._exec_seconds[kept[0]] = 0.0 if in_cgroup else table.cpu_seconds(kept)
        cpu_seconds = in_cgroup or table.cpu_seconds(tree) + sum(self._exec_seconds.values())
        if self._cpu_seconds is not None:
            cpu_seconds = max(cpu_seconds, self._cpu_seconds)  # One that ends during the look may be missed.
            self._millicores = round(1000 * (cpu_seconds - self._cpu_seconds) / (now - self._sampled_at))
            self._problem = ""
        self._cpu_seconds, self._sampled_at, self._pids = cpu_seconds, now, set(own)
        self._memory = cgroup_figures.working_set(self._cgroups) or table.memory_bytes(own) or None
        self._peak_memory = _highest(self._peak_memory, self._memory, cgroup_figures.peak_memory(self._cgroups))

    def sample_gpus(self, gpus: GpuMemory) -> None:
        self._gpu_memory = gpus.of(self.gpu_ids, self._pids, shared=bool(self._gpu_share))
        self._gpu_problem = "nvidia-smi does not tell its GPU memory" if self._gpu_memory is None else ""
        if self.seeks_gpu_size:
            self._gpu_problem = self._gpu_problem or "nvidia-smi does not tell its device's memory"
        self._peak_gpu_memory = _highest(self._peak_gpu_memory, self._gpu_memory)

    def live(self) -> LiveUse:
        problem, allowed = self._problem or self._gpu_problem, self._gpu_share_bytes
        is_over = allowed is not None and (self._gpu_memory or 0) > allowed
        return LiveUse(self._millicores, self._memory, self._gpu_memory, problem, allowed, is_over)

    def complete(self, counted: RecordedUse | None) -> RecordedUse | None:
        """Add the samples to what the run's shim counted. Without a cgroup, that has only the largest process."""
        if counted:
            peak = _highest(counted.peak_memory_bytes, self._peak_memory)
            if exec_seconds := sum(self._exec_seconds.values()):
                return RecordedUse((counted.cpu_seconds or 0) + exec_seconds, peak, self._peak_gpu_memory, sampled=True)
            return RecordedUse(counted.cpu_seconds, peak, self._peak_gpu_memory)
        figures = (self._cpu_seconds or None) if self.container else None, self._peak_memory, self._peak_gpu_memory
        return RecordedUse(*figures, sampled=True) if any(each is not None for each in figures) else None


def _highest(*figures: int | None) -> int | None:
    return max((each for each in figures if each is not None), default=None)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
