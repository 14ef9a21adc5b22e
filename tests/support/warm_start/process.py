"""What a fork does in place of exec. `Popen._execute_child` is the one place where Python lets it be replaced."""

import atexit
import gc
import importlib
import inspect
import io
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

_PYTHON = [sys.executable, "-P", "-m"]
_MODULES = ("berth", "berth.supervisor", "berth.supervisor.readiness")
# Python or a library reads these as it loads, so a fork could not follow a change in them.
_READ_AT_START = ("PYTHON", "OTEL_", "PROMETHEUS_", "PSYCOPG_", "LD_", "LC_", "LANG", "TZ")
_INJECTED = Path(__file__).parents[1] / "injected"  # It hides no module, so a fork can add it late.
_PARAMETERS = inspect.signature(subprocess.Popen._execute_child)


def settings_at_start(env):
    settings = {name: value for name, value in env.items() if name.startswith(_READ_AT_START) and value}
    if settings.get("PYTHONPATH") == str(_INJECTED):
        del settings["PYTHONPATH"]
    return settings


def can_fork(command, options, allowed, settings):
    """Whether a fork of a process that started with `settings` can do what Popen would with these arguments."""
    return (
        isinstance(command, list)
        and command[:3] == _PYTHON
        and command[3] in _MODULES
        and options.keys() <= {"stdin", "stdout", "stderr", "text", "env", "cwd", "start_new_session", *allowed}
        and settings_at_start(options.get("env") or os.environ) == settings
    )


class Fork(subprocess.Popen):
    """A subclass's `_fork` is given what to run and the three streams, and returns the process id."""

    def _execute_child(self, *arguments):
        given = SimpleNamespace(**_PARAMETERS.bind(self, *arguments).arguments)
        start = SimpleNamespace(
            words=[os.fsdecode(word) for word in given.args[len(_PYTHON) :]],
            env=dict(os.environ if given.env is None else given.env),
            cwd=given.cwd and os.path.abspath(given.cwd),
            new_session=given.start_new_session,
            prepare=given.preexec_fn,
            kept=given.pass_fds,
        )
        ends = (given.p2cread, given.c2pwrite, given.errwrite)
        self.pid = self._fork(start, [number if end == -1 else end for number, end in enumerate(ends)])
        self._close_pipe_fds(
            given.p2cread, given.p2cwrite, given.c2pread, given.c2pwrite, given.errread, given.errwrite
        )


def fork(start, streams):
    """Return the id of a child that runs `start`. It gets no signal while it still has its parent's handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid
    status = 1
    try:
        _leave_parent(start, streams)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = _run(start.words)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _leave_parent(start, streams):
    gc.freeze()  # The parent's garbage would close descriptors whose numbers are in use again.
    if start.new_session:
        os.setsid()
    if start.cwd:
        os.chdir(start.cwd)
    if start.prepare:
        start.prepare()
    os.environ.clear()
    os.environ.update({name: os.fsdecode(value) for name, value in start.env.items()})

    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

    for number, stream in enumerate([os.dup(each) for each in streams]):
        os.dup2(stream, number)
    for number in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *start.kept}:
        os.closerange(number, number + 1)
    sys.stdin = sys.__stdin__ = _reopen(0, sys.stdin)
    sys.stdout = sys.__stdout__ = _reopen(1, sys.stdout)
    sys.stderr = sys.__stderr__ = _reopen(2, sys.stderr)


def _reopen(number, like):
    """As Python opens a standard stream, whose buffering depends on what is behind it."""
    buffering = 0 if number and like.write_through else -1
    binary = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
    by_line = number == 2 or os.isatty(number)
    return io.TextIOWrapper(binary, like.encoding, like.errors, "\n", by_line, like.write_through)


def _run(words):
    """As `python -m` does, with what it does on the way out. Return the exit status."""
    sys.argv, sys.orig_argv, status = words, [*_PYTHON, *words], 0
    if os.environ.get("PYTHONPATH") == str(_INJECTED):
        sys.path.insert(0, str(_INJECTED))
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    if words[0] == "berth.supervisor.readiness":
        sys.modules.pop(words[0], None)  # runpy warns of a module that is already loaded.
    try:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    except SystemExit as ended:
        status = ended.code or 0
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status
