"""The process that imports Berth and is forked. It ends when the socket that is its standard input closes."""

import gc
import importlib
import os
import pkgutil
import socket
import subprocess
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.warm_start.process import Fork, can_fork, fork, settings_at_start

ROOT = Path(__file__).resolve().parents[3]
_SETTINGS = settings_at_start(os.environ)
_Popen = subprocess.Popen


class _OwnFork(Fork):
    def _fork(self, start, streams):
        self._child_created = True
        return fork(start, streams)


class _ForkIfPossible(_Popen):
    """So that `berth up` forks the supervisor, and the supervisor its services."""

    def __new__(cls, args, *more, **options):
        has_one_thread = len(os.listdir("/proc/self/task")) == 1
        if has_one_thread and not more and can_fork(args, options, ("pass_fds", "preexec_fn"), _SETTINGS):
            return _OwnFork(args, **options)
        return super().__new__(cls)


def _import_berth():
    for module in pkgutil.walk_packages([str(ROOT / "libs"), str(ROOT / "services")]):
        if not module.name.endswith("__main__"):
            with suppress(ImportError):  # The process that needs it will say so.
                importlib.import_module(module.name)


def _attend(caller, streams):
    """Start one process, and tell the caller its id and then its exit status."""
    pid = fork(caller.recv(), streams)
    for stream in streams:
        os.close(stream)
    caller.send(pid)
    caller.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def main():
    requests = socket.socket(fileno=0)
    gc.disable()
    _import_berth()
    gc.freeze()
    gc.enable()
    subprocess.Popen = _ForkIfPossible
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if not os.fork():
            try:
                _attend(Connection(descriptors[0]), descriptors[1:])
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
