"""Supervises a run, and outlives the agent. `fork_server` makes the process, and hands it one run at a time.

With each run comes the writing end of its folder's EVENTS pipe, which the runner opened: the pipe has a writer
exactly as long as a shim has the run or is about to, so it serves as both lock and notifier.
"""

import contextlib
import functools
import marshal
import os
import signal
import sys
import time
from typing import Any

from berth_connectors.local.log_pipe import LogPipe
from berth_connectors.usage.tally import Tally

# Files in a run's folder. A later version picks up the runs of this one, so their names and contents never change.
# The first four name one file in turn, so that a run needs no new room on the disk once it has been made.
PENDING = "pending"  # What to run, marshalled. The shim claims the run by renaming it to ORDER.
ORDER = "order"
STARTED = "started"  # The run's UID, the time, the job's pid and its identity.
RESULT = "result"  # The run's UID, the reason with any figures of use, exit code, start, end and message.
STOP = "stop"
EVENTS = "events"
CONTROL = "control"  # A byte on this pipe makes the shim look for STOP.
ENDED_EVENT = b"e"
RUN_ID_VARIABLE = "BERTH_RUN_ID"
SHUTDOWN_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_LOG_DESCRIPTOR = 1
_LOG_CHECK_SECONDS = 1.0
_BRIEF_SECONDS = 0.05  # A run that ends this soon is reported once, with both its start and its end.

Outcome = tuple[str, int | None, float, str]  # The reason, exit code, start and message.


def read_file(path: str) -> bytes:
    """Return the start of a small file, or nothing if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def write_file(path: str, content: bytes) -> None:
    # Not emptied first: on a full disk, the block that it has is the only room there is.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        written = 0
        while written < len(content):
            written += os.write(descriptor, content[written:])
        if os.fstat(descriptor).st_size > written:
            os.ftruncate(descriptor, written)
    finally:
        os.close(descriptor)


def stat_fields(pid: int) -> list[bytes]:
    """Return what follows the command's name in /proc/PID/stat, or nothing if there is no such file."""
    return read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def find_descendants() -> list[tuple[int, int]]:
    """Return the pid and process group of each. Only for Linux."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := stat_fields(int(name))):
            children.setdefault(int(fields[1]), []).append((int(name), int(fields[2])))
    descendants = children.pop(os.getpid(), [])
    for pid, _ in descendants:
        descendants.extend(children.pop(pid, ()))
    return descendants


@functools.cache
def boot_id() -> str:
    """Return what tells this start of the machine from any other, or "" if that is unknown."""
    return read_file("/proc/sys/kernel/random/boot_id").strip().decode()


def process_identity(pid: int) -> str:
    """Return what tells a process from any other that has or will have its pid, or "" if that is unknown."""
    fields = stat_fields(pid)
    return f"{boot_id()}/{int(fields[19])}" if fields and boot_id() else ""


def _move_on(folder: str, stage: str, next_stage: str, text: str) -> None:
    # Folders are reused and not flushed, so after a power cut only the UID tells whose words these are.
    write_file(f"{folder}/{stage}", f"{folder.rpartition('/')[2]} {text}".encode(errors="replace"))
    os.rename(f"{folder}/{stage}", f"{folder}/{next_stage}")


def write_result(folder: str, stage: str, outcome: Outcome, figures: str = "") -> None:
    reason, exit_code, started_at, message = outcome
    code = "-" if exit_code is None else exit_code
    _move_on(folder, stage, RESULT, f"{reason}{figures} {code} {started_at!r} {time.time()!r} {message}")


def sync_file(folder: str, name: str) -> None:
    """Make a run's file durable where it lies, for when the runner cannot record what it says."""
    for path in (f"{folder}/{name}", folder, os.path.dirname(folder)):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Signals:
    """What this process has been sent. A signal makes `descriptor` readable."""

    def __init__(self) -> None:
        self.told_to_shut_down = False
        self.descriptor, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in SHUTDOWN_SIGNALS:
            signal.signal(number, self._note_shutdown)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _note_shutdown(self, *_: object) -> None:
        self.told_to_shut_down = True


class Job:
    """The job's main process and all that descend from it. This process's output is the run's log."""

    leaves_shim_clean = True  # Whether the shim can take another run afterwards.

    def __init__(self, folder: str, events: int, signals: Signals) -> None:
        self.folder = folder
        self.pid = 0
        self.exit_code: int | None = None
        self.signals = signals
        self.log = LogPipe(_LOG_DESCRIPTOR)
        self.tally = Tally()
        self.figures = ""  # What the tally wrote, if this process's children were the job.
        self._events = events
        self._stage = ORDER
        self._announce_at: float | None = None
        self._control = os.open(f"{folder}/{CONTROL}", os.O_RDWR | os.O_NONBLOCK)

    def close(self) -> None:
        os.close(self._control)
        self.log.close()

    def supervise(self) -> None:
        """Return when nothing of the job is alive, and its result is written."""
        folder = self.folder
        os.rename(f"{folder}/{PENDING}", f"{folder}/{ORDER}")  # Only one rename can succeed, so no run starts twice.
        with open(f"{folder}/{ORDER}", "rb", buffering=0) as stream:
            order = marshal.loads(stream.readall())
        outcome: Outcome = ("CANCELLED", None, 0.0, "") if self.is_cancelled() else self.run(order)
        while True:
            self.log.flush()
            try:
                return write_result(folder, self._stage, outcome, self.figures)
            except FileNotFoundError:
                return None  # Someone removed the state folder.
            except OSError:  # The disk is full and copies on write, and this is the only copy of the result.
                time.sleep(1)

    def is_cancelled(self) -> bool:
        return os.access(f"{self.folder}/{STOP}", os.F_OK)

    def run(self, order: tuple[Any, ...]) -> Outcome:
        raise NotImplementedError

    def announce(self, started_at: float) -> None:
        self._announce_at = time.monotonic() + _BRIEF_SECONDS
        with contextlib.suppress(OSError):  # A full disk is no reason to leave the job unsupervised.
            _move_on(self.folder, ORDER, STARTED, f"{started_at!r} {self.pid} {process_identity(self.pid)}")
            self._stage = STARTED

    def wait_for_end(self, time_limit: float | None) -> str:
        deadline = None if time_limit is None else time.monotonic() + time_limit
        while True:
            self.reap()
            if self.is_cancelled():  # First, since a member of a gang may exit on seeing another one stop.
                return "CANCELLED"
            if self.signals.told_to_shut_down:  # The job got the same signal, so even an exit with 0 proves nothing.
                return "NODE_LOST"
            if self.exit_code is not None:
                return "FAILED" if self.exit_code else "COMPLETED"
            if deadline is not None and time.monotonic() >= deadline:
                return "TIME_LIMIT"
            self.sleep(None if deadline is None else deadline - time.monotonic())

    def end_tree(self, grace: float) -> None:
        """Return only when nothing of the job is alive, since its room is then given to another."""
        if grace and self.reap():
            signal_descendants(self.pid, signal.SIGTERM, signal.SIGCONT)
        self.wait_for_tree(grace)
        pause = 0.02
        while self.reap():
            signal_descendants(self.pid, signal.SIGKILL)
            self.sleep(pause)
            pause = min(2 * pause, 5)
        if sys.platform != "linux":
            signal_descendants(self.pid, signal.SIGKILL)  # Orphans are not this process's children here.

    def wait_for_tree(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.reap() and time.monotonic() < deadline:
            self.sleep(deadline - time.monotonic())

    def sleep(self, seconds: float | None) -> None:
        """Copy the job's output until a signal or a stop comes, or the time is up. It may return sooner."""
        now = time.monotonic()
        if self._announce_at is not None and now >= self._announce_at:
            self._announce_at = None
            os.write(self._events, b"s")
        seconds = _LOG_CHECK_SECONDS if seconds is None else min(seconds, _LOG_CHECK_SECONDS)
        deadline = min(now + seconds, self._announce_at or now + seconds)
        alarms = [self._control, self.signals.descriptor]
        for alarm in self.log.copy_until(alarms, deadline):
            os.read(alarm, 4096)
        self.log.trim()

    def reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        while True:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self.tally.add(used)
            if pid == self.pid and self.exit_code is None:
                code = os.waitstatus_to_exitcode(status)
                self.exit_code = code if code >= 0 else 128 - code


def signal_descendants(main_pid: int, *signals: int) -> None:
    # By group, which a fork cannot outrun. The job has its own session, so its groups hold no stranger.
    groups = {group for _, group in find_descendants()} - {0, os.getpgrp()} if sys.platform == "linux" else {main_pid}
    for group in groups:
        signal_group(group, *signals)


def signal_group(group: int, *signals: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        for number in signals:
            os.killpg(group, number)


def explain(reason: str, time_limit: float | None) -> str:
    return {
        "TIME_LIMIT": f"passed its time limit of {time_limit or 0:.12g} s",
        "NODE_LOST": "its supervising process was told to stop, as when the machine shuts down",
    }.get(reason, "")


def join_cgroup(cgroup: str) -> None:
    with open(f"{cgroup}/cgroup.procs", "wb", buffering=0) as members:
        members.write(b"0")
