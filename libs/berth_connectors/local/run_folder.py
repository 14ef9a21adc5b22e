"""One run's files, which the runner shares with the run's shim. Every method blocks."""

import contextlib
import marshal
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from berth_connectors.durable import sync_folder, write_atomically
from berth_connectors.local import shim
from berth_connectors.local.accounts import Account
from berth_connectors.local.cgroups import Cgroup, cgroup_for_shims
from berth_connectors.local.container_shim import Handle
from berth_connectors.local.engines import Container
from berth_connectors.local.orphans import kill_orphans
from berth_core.errors import InputError
from berth_core.model import EndReason, Phase, RunStatus

_SHIM_PROGRAM = """import os, sys; sys.path.append(sys.argv[1])
from berth_connectors.local.{} import main; main(*sys.argv[2:]); os._exit(0)"""
_LIBRARIES = Path(__file__).parents[2]


class Command(msgspec.Struct, frozen=True):
    """What to run. It is stored, so a new field needs a default."""

    argv: list[str]
    env: dict[str, str]  # The whole environment.
    workdir: str = ""  # Relative to a fresh folder of the run.
    time_limit: float | None = None
    grace_seconds: float = 30.0
    note: str = ""  # Whatever the caller needs to recognise the run after a restart.
    account: Account | None = None
    work_folder: str = ""  # Where the fresh folder goes, for an account that cannot reach the runner's.
    cgroups: list[Cgroup] = []
    container: Container | None = None  # Runs in place of `argv`.


class _Started(NamedTuple):
    started_at: float
    pid: int
    identity: str  # Tells the process from a later one with the same pid.


class RunFolder:
    def __init__(self, path: Path, output: Path) -> None:
        self.path = path
        self._output = output

    def create(self, command: Command) -> None:
        """The caller syncs the parent folder, once for a batch."""
        self.path.mkdir(mode=0o700)
        os.mkfifo(self.path / shim.EVENTS, 0o600)
        os.mkfifo(self.path / shim.CONTROL, 0o600)
        write_atomically(self.path / shim.INERT, msgspec.json.encode(command))

    def stage(self) -> str | None:
        """Return the record's name. A folder with none was being made or removed."""
        # In the order of the renames, so that one in between cannot hide the record.
        return next((name for name in (shim.INERT, shim.COMMITTED, shim.CLAIMED) if (self.path / name).exists()), None)

    def read_command(self) -> Command | None:
        for name in (shim.INERT, shim.COMMITTED, shim.CLAIMED):
            try:
                return msgspec.json.decode((self.path / name).read_bytes(), type=Command)
            except FileNotFoundError:
                continue
            except msgspec.DecodeError as error:
                raise InputError(f"{self.path / name} is damaged ({error}); remove {self.path} to give it up") from None
        return None

    def commit(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # An earlier try renamed it, and then failed to sync.
            (self.path / shim.INERT).rename(self.path / shim.COMMITTED)
        sync_folder(self.path)

    def remove(self) -> None:
        if stage := self.stage():
            (self.path / stage).unlink()
            sync_folder(self.path)
        shutil.rmtree(self.path, ignore_errors=True)

    def open_events(self) -> int:
        """Return a descriptor that reads as ended exactly when no shim lives."""
        return os.open(self.path / shim.EVENTS, os.O_RDONLY | os.O_NONBLOCK)

    def spawn_shim(self, command: Command) -> subprocess.Popen[bytes]:
        self._output.mkdir(parents=True, exist_ok=True)
        if command.container:
            module, order = "container_shim", self._prepare_container(command, command.container)
        else:
            module, order = "shim", self._prepare_process(command)
        (self.path / shim.ORDER).write_bytes(order)
        with open(self.path / shim.EVENTS, "r+b", buffering=0) as events, open(self._output / "log", "ab") as log:
            return subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _SHIM_PROGRAM.format(module),
                    _LIBRARIES,
                    cgroup_for_shims(),
                    self.path,
                ],
                stdin=events,
                stdout=log,
                stderr=log,
                cwd="/",
                # Some builds of Python cannot start without their library path.
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )

    def _prepare_process(self, command: Command) -> bytes:
        fresh_folder, account = self._output / "work", command.account
        if account:
            if not fresh_folder.is_symlink():
                fresh_folder.symlink_to(command.work_folder)
            fresh_folder = Path(command.work_folder)
            fresh_folder.mkdir(mode=0o700, exist_ok=True)
            os.chown(fresh_folder, account.uid, account.gid, follow_symlinks=False)
        elif not os.path.isabs(command.workdir):
            fresh_folder.mkdir(exist_ok=True)
        for cgroup in command.cgroups:
            cgroup.create()
        workdir = fresh_folder / command.workdir
        env = {"PWD": os.path.normpath(workdir)} | command.env | {shim.RUN_ID_VARIABLE: self.path.name}
        order = (
            [os.fsencode(word) for word in command.argv],
            {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            os.fsencode(workdir),
            command.time_limit,
            command.grace_seconds,
            (account.uid, account.gid, account.groups) if account else None,
            [cgroup.path for cgroup in command.cgroups],
        )
        return marshal.dumps(order)

    def _prepare_container(self, command: Command, container: Container) -> bytes:
        (self.path / "env").write_bytes(container.env_file.encode())
        creation = [*container.options, f"--env-file={self.path / 'env'}", "--", container.image, *container.arguments]
        order = (container.engine, container.engine_env, creation, command.time_limit, command.grace_seconds)
        return marshal.dumps(order)

    def record_stop(self) -> bool:
        """Return whether it is the first."""
        if (self.path / shim.STOP).exists():
            return False
        (self.path / shim.STOP).touch()
        sync_folder(self.path)
        return True

    def wake_shim(self) -> None:
        """Have it look for a stop. One that is not listening yet looks before it starts the job."""
        control = os.open(self.path / shim.CONTROL, os.O_RDWR | os.O_NONBLOCK)
        try:
            with contextlib.suppress(BlockingIOError):
                os.write(control, b"x")
        finally:
            os.close(control)

    def status_so_far(self) -> RunStatus:
        """Return the status of a committed run that has not ended."""
        started_at = self._read_started().started_at
        return RunStatus(Phase.RUNNING, started_at=started_at) if started_at else RunStatus(Phase.PLACED)

    def result(self) -> RunStatus | None:
        try:
            text = (self.path / shim.RESULT).read_text(encoding="utf-8")
        except FileNotFoundError:
            return None
        reason, code, started_at, ended_at, message = text.split(" ", 4)
        exit_code = None if code == "-" else int(code)
        return RunStatus(Phase.ENDED, EndReason[reason], exit_code, message, float(started_at), float(ended_at))

    def settle(self, command: Command, launch_error: str = "") -> RunStatus | None:
        """Return how a run with no shim ended, or None if some of its processes were still alive."""
        emptied = all([cgroup.remove() for cgroup in command.cgroups])  # noqa: C419  # Every one is tried.
        if result := self.result():
            return result
        started_at, pid, identity = self._read_started()
        if self.stage() == shim.COMMITTED:
            reason = EndReason.REFUSED
            message = f"its supervising process could not start: {launch_error or 'see the log'}"
        elif not self._remove_container(command) or kill_orphans(self.path.name, pid, identity) or not emptied:
            return None
        else:
            reason = EndReason.CANCELLED if (self.path / shim.STOP).exists() else EndReason.NODE_LOST
            message = "its supervising process was killed, or the machine restarted"
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # In case someone removed it.
        shim.write_result(str(self.path), reason.name, None, started_at, message)
        return self.result()

    def _remove_container(self, command: Command) -> bool:
        container = command.container
        return not container or Handle(self.path.name, container.engine, container.engine_env).remove()

    def _read_started(self) -> _Started:
        try:
            started_at, pid, identity = (self.path / shim.STARTED).read_text().split(" ")
            return _Started(float(started_at), int(pid), identity)
        except (FileNotFoundError, ValueError):  # It is not synced, so a power cut can leave it empty.
            return _Started(0.0, 0, "")
