"""A bare interpreter that starts one command inside a job, and sees that nothing of it outlives the job.

The job's shim is not asked, since it may be of an older version, and would count the command among the job's own.
The standard streams are the command's. On its socket, this gets an order and gives the exit code. A byte
then hangs the command up, and the socket's end kills all that descends from it.
"""

import contextlib
import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import termios
import time
from typing import Any

from berth_connectors.local import libc, shim
from berth_connectors.local.process_shim import become_job

PROTOCOL = "1"  # Raise it with any change to the order: a runner may start this after its own files were replaced.
HANG_UP_SECONDS = 5  # From SIGHUP to SIGKILL.
LENGTH_BYTES = 4
_CANNOT_RUN = 126


def main(protocol: str, descriptor: str) -> None:
    if protocol != PROTOCOL:
        sys.exit("berth: Berth was upgraded; restart this node's agent or worker")
    runner = socket.socket(fileno=os.dup(int(descriptor)))  # The runner's number may be too high for `select`.
    os.close(int(descriptor))
    length = int.from_bytes(runner.recv(LENGTH_BYTES, socket.MSG_WAITALL))
    is_engine, *order = marshal.loads(runner.recv(length, socket.MSG_WAITALL))
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)  # The command would inherit one that is ignored.
    signals = shim.Signals()
    libc.name_process(b"berth-exec")
    libc.adopt_orphans(not is_engine)  # What an engine leaves running is not the command's.
    command = _Command(runner, order)
    try:
        command.attend(signals)
    finally:
        command.kill()


class _Command:
    def __init__(self, runner: socket.socket, order: list[Any]) -> None:
        self._runner = runner
        self._pid = os.fork()
        if self._pid == 0:
            _become_command(*order)
        nothing = os.open(os.devnull, os.O_RDWR)
        for number in (0, 1, 2):
            os.dup2(nothing, number)

    def attend(self, signals: shim.Signals) -> None:
        """Return when nothing is left, or when all that is left must go."""
        kill_at = None
        while self._reap() and not signals.told_to_shut_down:
            patience = None if kill_at is None else max(kill_at - time.monotonic(), 0)
            ready = select.select([self._runner.fileno(), signals.descriptor], [], [], patience)[0]
            if not ready:
                shim.signal_group(self._pid, signal.SIGKILL)
                kill_at = None
            elif signals.descriptor in ready:
                os.read(signals.descriptor, 4096)
            elif self._runner.recv(1):
                shim.signal_group(self._pid, signal.SIGHUP, signal.SIGCONT)
                kill_at = time.monotonic() + HANG_UP_SECONDS
            else:
                return

    def kill(self) -> None:
        pause = 0.005
        while self._reap():
            shim.signal_descendants(self._pid, signal.SIGKILL)
            time.sleep(pause)
            pause = min(2 * pause, 5)

    def _reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._pid:
                code = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(OSError):
                    self._runner.send(bytes([code if code >= 0 else 128 - code]))


def _become_command(argv: list[bytes], env: dict[bytes, bytes], workdir: bytes, account: Any, cgroups: Any) -> None:
    def take_streams() -> None:
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if account:  # Or it could not open /dev/stdin and /dev/stderr.
            for number in (0, 2):
                os.fchown(number, *account[:2])
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # If memory runs out, this goes before the job does.

    code = _CANNOT_RUN
    try:
        code, problem = become_job(argv, env, workdir, account, cgroups, take_streams)
        os.write(2, f"berth: {problem}\n".encode(errors="replace"))
    finally:
        os._exit(code)
