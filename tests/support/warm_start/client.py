"""`popen` and `run` are those of subprocess, but fork where they can if TEST_START is "warm", as it is in tests."""

import functools
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Pipe
from pathlib import Path

from tests.support.warm_start.process import Fork, can_fork, settings_at_start

_ENV = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # A process with threads cannot be forked.


def popen(command, **options):
    wanted = os.environ.get("TEST_START") == "warm" and sys.platform == "linux"
    possible = wanted and can_fork(command, options, (), settings_at_start(_ENV))
    return (_ServersFork if possible else subprocess.Popen)(command, **options)


def run(command, *, input, timeout, **options):
    with popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        try:
            output = process.communicate(input, timeout)
        except BaseException:
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, *output)


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    # With -P, as Berth is started, so that what it runs cannot import from the tests' folder by accident.
    program = (
        "import sys; sys.path.append('.'); from tests.support.warm_start.server import main; sys.path.pop(); main()"
    )
    with theirs:
        root = Path(__file__).resolve().parents[3]
        return ours, subprocess.Popen([sys.executable, "-P", "-c", program], stdin=theirs, cwd=root, env=_ENV)


class _ServersFork(Fork):
    """It is not this process's child, so the server sends its exit status."""

    def _fork(self, start, streams):
        self._receiving = threading.Lock()
        self._news, theirs = Pipe()
        with theirs:
            socket.send_fds(_server()[0], [b"\n"], [theirs.fileno(), *streams])
        start.cwd = start.cwd or os.getcwd()
        self._news.send(start)
        return self._news.recv()

    def poll(self):
        return self._status(0)

    def wait(self, timeout=None):
        if self._status(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status(self, timeout):
        if self.returncode is None and self._news.poll(timeout):
            with self._receiving:
                if self.returncode is None:
                    self.returncode = self._news.recv()
        return self.returncode
