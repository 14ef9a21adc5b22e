"""Runs commands inside one run of the process runner: beside its processes, or through its container's engine."""

import asyncio
import contextlib
import marshal
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from berth_connectors.exec import exec_shim
from berth_connectors.exec.in_container import exec_in_container
from berth_connectors.exec.session import Session, not_running
from berth_connectors.exec.streams import Streams
from berth_connectors.local.cgroups import cgroup_for_shims
from berth_connectors.local.container_shim import Handle
from berth_connectors.local.engines import Container
from berth_connectors.local.run_folder import Command, RunFolder
from berth_core.errors import UnavailableError

_PROGRAM = """import sys; sys.path.append(sys.argv[1])
from berth_connectors.exec.exec_shim import main; main(*sys.argv[2:])"""
_LIBRARIES = Path(__file__).parents[2]
_LOOK_AGAIN_SECONDS = 0.2
# Docker cannot be told to have none, and its own would take Ctrl-P from the shell.
_DETACH_KEYS = "ctrl-^,ctrl-],ctrl-^,ctrl-],ctrl-^,ctrl-]"


class RunExecs:
    def __init__(self, folder: RunFolder, command: Command, metered: set[int]) -> None:
        self._metered = metered
        self._folder = folder
        self._command = command
        self._exec_shims: dict[socket.socket, asyncio.Task[None]] = {}
        self._has_ended = False
        self._container_is_up = False

    async def exec(self, session: Session) -> int:
        if container := self._command.container:
            await self._wait_for(container)
            return await exec_in_container(lambda each: self._through_engine(container, each), session)
        env, workdir, account, cgroups = self._folder.surroundings(self._command)
        if session.has_terminal:
            env[b"TERM"] = session.start.term.encode()
        cgroups = [*filter(None, [cgroup_for_shims()]), *cgroups]
        argv = [word.encode() for word in session.start.command]
        return await self._run(session, False, argv, env, workdir, account, cgroups)

    async def end(self) -> None:
        """Return when nothing of any command is alive."""
        self._has_ended = True
        for channel in self._exec_shims:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_WR)
        if self._exec_shims:
            await asyncio.wait(self._exec_shims.values())

    async def _wait_for(self, container: Container) -> None:
        """A run counts as running from when its engine is told to start it."""
        handle = Handle(self._folder.uid, container.engine, container.engine_env)
        while not (self._container_is_up or self._has_ended):
            state = await asyncio.to_thread(
                handle.ask, "container", "inspect", "--format={{.State.Running}}", handle.name
            )
            self._container_is_up = state == b"true\n"
            await asyncio.sleep(0 if self._container_is_up else _LOOK_AGAIN_SECONDS)

    async def _through_engine(self, container: Container, session: Session) -> int:
        options = [f"--detach-keys={_DETACH_KEYS}", *["--interactive"] * session.start.stdin]
        if session.has_terminal:
            options += ["--tty", f"--env=TERM={session.start.term}"]
        name = Handle(self._folder.uid, container.engine, container.engine_env).name
        argv = [word.encode() for word in (*container.engine, "exec", *options, name, *session.start.command)]
        env = {os.fsencode(name): os.fsencode(value) for name, value in container.engine_env.items()}
        return await self._run(session, True, argv, env, b"/", None, [])

    async def _run(self, session: Session, is_engine: bool, *order: Any) -> int:
        if self._has_ended:
            raise not_running()
        loop = asyncio.get_running_loop()
        exited: asyncio.Future[int] = loop.create_future()
        with contextlib.ExitStack() as stack:
            try:
                streams = stack.enter_context(contextlib.closing(Streams(session, raw=is_engine)))
                channel, process = _start_exec_shim(streams)
            except OSError as error:
                raise UnavailableError(f"its node cannot start a process: {error.strerror}") from None
            if not is_engine:
                self._metered.add(process.pid)
            self._exec_shims[channel] = loop.create_task(self._hear(channel, process, (is_engine, *order), exited))
            try:
                await streams.carry(exited)
            finally:
                if not exited.done():
                    exited.cancel()
        return exited.result()

    async def _hear(
        self, channel: socket.socket, process: subprocess.Popen[bytes], order: Any, exited: asyncio.Future[int]
    ) -> None:
        """Lasts as long as the exec shim, which stays for whatever the command has left running."""
        loop, encoded = asyncio.get_running_loop(), marshal.dumps(order)

        def hang_up(_: object) -> None:
            if exited.cancelled():
                with contextlib.suppress(OSError):
                    channel.send(b"h")

        with channel, contextlib.suppress(OSError):
            await loop.sock_sendall(channel, len(encoded).to_bytes(exec_shim.LENGTH_BYTES) + encoded)
            exited.add_done_callback(hang_up)
            while code := await loop.sock_recv(channel, 1):
                if not exited.done():
                    exited.set_result(code[0])
        self._metered.discard(process.pid)
        own_code = await asyncio.to_thread(process.wait)
        del self._exec_shims[channel]
        if not exited.done():
            exited.set_result(128 - own_code if own_code < 0 else 126)


def _start_exec_shim(streams: Streams) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    channel, far_end = socket.socketpair()
    stdin, stdout, stderr = streams.far_ends
    with far_end, contextlib.ExitStack() as closing:
        closing.enter_context(channel)
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, _LIBRARIES, exec_shim.PROTOCOL, str(far_end.fileno())],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[far_end.fileno()],
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            start_new_session=True,
        )
        closing.pop_all()
    channel.setblocking(False)
    return channel, process
