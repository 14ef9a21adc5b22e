"""The shim of a run with an image. The container is no child of this process, so all goes through the engine."""

import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

from berth_connectors.local import libc, shim

# Podman's monitor leaves this in its working folder, even where `inspect` then says nothing of it.
_OUT_OF_MEMORY_MARK = "oom"
_CREATION_LOG = "creation.log"  # Keeps a pull's progress out of the job's log. Docker 20.10 has no `create --quiet`.
_LONGEST_ERROR = 2000
_ENGINE_SECONDS = 60
_KILLED = 137
_LATE_NEWS_SECONDS = 0.5  # Docker may hear of a kill for memory after the exit, and then leaves it out of `inspect`.
_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 5


class Handle:
    """One run's container, whether or not it exists."""

    def __init__(self, uid: str, engine: Sequence[str], env: Mapping[str, str]) -> None:
        self.name = f"berth-{uid}"
        self._engine = engine
        self._env = env

    def ask(self, *arguments: str) -> bytes | None:
        """Return the engine's answer, or None if it failed."""
        try:
            return subprocess.check_output(
                [*self._engine, *arguments],
                env=self._env,
                cwd="/",  # The caller's may have been deleted.
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_ENGINE_SECONDS,
            )
        except (OSError, subprocess.SubprocessError):
            return None

    def remove(self) -> bool:
        """Kill and remove it, and return whether it is certainly gone."""
        if self.ask("rm", "--force", "--volumes", self.name) is not None:
            return True
        return self.ask("ps", "--all", "--quiet", f"--filter=name=^{self.name}$") == b""


class ContainerJob(shim.Job):
    """Its main process is the engine's client: first the one that makes the container, then the one that follows it."""

    leaves_shim_clean = False

    def run(self, order: tuple[Any, ...]) -> shim.Outcome:
        self._engine, env, self._creation, self._time_limit, self._grace = order
        os.chdir(self.folder)
        libc.adopt_orphans(False)  # What the engine leaves running is not the job's.
        uid = os.path.basename(self.folder)
        self._handle = Handle(uid, self._engine, env)
        self._client_env = env | {shim.RUN_ID_VARIABLE: uid}  # By which a client is found if this process is killed.
        self.log.start_copying()
        try:
            reason, exit_code, started_at, message = self._create_and_follow()
        finally:
            self.end_tree(0)
            pause = _RETRY_SECONDS
            while not self._handle.remove() and os.path.exists(self.folder):  # Its room is then given to another.
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        # A machine that shuts down may signal the container, which has a cgroup elsewhere, before this process.
        if self.signals.told_to_shut_down and reason in ("COMPLETED", "FAILED"):
            reason, message = "NODE_LOST", shim.explain("NODE_LOST", None)
        return reason, exit_code, started_at, message

    def _create_and_follow(self) -> shim.Outcome:
        began = time.monotonic()
        reason = self._create(began)
        if reason == "FAILED":
            return self._start_failure()
        if reason != "COMPLETED":
            return reason, None, 0.0, shim.explain(reason, self._time_limit)
        started_at = time.time()
        if self._call(["start", "--attach", self._handle.name], quiet=False):
            return self._start_failure()
        self.announce(started_at)
        reason = self.wait_for_end(self._time_limit and self._time_limit - (time.monotonic() - began))
        if reason not in ("COMPLETED", "FAILED"):
            self._stop()
        elif reason == "FAILED":  # The client's code may be the job's, or its own.
            state = json.loads(
                self._handle.ask("container", "inspect", "--format={{json .State}}", self._handle.name) or "{}"
            )
            if not state or state["Running"]:
                return "NODE_LOST", None, started_at, "the container engine lost touch with it"
            if state["StartedAt"].startswith("0001-"):
                return self._start_failure()
            self.exit_code = state["ExitCode"]
            if not self.exit_code:
                reason = "COMPLETED"
            elif state["OOMKilled"] or os.path.exists(_OUT_OF_MEMORY_MARK):
                reason = "OUT_OF_MEMORY"
            elif "OciVersion" not in state:  # Podman has no daemon that could hear late, or be restarted.
                events = self._docker_events(started_at)
                if b"oom" in events:
                    reason = "OUT_OF_MEMORY"
                elif self.exit_code == _KILLED and (b"kill" in events or b"die" not in events):
                    return "NODE_LOST", self.exit_code, started_at, "the container engine stopped it"
        return reason, self.exit_code, started_at, shim.explain(reason, self._time_limit)

    def _docker_events(self, started_at: float) -> list[bytes]:
        """An engine that did not see the container die has been restarted since."""
        span = f"--since={started_at:.3f}", f"--until={time.time() + _LATE_NEWS_SECONDS:.3f}"
        events = self._handle.ask("events", *span, f"--filter=container={self._handle.name}", "--format={{.Action}}")
        return (events or b"").split()

    def _create(self, began: float) -> str:
        """Return how the client ended. Its error, or its warnings, go to the log."""
        creation = self._creation
        while True:
            with open(_CREATION_LOG, "w+", errors="replace") as said:
                reason = self._call(["create", f"--name={self._handle.name}", *creation], quiet=True)
                left = self._time_limit and self._time_limit - (time.monotonic() - began)
                reason = reason or self.wait_for_end(left)
                lines = said.readlines()
            # Podman has no such image, and no setting says where it is. Kubernetes and Docker assume Docker Hub.
            if reason == "FAILED" and creation is self._creation and "short-name " in "".join(lines):
                at = creation.index("--") + 1
                creation = [*creation[:at], f"docker.io/{creation[at]}", *creation[at + 1 :]]
                continue
            kept = (line for line in lines if reason != "COMPLETED" or "warn" in line.lower())
            self.log.write("".join(kept))
            return reason

    def _call(self, arguments: list[str], quiet: bool) -> str:
        """Start a client. Return "FAILED" if that is impossible."""
        self.exit_code = None
        files: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0)]
        if quiet:
            files += [(os.POSIX_SPAWN_DUP2, 0, 1), (os.POSIX_SPAWN_OPEN, 2, _CREATION_LOG, os.O_WRONLY, 0)]
        else:
            files += [(os.POSIX_SPAWN_DUP2, self.log.writer, number) for number in (1, 2)]
        try:
            self.pid = os.posix_spawn(  # In a group and not a session, which conda's Python cannot spawn.
                self._engine[0], [*self._engine, *arguments], self._client_env, file_actions=files, setpgroup=0
            )
        except OSError as error:
            self.log.say(f"cannot run {self._engine[0]}: {error.strerror}")
            return "FAILED"
        return ""

    def _stop(self) -> None:
        if self._grace:
            self._signal("TERM", self._grace)
        self._signal("KILL", _ENGINE_SECONDS)

    def _signal(self, name: str, patience: float) -> None:
        deadline, delivered = time.monotonic() + patience, False
        while self.reap() and time.monotonic() < deadline:
            # It fails until the container has started.
            delivered = delivered or self._handle.ask("kill", f"--signal={name}", self._handle.name) is not None
            self.sleep(deadline - time.monotonic() if delivered else _RETRY_SECONDS)

    def _start_failure(self) -> shim.Outcome:
        """Nothing but the engine has written to the log."""
        self.log.flush()
        with open("/proc/self/fd/2", "rb") as log:
            words = " ".join(log.read(2**16).decode(errors="replace").split())[-_LONGEST_ERROR:]
        missing = any(sign in words for sign in ("executable file not found", "no such file", "does not exist"))
        return "START_FAILED", 127 if missing else 126, 0.0, f"cannot start the container: {words}"
