"""A bare interpreter that forks the shims of one runner, and the loop in which a shim takes its runs.

A shim shares this process's memory and nothing else: it has a session of its own, and lives on if this one dies.
All code is loaded before the first fork, so an upgrade of the files changes nothing under a running job.
"""

import contextlib
import gc
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time
from typing import NamedTuple

from berth_connectors.local import libc, shim
from berth_connectors.local.container_shim import ContainerJob
from berth_connectors.local.process_shim import ProcessJob

# Raise it with any change to a Handover or an order: a runner may start this after its own files were replaced.
PROTOCOL = "2"
READY = b"\0"  # Whatever comes before it is an error or a warning of the interpreter.
_IDLE_SECONDS = 2.0
_LONGEST_HANDOVER = 2**14
_LIMITS = [getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")]


class Handover(NamedTuple):
    """A run for a shim. It travels with the writing end of the run's EVENTS pipe."""

    folder: str
    log: str
    in_container: bool
    cgroup: str  # For the shim to join, or "" if it stays where it is.


class _Heritage:
    """What jobs inherit from a shim and another process can change, as `renice` does to a job's whole tree."""

    def __init__(self) -> None:
        self._files = []  # Kept open, since opening them costs more than all the rest.
        for name in ("cgroup", "oom_score_adj"):
            with contextlib.suppress(OSError):
                self._files.append(os.open(f"/proc/self/{name}", os.O_RDONLY))
        self._first = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._first

    def _read(self) -> list[object]:
        found: list[object] = [os.getpriority(os.PRIO_PROCESS, 0), *map(resource.getrlimit, _LIMITS)]
        if sys.platform == "linux":
            found += os.sched_getscheduler(0), os.sched_getaffinity(0)
        for file in self._files:
            found.append(os.pread(file, 4096, 0))
        return found


def main(protocol: str) -> None:
    """Fork a shim for each socket that comes on standard input, until the runner closes that."""
    if protocol != PROTOCOL:
        sys.exit("Berth was upgraded; restart this node's agent or worker")
    requests = socket.socket(fileno=os.dup(0))
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in (0, 1, 2):
        os.dup2(nothing, number)
    os.close(nothing)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)  # Jobs would inherit one that is ignored.
    signal.signal(signal.SIGCHLD, _reap)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    libc.name_process(b"berth-forks")
    shim.boot_id()
    gc.freeze()  # A collection would write to every object, and so copy its page.
    with contextlib.suppress(ConnectionError):
        requests.send(READY)
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
            if not request:
                return
            for descriptor in descriptors:
                with socket.socket(fileno=descriptor) as channel, contextlib.suppress(OSError):  # Its run is refused.
                    if os.fork() == 0:
                        _be_shim(requests, channel)


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _be_shim(requests: socket.socket, channel: socket.socket) -> None:
    try:
        requests.close()
        channel.set_inheritable(False)
        os.setsid()
        libc.name_process(b"berth-shim")
        libc.adopt_orphans(True)
        _take_runs(channel, shim.Signals())
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)  # Into the log of the run, if there is one.
    finally:
        os._exit(0)


def _take_runs(channel: socket.socket, signals: shim.Signals) -> None:
    """The runner sends another run only once it has recorded the last one's result. If none comes, flush that here."""
    folder, heritage = "", None
    while received := _next_run(channel, signals):
        handover, events = received
        log = os.open(handover.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        _send_output_to(log)
        os.close(log)
        job = (ContainerJob if handover.in_container else ProcessJob)(folder := handover.folder, events, signals)
        try:
            if handover.cgroup:
                shim.join_cgroup(handover.cgroup)
        except OSError as error:
            job.log.say(f"cannot join the cgroup {handover.cgroup}: {error.strerror}")
            return
        heritage = heritage or _Heritage()
        job.supervise()
        is_last = signals.told_to_shut_down or not job.leaves_shim_clean or heritage.has_changed()
        if is_last:
            channel.close()  # Before the end is heard, so that no run is sent in vain.
        os.write(events, shim.ENDED_EVENT)
        os.close(events)
        if is_last:
            break
        job.close()
        _send_output_to(0)
    if folder:
        with contextlib.suppress(OSError):
            shim.sync_file(folder, shim.RESULT)


def _send_output_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _next_run(channel: socket.socket, signals: shim.Signals) -> tuple[Handover, int] | None:
    deadline = time.monotonic() + _IDLE_SECONDS
    while not signals.told_to_shut_down:
        ready = select.select([channel.fileno(), signals.descriptor], [], [], max(deadline - time.monotonic(), 0))[0]
        if signals.descriptor in ready:
            os.read(signals.descriptor, 4096)
            continue
        if not ready:
            channel.shutdown(socket.SHUT_RD)  # Any later send fails, and one that came just now can still be read.
        message, descriptors, _, _ = socket.recv_fds(channel, _LONGEST_HANDOVER, 1)
        if not descriptors:
            break
        os.set_inheritable(descriptors[0], False)
        return Handover(*marshal.loads(message)), descriptors[0]
    return None
