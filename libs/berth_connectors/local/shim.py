"""Supervises one run, and outlives the agent.

It starts once per run, so it imports only what loads in a millisecond or two. Its output is the run's log.
Its standard input is the writing end of the folder's EVENTS pipe, which the runner opened before this process
existed: the pipe has a writer exactly as long as a shim lives, so it serves as both lock and notifier.
"""

import _signal  # type: ignore[import-not-found]  # `signal` imports `enum`, which is slow.
import marshal
import os
import select
import sys
import time

from berth_connectors.local.log_pipe import LogPipe

# Files in a run's folder. The record has one of the first three names, and only ever moves on to the next.
INERT = "inert"
COMMITTED = "committed"
CLAIMED = "claimed"
ORDER = "order"  # What to run, marshalled for the shim.
STARTED = "started"  # The time, the job's pid and its identity.
RESULT = "result"  # The reason, exit code, start, end and message.
STOP = "stop"
EVENTS = "events"
CONTROL = "control"  # A byte on this pipe makes the shim look for STOP.
ENDED_EVENT = b"e"
RUN_ID_VARIABLE = "BERTH_RUN_ID"

_EVENTS_DESCRIPTOR = 0
_LOG_DESCRIPTOR = 1
_LOG_CHECK_SECONDS = 1.0
_LINGER_SECONDS = 0.1  # For helpers, such as `tee`, that end by themselves once the main process has.
_LEFTOVER_GRACE_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SHUTDOWN_SIGNALS = (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP)

Outcome = tuple[str, int | None, float, str]  # The reason, exit code, start and message.
_Ids = tuple[int, int, tuple[int, ...]] | None  # A user, a group and further groups.


def _stat_fields(pid: int) -> list[bytes]:
    """Return what follows the command's name in /proc/PID/stat, or nothing if there is no such file."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stream:
            return stream.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _descendants() -> list[tuple[int, int]]:
    """Return the pid and process group of each. Only for Linux."""
    children: dict[int, list[tuple[int, int]]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat_fields(int(name))):
            children.setdefault(int(fields[1]), []).append((int(name), int(fields[2])))
    descendants = children.pop(os.getpid(), [])
    for pid, _ in descendants:
        descendants.extend(children.pop(pid, ()))
    return descendants


def _process_name(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", "rb") as stream:
            return stream.read().strip().decode(errors="replace")
    except OSError:
        return ""


def process_identity(pid: int) -> str:
    """Return what tells a process from any other that has or will have its pid, or "" if that is unknown."""
    fields = _stat_fields(pid)
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as stream:
            return f"{stream.read().strip().decode()}/{int(fields[19])}"
    except (OSError, IndexError):
        return ""


def write_result(folder: str, reason: str, exit_code: int | None, started_at: float, message: str) -> None:
    text = f"{reason} {'-' if exit_code is None else exit_code} {started_at!r} {time.time()!r} {message}"
    _publish(folder, RESULT, text, durable=True)


def _publish(folder: str, name: str, text: str, durable: bool) -> None:
    # Not emptied first: on a full disk, a draft's block is the only room there is.
    with open(os.open(f"{folder}/{name}.draft", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as stream:
        stream.write(text.encode(errors="replace"))
        stream.truncate()
        if durable:
            os.fsync(stream.fileno())
    os.rename(f"{folder}/{name}.draft", f"{folder}/{name}")
    if durable:
        _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def _adopt_orphans() -> None:
    """Make every descendant stay one, even if it calls setsid or its parent exits."""
    if sys.platform == "linux":
        try:
            import ctypes
        except ImportError:
            return
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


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
    import ctypes

    if ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise OSError("the kernel cannot forbid new privileges")
    os.fchown(1, uid, gid)  # Or the job could not open /dev/stdout.
    os.setgroups(groups)
    os.setgid(gid)
    os.setuid(uid)


def _exec_job(
    argv: list[bytes],
    env: dict[bytes, bytes],
    workdir: bytes,
    account: _Ids,
    cgroups: list[str],
    output: int,
    errors: int,
) -> None:
    """Become the job, or write the exit code and the cause to `errors`."""
    what = "take on the job's limits and Unix account"
    try:
        os.setsid()
        for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}:
            _signal.signal(number, _signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for cgroup in cgroups:
            _join_cgroup(cgroup)
        if account:
            import warnings  # noqa: F401  # execvpe imports it, and the account may be unable to read Python's files.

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
        os.write(errors, f"{127 if missing else 126} cannot {what}: {cause}".encode(errors="replace"))


class Job:
    """The job's main process and all that descend from it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.pid = 0
        self.exit_code: int | None = None
        self.told_to_shut_down = False
        self.log = LogPipe(_LOG_DESCRIPTOR)
        self._control = os.open(f"{folder}/{CONTROL}", os.O_RDWR | os.O_NONBLOCK)
        _signal.set_wakeup_fd(self._control, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        for number in _SHUTDOWN_SIGNALS:
            _signal.signal(number, self._note_shutdown)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())

    def _note_shutdown(self, *_: object) -> None:
        self.told_to_shut_down = True

    def is_cancelled(self) -> bool:
        return os.path.exists(f"{self.folder}/{STOP}")

    def run(self) -> Outcome:
        raise NotImplementedError

    def announce(self, started_at: float) -> None:
        try:
            _publish(self.folder, STARTED, f"{started_at!r} {self.pid} {process_identity(self.pid)}", durable=False)
            os.write(_EVENTS_DESCRIPTOR, b"s")
        except OSError:
            pass  # A full disk is no reason to leave the job unsupervised.

    def wait_for_end(self, time_limit: float | None) -> str:
        deadline = None if time_limit is None else time.monotonic() + time_limit
        while True:
            self.reap()
            if self.is_cancelled():  # First, since a member of a gang may exit on seeing another one stop.
                return "CANCELLED"
            if self.told_to_shut_down:  # The job got the same signal, so even an exit with 0 proves nothing.
                return "NODE_LOST"
            if self.exit_code is not None:
                return "FAILED" if self.exit_code else "COMPLETED"
            if deadline is not None and time.monotonic() >= deadline:
                return "TIME_LIMIT"
            self.sleep(None if deadline is None else deadline - time.monotonic())

    def end_tree(self, grace: float) -> None:
        """Return only when nothing of the job is alive, since its room is then given to another."""
        if grace and self.reap():
            self._signal_tree(_signal.SIGTERM, _signal.SIGCONT)
        self.wait_for_tree(grace)
        pause = 0.02
        while self.reap():
            self._signal_tree(_signal.SIGKILL)
            self.sleep(pause)
            pause = min(2 * pause, 5)
        if sys.platform != "linux":
            self._signal_tree(_signal.SIGKILL)  # Orphans are not this process's children here.

    def wait_for_tree(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.reap() and time.monotonic() < deadline:
            self.sleep(deadline - time.monotonic())

    def sleep(self, seconds: float | None) -> None:
        seconds = _LOG_CHECK_SECONDS if seconds is None else min(max(seconds, 0), _LOG_CHECK_SECONDS)
        if select.select([self._control], [], [], seconds)[0]:
            os.read(self._control, 4096)
        self.log.trim()

    def reap(self) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.pid and self.exit_code is None:
                code = os.waitstatus_to_exitcode(status)
                self.exit_code = code if code >= 0 else 128 - code

    def _signal_tree(self, *signals: int) -> None:
        # By group, which a fork cannot outrun. The job has its own session, so its groups hold no stranger.
        for group in self._process_groups():
            for number in signals:
                try:
                    os.killpg(group, number)
                except (ProcessLookupError, PermissionError):
                    break

    def _process_groups(self) -> set[int]:
        if sys.platform != "linux":
            return {self.pid}
        return {group for _, group in _descendants()} - {0, os.getpgrp()}


class _ProcessJob(Job):
    def run(self) -> Outcome:
        with open(f"{self.folder}/{ORDER}", "rb") as stream:
            argv, env, workdir, time_limit, grace, account, cgroups = marshal.load(stream)
        _adopt_orphans()
        started_at = time.time()
        if failure := self._start(argv, env, workdir, account, cgroups):
            code, _, message = failure.partition(" ")
            if self.pid:
                os.waitpid(self.pid, 0)
            self.log.say(message)
            return "START_FAILED", int(code), 0.0, message
        self.log.start_copying()  # After the fork, which is not safe beside a thread.
        self.announce(started_at)
        reason = self.wait_for_end(time_limit)
        if reason in ("COMPLETED", "FAILED"):
            self._end_leftovers(min(grace, _LEFTOVER_GRACE_SECONDS))
        else:
            self.end_tree(grace)
        if reason == "FAILED" and any(map(_ran_out_of_memory, cgroups)):
            reason = "OUT_OF_MEMORY"
        return reason, self.exit_code, started_at, explain(reason, time_limit)

    def _end_leftovers(self, grace: float) -> None:
        self.wait_for_tree(_LINGER_SECONDS)
        left = _descendants() if self.reap() and sys.platform == "linux" else []
        names = sorted({_process_name(pid) for pid, _ in left} - {""})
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
        reader, writer = os.pipe()
        try:
            self.pid = os.fork()
        except OSError as error:
            return f"126 cannot make a process: {error.strerror}"
        if self.pid == 0:
            try:
                _exec_job(argv, env, workdir, account, cgroups, self.log.writer, writer)
            finally:
                os._exit(126)
        os.close(writer)
        with open(reader, "rb") as stream:
            return stream.read().decode()


def explain(reason: str, time_limit: float | None) -> str:
    return {
        "TIME_LIMIT": f"passed its time limit of {time_limit or 0:g} s",
        "NODE_LOST": "its supervising process was told to stop, as when the machine shuts down",
        "OUT_OF_MEMORY": "ran out of memory; raise its memory limit",
    }.get(reason, "")


def _join_cgroup(cgroup: str) -> None:
    with open(f"{cgroup}/cgroup.procs", "wb", buffering=0) as members:
        members.write(b"0")


def supervise(job: Job, cgroup: str) -> None:
    folder = job.folder
    if cgroup:
        try:
            _join_cgroup(cgroup)
        except OSError as error:
            job.log.say(f"cannot join the cgroup {cgroup}: {error.strerror}")
            return
    # Only one rename can succeed, and it is on disk before the command starts: so no run starts twice.
    os.rename(f"{folder}/{COMMITTED}", f"{folder}/{CLAIMED}")
    _sync_folder(folder)
    outcome: Outcome = ("CANCELLED", None, 0.0, "") if job.is_cancelled() else job.run()
    while True:
        job.log.flush()
        try:
            write_result(folder, *outcome)
            break
        except FileNotFoundError:
            return  # Someone removed the state folder.
        except OSError:  # The disk is full, and this is the only copy of the result.
            try:
                os.rename(f"{folder}/{ORDER}", f"{folder}/{RESULT}.draft")
            except OSError:
                time.sleep(1)
    os.write(_EVENTS_DESCRIPTOR, ENDED_EVENT)


def main(cgroup: str, folder: str) -> None:
    supervise(_ProcessJob(folder), cgroup)
