"""One process of the supervisor's, across its restarts."""

import ctypes
import os
import selectors
import signal
import subprocess
import sys
import time
from pathlib import Path

from berth.supervisor.log_file import append_to_log
from berth_runtime.telemetry.logs import readable

_FIRST_DELAY_SECONDS = 0.1
_LONGEST_DELAY_SECONDS = 10.0
_STEADY_SECONDS = 10.0  # A process that lived this long is not in a crash loop.
_TAIL_BYTES = 16_384
_PR_SET_PDEATHSIG = 1


class Child:
    def __init__(self, name: str, command: list[str], log: Path, selector: selectors.BaseSelector) -> None:
        self.name = name
        self.log = log
        self.process: subprocess.Popen[bytes] | None = None
        self.restart_at: float | None = None
        self._command = command
        self._selector = selector
        self._output: int | None = None
        self._tail = b""
        self._started_at = 0.0
        self._delay = 0.0

    def start(self) -> None:
        self._started_at, self.restart_at, self._tail = time.monotonic(), None, b""
        supervisor = os.getpid()
        reader, writer = os.pipe()
        try:
            self.process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=writer,
                stderr=writer,
                cwd=_working_folder(self.log.parent),
                env=_environment(),
                start_new_session=True,  # Ctrl-C reaches the supervisor alone.
                preexec_fn=lambda: _die_with(supervisor),
            )
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        os.set_blocking(reader, False)
        self._output = reader
        self._selector.register(reader, selectors.EVENT_READ, self.copy_output)

    def copy_output(self) -> None:
        if self._output is None:
            return
        try:
            output = os.read(self._output, 2**20)
        except BlockingIOError:
            return
        if output:
            self._tail = (self._tail + output)[-_TAIL_BYTES:]
            append_to_log(self.log, output)
        else:
            self._close_output()

    def reap(self) -> int | None:
        """Return the exit status, once, after the process has ended."""
        if self.process is None or (status := self.process.poll()) is None:
            return None
        self.copy_output()
        self._close_output()
        self.process = None
        return status

    def schedule_restart(self) -> float:
        """Return the delay, which doubles while the process keeps dying young."""
        now = time.monotonic()
        if now - self._started_at > _STEADY_SECONDS:
            self._delay = 0
        self._delay = min(max(2 * self._delay, _FIRST_DELAY_SECONDS), _LONGEST_DELAY_SECONDS)
        self.restart_at = now + self._delay
        return self._delay

    def send_signal(self, number: int) -> None:
        # Never to the process group or the tree: an agent's jobs outlive it.
        if self.process:
            self.process.send_signal(number)

    def lines(self) -> list[str]:
        """Return the end of what the latest process wrote."""
        return [readable(line) for line in self._tail.decode(errors="replace").strip().splitlines()]

    def last_error(self) -> str:
        lines = self.lines()
        starts = [index for index, line in enumerate(lines) if line.startswith("error: ")]
        return "\n".join(lines[starts[-1] :] if starts else lines[-1:]).removeprefix("error: ")

    def _close_output(self) -> None:
        if self._output is not None:
            self._selector.unregister(self._output)
            os.close(self._output)
            self._output = None


def _working_folder(spare: Path) -> Path | None:
    """Keep the one that relative paths in the environment start from, unless it has been deleted."""
    try:
        os.getcwd()
    except FileNotFoundError:
        return spare
    return None


def _environment() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in ("BERTH_ADDRESS", "BERTH_TOKEN")}
    # NumPy's idle worker threads would cost every service memory and start-up time.
    return inherited | {"OPENBLAS_NUM_THREADS": "1"}


def _die_with(supervisor: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor:
        os._exit(1)
