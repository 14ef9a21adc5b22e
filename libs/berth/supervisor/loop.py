"""The supervisor: starts the services, restarts those that die, follows a reload, and stops them.

It has one thread, imports only the standard library, and sleeps until a child writes or a signal comes.
"""

import json
import os
import re
import selectors
import shlex
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from berth.supervisor.child import Child
from berth.supervisor.files import MeshDir, replace_text
from berth.supervisor.log_file import append_to_log
from berth.supervisor.services import STOP_GRACE_SECONDS, Service, python_command, read_services
from berth_runtime.rpc.addresses import dialable


class StartError(Exception):
    """The mesh did not come up."""


class Supervisor:
    def __init__(self, folder: MeshDir, ready_pipe: int | None) -> None:
        self._folder = folder
        self._ready_pipe = ready_pipe
        # No child inherits it, or a container engine would take it for its own.
        self._systemd = os.environ.pop("NOTIFY_SOCKET", "")
        self._stopping = False
        self._reload_wanted = False
        self._selector = selectors.DefaultSelector()
        services = read_services(folder)
        self._address = dialable(services[0].address)
        self._children = {service: self._child_for(service) for service in services}
        # The check needs gRPC, whose threads and memory the supervisor is better without.
        self._readiness = self._child("readiness", python_command("berth.supervisor.readiness", str(folder.path)))

    def run(self) -> int:
        self._catch_signals()
        try:
            self._start()
            self._keep_alive()
        except (StartError, OSError) as error:
            self._say(f"error: {error}", sys.stderr)
            return 1
        finally:
            self._stop()
        return 0

    @property
    def _services(self) -> list[Child]:
        return list(self._children.values())

    def _child_for(self, service: Service) -> Child:
        return self._child(service.name, service.command(self._folder))

    def _child(self, name: str, command: list[str]) -> Child:
        return Child(name, command, self._folder.log(name), self._selector)

    def _start(self) -> None:
        replace_text(self._folder.address, self._address + "\n")
        # No job needs the console, so it neither delays the others nor competes with their start.
        late = [child for child in self._services if child.name == "console"]
        for child in (*(each for each in self._services if each not in late), self._readiness):
            child.start()
            self._write_pids()
        while not self._stopping:
            self._sleep(None)
            for service in self._services:
                if (status := service.reap()) is not None:
                    cause = (status > 0 and service.last_error()) or f"it {_describe_exit(status)}"
                    raise StartError(f"{service.name} did not start: {cause}\nIts log is {service.log}")
            if (status := self._readiness.reap()) is not None:
                if status != 0:
                    raise StartError(f"{self._readiness.last_error()}\nThe logs are in {self._folder.logs}")
                for child in late:
                    self._restart(child)
                self._write_applied()
                self._announce()
                return

    def _announce(self) -> None:
        for line in self._readiness.lines():
            if line.startswith("warning: "):
                self._say(line, sys.stderr)
        if self._folder.path != MeshDir().path:
            self._say(f"To use this mesh: export BERTH_STATE_DIR={shlex.quote(str(self._folder.path))}", sys.stderr)
        self._say(f"ready at {self._address}", sys.stdout)
        if self._systemd:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(b"READY=1", re.sub("^@", "\0", self._systemd))
        if self._ready_pipe is not None:
            # Whoever reads the output of `berth up --detach` waits until every writer has let go of it.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())
                os.dup2(nowhere.fileno(), sys.stderr.fileno())
            with suppress(BrokenPipeError):
                os.write(self._ready_pipe, b"\n")
            os.close(self._ready_pipe)

    def _keep_alive(self) -> None:
        while not self._stopping:
            if self._reload_wanted:
                self._reload()
                continue  # It may have slept through a signal.
            for service in self._services:
                if (status := service.reap()) is not None:
                    self._restart_later(service, _describe_exit(status))
                elif service.restart_at is not None and service.restart_at <= time.monotonic():
                    self._restart(service)
            self._sleep(min((each.restart_at for each in self._services if each.restart_at), default=None))

    def _reload(self) -> None:
        self._reload_wanted = False
        try:
            wanted = read_services(self._folder)
        except (OSError, ValueError, KeyError, TypeError):
            self._say(f"warning: {self._folder.config} is damaged, so nothing was reloaded", sys.stderr)
            return
        # A changed cluster's old agent must have gone before its new one starts.
        self._end([child for service, child in self._children.items() if service not in wanted])
        kept = self._children
        self._children = {each: kept.get(each) or self._child_for(each) for each in wanted}
        for service, child in self._children.items():
            if service not in kept:
                self._restart(child)
        self._write_pids()
        self._write_applied()

    def _restart(self, service: Child) -> None:
        try:
            service.start()
        except OSError as error:
            self._restart_later(service, f"could not be started ({error})")
        else:
            self._write_pids()

    def _restart_later(self, service: Child, event: str) -> None:
        delay = service.schedule_restart()
        self._write_pids()
        self._say(f"warning: {service.name} {event}; restarting it in {delay:g} s. See {service.log}", sys.stderr)

    def _stop(self) -> None:
        self._end([*self._services, self._readiness])
        for file in (self._folder.address, self._folder.pids, self._folder.applied):
            file.unlink(missing_ok=True)

    def _end(self, children: list[Child]) -> None:
        for number, deadline in ((signal.SIGTERM, time.monotonic() + STOP_GRACE_SECONDS), (signal.SIGKILL, None)):
            for child in children:
                child.send_signal(number)
            while deadline is None or time.monotonic() < deadline:
                children = [child for child in children if child.process and child.reap() is None]
                if not children:
                    break
                self._sleep(deadline)

    def _catch_signals(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._selector.register(reader, selectors.EVENT_READ, lambda: os.read(reader, 4096))
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGUSR1, self._request_reload)
        signal.signal(signal.SIGTERM, self._request_stop)
        signal.signal(signal.SIGINT, self._request_stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
            signal.signal(signal.SIGHUP, self._request_stop)

    def _request_stop(self, *_: object) -> None:
        self._stopping = True

    def _request_reload(self, *_: object) -> None:
        self._reload_wanted = True

    def _sleep(self, until: float | None) -> None:
        for key, _ in self._selector.select(None if until is None else max(0, until - time.monotonic())):
            key.data()

    def _write_pids(self) -> None:
        self._record_processes(self._folder.pids)

    def _write_applied(self) -> None:
        self._record_processes(self._folder.applied)

    def _record_processes(self, file: Path) -> None:
        pids = {service.name: service.process.pid for service in self._services if service.process}
        with suppress(OSError):  # A full disk is no reason to stop restarting services.
            replace_text(file, json.dumps({"supervisor": os.getpid(), **pids}) + "\n")

    def _say(self, message: str, stream: TextIO) -> None:
        line = message.encode(errors="replace") + b"\n"
        append_to_log(self._folder.log("supervisor"), time.strftime("%Y-%m-%dT%H:%M:%S%z ").encode() + line)
        with suppress(OSError):  # The reader may have gone.
            os.write(stream.fileno(), line)


def _describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
