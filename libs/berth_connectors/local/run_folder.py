"""One run's files, which the runner shares with the run's shim. Every method blocks.

They are not flushed, so they count only until the machine restarts. `run_records` has what must last.
"""

import contextlib
import marshal
import os
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from berth_connectors.files.carrier import Cargo
from berth_connectors.local import shim
from berth_connectors.local.accounts import Account
from berth_connectors.local.cgroups import Cgroup
from berth_connectors.local.container_shim import Handle
from berth_connectors.local.engines import Container
from berth_connectors.local.orphans import kill_orphans
from berth_core.errors import InputError
from berth_core.model import EndReason, Phase, RecordedUse, RunStatus
from berth_runtime.disk import sync_path

# Format 1 kept a run's command in its folder, flushed, under the name of its stage. In the order of the renames.
INERT, COMMITTED, CLAIMED = _OLD_RECORDS = ("inert", "committed", "claimed")
SHIM_LOST = "its supervising process was killed, or the machine restarted"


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
    gpu_ids: list[str] = []
    gpu_share: int = 0  # In thousandths, if it has only a part of its GPU.
    memory_limit: int = 0
    cargo: Cargo | None = None  # For a job with files.


class _Started(NamedTuple):
    started_at: float
    pid: int
    identity: str  # Tells the process from a later one with the same pid.


class OldRecord(NamedTuple):
    stage: str
    command: Command


class RunFolder:
    def __init__(self, runs: Path, outputs: Path, uid: str) -> None:
        self.uid = uid
        self.path = f"{runs}/{uid}"  # Text, since making a Path costs more than most of the calls here.
        self.output = f"{outputs}/{uid}"
        self.log = f"{self.output}/log"  # A shim makes it before it claims the run.

    def create(self, command: Command) -> None:
        """Make it ready for a shim. Only for a run that no shim has or has had."""
        self.make_pipes()
        self.write_order(command)

    def write_order(self, command: Command) -> None:
        order = self._container_order(command, command.container) if command.container else self._order(command)
        shim.write_file(f"{self.path}/{shim.PENDING}", marshal.dumps(order))

    def make_pipes(self) -> None:
        _make_folder(self.path, 0o700)
        for name in (shim.EVENTS, shim.CONTROL):
            with contextlib.suppress(FileExistsError):
                os.mkfifo(f"{self.path}/{name}", 0o600)

    def is_unclaimed(self) -> bool:
        return self._has(shim.PENDING)

    def read_old_record(self) -> OldRecord | None:
        for name in _OLD_RECORDS:
            path = Path(self.path, name)
            try:
                return OldRecord(name, msgspec.json.decode(path.read_bytes(), type=Command))
            except FileNotFoundError:
                continue
            except msgspec.DecodeError as error:
                raise InputError(f"{path} is damaged ({error}); remove {self.path} to give it up") from None
        return None

    def drop_old_record(self) -> None:
        for name in _OLD_RECORDS:
            if self._has(name):
                os.unlink(f"{self.path}/{name}")
                sync_path(Path(self.path))

    def remove(self) -> None:
        try:
            names = os.listdir(self.path)
            if any(name in names for name in _OLD_RECORDS):
                self.drop_old_record()
                names = os.listdir(self.path)
            for name in names:
                os.unlink(f"{self.path}/{name}")
            os.rmdir(self.path)
        except OSError:
            shutil.rmtree(self.path, ignore_errors=True)

    def open_events(self) -> int:
        """Return a descriptor that reads as ended exactly when no shim has the run."""
        return os.open(f"{self.path}/{shim.EVENTS}", os.O_RDONLY | os.O_NONBLOCK)

    def make_workplace(self, command: Command) -> None:
        """Make the folders and cgroups that the order names."""
        _make_folder(self.output, 0o777)
        if command.container:
            return
        fresh_folder, account = f"{self.output}/work", command.account
        if account:
            if not os.path.islink(fresh_folder):
                os.symlink(command.work_folder, fresh_folder)
            Path(command.work_folder).mkdir(mode=0o700, exist_ok=True)
            os.chown(command.work_folder, account.uid, account.gid, follow_symlinks=False)
        elif not os.path.isabs(command.workdir):
            _make_folder(fresh_folder, 0o777)
        for cgroup in command.cgroups:
            cgroup.create()

    def surroundings(self, command: Command) -> tuple[Any, ...]:
        """Return the environment, folder, account and cgroups that a run with no image starts with."""
        _, env, workdir, _, _, account, cgroups, *_ = self._order(command)
        return env, workdir, account, cgroups

    def _order(self, command: Command) -> tuple[Any, ...]:
        account = command.account
        fresh_folder = command.work_folder if account else f"{self.output}/work"
        workdir = os.path.join(fresh_folder, command.workdir) if command.workdir else fresh_folder
        env = {"PWD": os.path.normpath(workdir)} | command.env | {shim.RUN_ID_VARIABLE: self.uid}
        return (
            [os.fsencode(word) for word in command.argv],
            {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
            os.fsencode(workdir),
            command.time_limit,
            command.grace_seconds,
            (account.uid, account.gid, account.groups) if account else None,
            [cgroup.path for cgroup in command.cgroups],
        )

    def _container_order(self, command: Command, container: Container) -> tuple[Any, ...]:
        shim.write_file(f"{self.path}/env", container.env_file.encode())
        creation = [*container.options, f"--env-file={self.path}/env", "--", container.image, *container.arguments]
        return container.engine, container.engine_env, creation, command.time_limit, command.grace_seconds

    def begin_log(self, notice: str) -> None:
        with contextlib.suppress(OSError), open(self.log, "a", encoding="utf-8") as log:
            log.write(f"berth: {notice}\n")

    def mark_stopped(self) -> None:
        shim.write_file(f"{self.path}/{shim.STOP}", b"")

    def sync_stop(self) -> None:
        shim.sync_file(self.path, shim.STOP)

    def is_stopped(self) -> bool:
        return self._has(shim.STOP)

    def wake_shim(self) -> None:
        """Have it look for a stop. One that is not listening yet looks before it starts the job."""
        control = os.open(f"{self.path}/{shim.CONTROL}", os.O_RDWR | os.O_NONBLOCK)
        try:
            with contextlib.suppress(BlockingIOError):
                os.write(control, b"x")
        finally:
            os.close(control)

    def status_so_far(self) -> RunStatus:
        """Return the status of a committed run that has not ended."""
        started_at = self._read_started().started_at
        return RunStatus(Phase.RUNNING, started_at=started_at) if started_at else RunStatus(Phase.PLACED)

    def main_process(self) -> tuple[int, str]:
        """Return its pid and its identity."""
        return self._read_started()[1:]

    def result(self) -> RunStatus | None:
        try:
            reason, code, started_at, ended_at, message = self._read(shim.RESULT).split(" ", 4)
            exit_code = None if code == "-" else int(code)
            reason, *figures = reason.split(",")
            use = RecordedUse(float(figures[0]), int(figures[1]) if figures[1] else None) if figures else None
            times = float(started_at), float(ended_at)
            return RunStatus(Phase.ENDED, EndReason[reason], exit_code, message, *times, use=use)
        except (FileNotFoundError, ValueError, LookupError):  # A power cut can leave it empty, or another run's.
            return None

    def keep_result(self, status: RunStatus) -> None:
        """Make it durable here, in room that the folder already has."""
        if not self.result():
            assert status.reason is not None
            stage = next(filter(self._has, (shim.STARTED, shim.ORDER)), shim.PENDING)
            shim.write_result(self.path, stage, (status.reason.name, None, status.started_at, status.message))
        shim.sync_file(self.path, shim.RESULT)

    def settle(self, command: Command, launch_error: str = "") -> RunStatus | None:
        """Return how a run with no shim ended, or None if some of its processes were still alive."""
        emptied = all([cgroup.remove() for cgroup in command.cgroups])  # noqa: C419  # Every one is tried.
        if result := self.result():
            return result
        self.drop_old_record()  # Or it could start from that, after a crash while it is being forgotten.
        started_at, pid, identity = self._read_started()
        if launch_error or self.is_unclaimed():
            reason = EndReason.REFUSED
            message = f"its supervising process could not start: {launch_error or 'see the log'}"
        elif not self._remove_container(command) or kill_orphans(self.uid, pid, identity) or not emptied:
            return None
        else:
            reason = EndReason.CANCELLED if self.is_stopped() else EndReason.NODE_LOST
            message = SHIM_LOST
        return RunStatus(Phase.ENDED, reason, None, message, started_at, time.time())

    def mark_claimed(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.path}/{shim.PENDING}")

    def _has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.F_OK)

    def _remove_container(self, command: Command) -> bool:
        container = command.container
        return not container or Handle(self.uid, container.engine, container.engine_env).remove()

    def _read_started(self) -> _Started:
        try:
            started_at, pid, identity = self._read(shim.STARTED).split(" ")
            return _Started(float(started_at), int(pid), identity)
        except (OSError, ValueError):
            return _Started(0.0, 0, "")

    def _read(self, name: str) -> str:
        """The shims of format 1 write no UID, and their folders are never reused."""
        with open(f"{self.path}/{name}", "rb", buffering=0) as stream:
            return stream.readall().decode().removeprefix(f"{self.uid} ")


def shim_is_at_work(events: int) -> bool:
    """Empty the pipe, and return whether a shim holds it and has yet to write its result."""
    try:
        while (written := os.read(events, 64)) and shim.ENDED_EVENT not in written:
            pass
    except BlockingIOError:
        return True
    return False


def _make_folder(path: str, mode: int) -> None:
    try:
        os.mkdir(path, mode)
    except FileExistsError:
        pass
    except FileNotFoundError:  # Someone removed its parent.
        os.makedirs(path, mode, exist_ok=True)
