"""A shim's work for a run with no image."""

import os
import signal
import sys
import time
import warnings  # noqa: F401  # execvpe imports it, and an account may be unable to read Python's files.
from collections.abc import Callable
from typing import Any

from berth_connectors.local import libc
from berth_connectors.local.shim import (
    SHUTDOWN_SIGNALS,
    Job,
    Outcome,
    explain,
    find_descendants,
    join_cgroup,
    read_file,
)

_LINGER_SECONDS = 0.1  # For helpers, such as `tee`, that end by themselves once the main process has.
_LEFTOVER_GRACE_SECONDS = 2.0
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

# Opened anew for each job, since all who share an open file share its flags and locks.
_EMPTY_INPUT = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)

_Ids = tuple[int, int, tuple[int, ...]] | None  # A user, a group and further groups.


def _ran_out_of_memory(cgroup: str) -> bool:
    for name in ("memory.events", "memory.oom_control"):
        try:
            with open(f"{cgroup}/{name}", "rb") as stream:
                return any(line.startswith(b"oom_kill ") and int(line.split()[1]) for line in stream)
        except OSError:
            continue
    return False


def _become(uid: int, gid: int, groups: tuple[int, ...]) -> None:
    """Give up root for good: not even a setuid program brings it back."""
    if not libc.forbid_new_privileges():
        raise OSError("the kernel cannot forbid new privileges")
    os.fchown(1, uid, gid)  # Or the job could not open /dev/stdout.
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)


def become_job(
    argv: list[bytes],
    env: dict[bytes, bytes],
    workdir: bytes,
    account: _Ids,
    cgroups: list[str],
    take_streams: Callable[[], None],
) -> tuple[int, str]:
    """Become the job, in a session of its own, or return an exit code and the cause."""
    what = "take on the job's limits and Unix account"
    try:
        os.setsid()
        for number in (*_IGNORED_BY_PYTHON, *SHUTDOWN_SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        take_streams()
        for cgroup in cgroups:
            join_cgroup(cgroup)
        if account:
            _become(*account)
        what = f'enter the working folder "{os.fsdecode(workdir)}"'
        os.chdir(workdir)
        what = f'run "{os.fsdecode(argv[0])}"'
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        missing = isinstance(error, FileNotFoundError)
        cause = getattr(error, "strerror", None) or str(error)
        if missing and what.startswith("run"):
            if b"/" not in argv[0]:
                cause = f"command not found in PATH ({os.fsdecode(env.get(b'PATH', b''))})"
            elif os.path.exists(argv[0]):
                cause = "the interpreter that it names does not exist; check its first line and its line endings"
        return 127 if missing else 126, f"cannot {what}: {cause}"


class ProcessJob(Job):
    def run(self, order: tuple[Any, ...]) -> Outcome:
        argv, env, workdir, time_limit, grace, account, cgroups = order
        started_at = time.time()
        if failure := self._start(argv, env, workdir, account, cgroups):
            code, _, message = failure.partition(" ")
            if self.pid:
                os.waitpid(self.pid, 0)
            self.log.say(message)
            return "START_FAILED", int(code), 0.0, message
        if self.reap():  # On a busy machine, a short command has often ended by now.
            self.announce(started_at)
        reason = self.wait_for_end(time_limit)
        if reason in ("COMPLETED", "FAILED"):
            self._end_leftovers(min(grace, _LEFTOVER_GRACE_SECONDS))
        else:
            self.end_tree(grace)
        self.figures = self.tally.write(cgroups)
        if reason == "FAILED" and any(map(_ran_out_of_memory, cgroups)):
            reason = "OUT_OF_MEMORY"
        return reason, self.exit_code, started_at, explain(reason, time_limit)

    def _end_leftovers(self, grace: float) -> None:
        if sys.platform == "linux" and not self.reap():
            return
        self.wait_for_tree(_LINGER_SECONDS)
        left = find_descendants() if self.reap() and sys.platform == "linux" else []
        names = sorted({read_file(f"/proc/{pid}/comm").strip().decode(errors="replace") for pid, _ in left} - {""})
        self.end_tree(grace)
        if names:
            self.log.say(
                f"the command exited and left processes running, which were killed: {', '.join(names[:10])}. "
                'To let them finish, wait for them, as a shell does with "wait".'
            )

    def _start(
        self, argv: list[bytes], env: dict[bytes, bytes], workdir: bytes, account: _Ids, cgroups: list[str]
    ) -> str:
        """Return "" once the command runs, or else an exit code and a message."""
        if not account and not cgroups and self._spawn(argv, env, workdir):
            return ""
        reader, writer = os.pipe()
        try:
            self.pid = os.fork()
        except OSError as error:
            os.close(reader)
            os.close(writer)
            return f"126 cannot make a process: {error.strerror}"
        if self.pid == 0:
            try:
                code, problem = become_job(argv, env, workdir, account, cgroups, self._take_streams)
                os.write(writer, f"{code} {problem}".encode(errors="replace"))
            finally:
                os._exit(126)
        os.close(writer)
        with open(reader, "rb") as stream:
            return stream.read().decode()

    def _take_streams(self) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(self.log.writer, 1)
        os.dup2(self.log.writer, 2)

    def _spawn(self, argv: list[bytes], env: dict[bytes, bytes], workdir: bytes) -> bool:
        """Start it without copying this process. If that fails nothing has run, and the forked child finds out why."""
        files = [_EMPTY_INPUT, (os.POSIX_SPAWN_DUP2, self.log.writer, 1), (os.POSIX_SPAWN_DUP2, self.log.writer, 2)]
        try:
            os.chdir(workdir)
            os.putenv(b"PATH", env.get(b"PATH", os.defpath))  # The search goes by this process's.
            self.pid = os.posix_spawnp(
                argv[0], argv, env, file_actions=files, setsid=True, setsigdef=_IGNORED_BY_PYTHON
            )
        except (OSError, ValueError, NotImplementedError):
            return False
        finally:
            os.chdir("/")
        return True
