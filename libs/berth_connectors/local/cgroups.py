"""Limits a run's CPU and memory with cgroups of its own, beneath this process's or one that is set aside. Blocks."""

import contextlib
import errno
import logging
import os
import signal
from pathlib import Path
from typing import NamedTuple

import msgspec

from berth_core.errors import InputError

RUNS_CGROUP_VARIABLE = "BERTH_RUNS_CGROUP"  # The folder of a cgroup that holds all runs, with their shims.
_PERIOD_MICROSECONDS = 100_000
_LEAST_QUOTA = 1000
_CONTROLLERS = ("cpu", "memory")
_OWN_LEAF = "berth-supervisor"
_SWAP_FILES = ("memory.memsw.limit_in_bytes", "memory.swap.max")  # Only where the kernel counts swap.
_log = logging.getLogger(__name__)


class Limits(NamedTuple):
    """0 sets no limit."""

    millicores: int = 0
    memory_bytes: int = 0


class Cgroup(msgspec.Struct, frozen=True):
    path: str
    settings: dict[str, str]  # By file, in the order of writing.

    def create(self) -> None:
        Path(self.path).mkdir(exist_ok=True)
        for name, value in self.settings.items():
            if name not in _SWAP_FILES or Path(self.path, name).exists():
                Path(self.path, name).write_text(value)

    def remove(self) -> bool:
        """Kill whatever is in it, and return whether it is gone."""
        try:
            for pid in Path(self.path, "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    if int(pid):  # 0 stands for a process of another PID namespace.
                        os.kill(int(pid), signal.SIGKILL)
            os.rmdir(self.path)
        except OSError as error:
            return error.errno != errno.EBUSY
        return True


class Cgroups:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        own = find_cgroups(proc, proc)
        self.is_version_1 = "memory" in own
        # Where runs' cgroups go, for each controller that this process may use.
        self.parents = {name: own[name] for name in _CONTROLLERS if name in own and os.access(own[name], os.W_OK)}
        if "" not in own or self.is_version_1:
            return
        if runs := os.environ.get(RUNS_CGROUP_VARIABLE):
            try:
                self.parents = _delegate(Path(runs), is_set_aside=True)
            except OSError as error:
                raise InputError(
                    f"{RUNS_CGROUP_VARIABLE} names {runs}, which cannot hold runs: {error.strerror}. "
                    "Start berth-runs.service, and run as root."
                ) from None
            return
        with contextlib.suppress(OSError):
            self.parents = _delegate(own[""], is_set_aside=False)
        if any(parent.suffix == ".service" for parent in self.parents.values()):
            _log.warning(
                "runs share this unit's cgroup, so systemd cannot restart it while one lives; "
                "install berth-runs.service and set %s",
                RUNS_CGROUP_VARIABLE,
            )

    def plan(self, uid: str, limits: Limits) -> list[Cgroup]:
        settings: dict[Path, dict[str, str]] = {}
        if limits.memory_bytes and (parent := self.parents.get("memory")):
            size = str(limits.memory_bytes)
            settings[parent] = (
                {"memory.limit_in_bytes": size, "memory.memsw.limit_in_bytes": size}
                if self.is_version_1
                else {"memory.max": size, "memory.swap.max": "0"}
            )
        if limits.millicores and (parent := self.parents.get("cpu")):
            quota = max(limits.millicores * _PERIOD_MICROSECONDS // 1000, _LEAST_QUOTA)
            settings.setdefault(parent, {}).update(
                {"cpu.cfs_quota_us": str(min([quota, *_quotas_above(parent)]))}
                if self.is_version_1
                else {"cpu.max": f"{quota} {_PERIOD_MICROSECONDS}"}
            )
        return [Cgroup(str(parent / f"berth-{uid}"), files) for parent, files in settings.items()]


def cgroup_for_shims() -> str:
    """Return the folder of the one that a shim joins before it claims its run, or "" if it stays in this process's."""
    runs = os.environ.get(RUNS_CGROUP_VARIABLE)
    if not runs or not Path(runs, "cgroup.controllers").exists():  # Version 1 needs none.
        return ""
    (leaf := Path(runs, _OWN_LEAF)).mkdir(exist_ok=True)
    return str(leaf)


def _quotas_above(parent: Path) -> list[int]:
    """Version 1 refuses a quota that is larger than an ancestor's."""
    quotas = []
    for group in (parent, *parent.parents):
        with contextlib.suppress(OSError):
            if (quota := int((group / "cpu.cfs_quota_us").read_text())) > 0:
                quotas.append(quota * _PERIOD_MICROSECONDS // int((group / "cpu.cfs_period_us").read_text()))
    return quotas


def find_cgroups(proc: Path, viewer: Path) -> dict[str, Path]:
    """Return one process's folders as another sees them, by controller, and under "" for version 2."""
    try:
        memberships, mounts = (file.read_text().splitlines() for file in (proc / "cgroup", viewer / "mountinfo"))
    except OSError:
        return {}
    paths = {name: Path(line.split(":", 2)[2]) for line in memberships for name in line.split(":")[1].split(",")}
    own = {}
    for mount in mounts:
        fields = mount.split()
        kind, root, mounted_at = fields[fields.index("-") + 1], fields[3], fields[4]
        for name in {"cgroup": fields[-1].split(","), "cgroup2": [""]}.get(kind, ()):
            if name in paths and paths[name].is_relative_to(root):
                own[name] = mounted_at / paths[name].relative_to(root)
    return own


def _delegate(own: Path, is_set_aside: bool) -> dict[str, Path]:
    """In version 2, a cgroup with processes cannot limit its children. So they step down, unless one is a stranger."""
    if own.name == _OWN_LEAF:
        own = own.parent
    usable = [name for name in _CONTROLLERS if name in (own / "cgroup.controllers").read_text().split()]
    if not os.access(own, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if not set(usable) <= set((own / "cgroup.subtree_control").read_text().split()):
        residents = set((own / "cgroup.procs").read_text().split())
        if not is_set_aside and residents - {str(os.getpid())}:
            return {}
        (own / _OWN_LEAF).mkdir(exist_ok=True)
        for pid in residents:
            (own / _OWN_LEAF / "cgroup.procs").write_text(pid)
        (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in usable))
    return dict.fromkeys(usable, own)
