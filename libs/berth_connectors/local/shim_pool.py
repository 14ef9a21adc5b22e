"""The runner's side of its shims: the fork server, and the shims that wait for another run."""

import contextlib
import marshal
import os
import resource
import socket
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

from berth_connectors.local import fork_server, shim
from berth_connectors.local.cgroups import cgroup_for_shims
from berth_connectors.local.fork_server import Handover
from berth_connectors.local.run_folder import RunFolder

_PROGRAM = """import sys; sys.path.append(sys.argv[1])
from berth_connectors.local.fork_server import main; main(sys.argv[2])"""
_LIBRARIES = Path(__file__).parents[2]
_PATIENCE_SECONDS = 60.0


class ShimPool:
    """A shim is known by the socket on which it takes runs. Closing that lets it go once its run has ended.

    The methods may be called from several threads. Only those that start or end the fork server wait for it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder  # Only for the list of processes.
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._idle: deque[socket.socket] = deque()

    def open(self) -> None:
        """Start the fork server ahead of the first run, which reports any failure."""
        with self._lock, contextlib.suppress(OSError):
            self._server = self._start_server()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()
            self._end_server()

    @property
    def has_idle(self) -> bool:
        return bool(self._idle)

    def hand_over(self, folder: RunFolder, in_container: bool, *, may_fork: bool) -> socket.socket | None:
        """Give a run to a shim, and return the shim for `give_back`.

        None means that descriptors are too scarce to keep it or, without `may_fork`, that no shim has taken the run.
        """
        handover = Handover(folder.path, folder.log, in_container, "")
        events = os.open(f"{folder.path}/{shim.EVENTS}", os.O_RDWR)
        try:
            if (channel := self._send_to_idle(handover, events)) or not may_fork:
                return channel
            with self._lock:
                return self._send_to_new(handover, events)
        finally:
            os.close(events)

    def give_back(self, channel: socket.socket) -> None:
        """Only once its run's result is durable."""
        self._idle.append(channel)

    def _send_to_idle(self, handover: Handover, events: int) -> socket.socket | None:
        while True:
            try:
                channel = self._idle.pop()  # The latest, so that those which are not needed time out.
                _send(channel, handover, events)
            except IndexError:
                return None
            except OSError:
                channel.close()
            else:
                return channel

    def _send_to_new(self, handover: Handover, events: int) -> socket.socket | None:
        channel, far_end = socket.socketpair()
        with far_end, contextlib.ExitStack() as closing:
            closing.enter_context(channel)
            _send(channel, handover._replace(cgroup=cgroup_for_shims()), events)
            self._fork(far_end)
            if channel.fileno() > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:  # The lowest free one is used.
                return None
            closing.pop_all()
            return channel

    def _fork(self, far_end: socket.socket) -> None:
        if self._server:
            try:
                socket.send_fds(self._server[1], [b"f"], [far_end.fileno()])
                return
            except OSError:
                self._end_server()
        self._server = self._start_server()
        socket.send_fds(self._server[1], [b"f"], [far_end.fileno()])

    def _start_server(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        requests, far_end = socket.socketpair()
        with contextlib.ExitStack() as closing:
            closing.enter_context(requests)
            with far_end:
                process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _PROGRAM, _LIBRARIES, fork_server.PROTOCOL, self._folder],
                    stdin=far_end.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=far_end.fileno(),
                    cwd="/",
                    # Some builds of Python cannot start without their library path.
                    env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                    start_new_session=True,
                )
            closing.callback(process.wait)
            closing.callback(process.kill)
            requests.settimeout(_PATIENCE_SECONDS)
            said = b""
            while not said.endswith(fork_server.READY):
                if not (piece := requests.recv(4096)):
                    raise OSError(said.decode(errors="replace").strip().rpartition("\n")[2] or "it exited")
                said += piece
            closing.pop_all()
        return process, requests

    def _end_server(self) -> None:
        if self._server:
            (process, requests), self._server = self._server, None
            requests.close()
            try:
                process.wait(_PATIENCE_SECONDS)  # It first forks the shims that it has been asked for.
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _send(channel: socket.socket, handover: Handover, events: int) -> None:
    socket.send_fds(channel, [marshal.dumps(tuple(handover))], [events])
