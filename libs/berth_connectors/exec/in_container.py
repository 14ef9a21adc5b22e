"""What the exec of a container engine or of a kubelet lacks, made up for by the image's shell.

Neither hangs a command up when its client leaves, so the shell first prints its pid, for a second exec to signal.
A kubelet may also lose the end of the output and still report success, so the shell can mark that end.
"""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator

from berth_api.v1.exec_pb2 import ExecRequest, ExecResponse
from berth_connectors.exec.keeper import HANG_UP_SECONDS
from berth_connectors.exec.session import Exec, Session, unattended
from berth_core.errors import RefusedError, UnavailableError
from berth_runtime.tasks import Background

log = logging.getLogger(__name__)

_HANG_UP = f'kill -HUP "-$1" || kill -HUP "$1"; sleep {HANG_UP_SECONDS}; kill -KILL "-$1"'
_NO_SHELL = re.compile(rb"/bin/sh.*(no such file|not found)", re.IGNORECASE)
_PATIENCE_SECONDS = 30
_HOLD_SECONDS = 0.25
_MOST_HELD_PIECES = 64
_KILLED = 128
_running = Background()


async def exec_in_container(plain_exec: Exec, session: Session, *, may_lose_output: bool = False) -> int:
    shell = _Shell(session, marks_end=may_lose_output and not session.has_terminal)
    running = _running.start(shell.run(plain_exec))
    try:
        outcome = await asyncio.shield(running)
    except asyncio.CancelledError:
        shell.is_abandoned = True
        _running.start(_hang_up(plain_exec, shell, running))
        raise
    if isinstance(outcome, Exception):
        _running.start(_hang_up(plain_exec, shell, running))
        raise outcome
    if not shell.pid.done():
        said = b"".join(each.stdout + each.stderr for each in shell.early)
        if _NO_SHELL.search(said):
            return await plain_exec(session)
        words = " ".join(said.decode(errors="replace").split())[-500:]
        raise RefusedError("EXEC_FAILED", f"its container did not run the command: {words or 'it has ended'}")
    if shell.end_mark and outcome <= _KILLED:  # A signal may have killed the shell too.
        raise UnavailableError(f"the command exited with {outcome}, but the cluster lost the end of its output")
    return int(outcome)


async def _hang_up(plain_exec: Exec, shell: "_Shell", running: asyncio.Task[int | Exception]) -> None:
    await asyncio.wait([shell.pid, running], timeout=_PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    if shell.pid.done():
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await plain_exec(unattended(_HANG_UP, shell.pid.result()))
        except (RefusedError, UnavailableError, TimeoutError) as error:
            log.info("a command whose client has left was not hung up: %s", error)


class _Shell:
    """Takes the shell's own words out of the output."""

    def __init__(self, session: Session, *, marks_end: bool) -> None:
        self._session = session
        self._nonce = secrets.token_hex(8)
        self._tail = b""  # It may be the start of the end mark.
        self._sending = asyncio.Lock()
        self._releasing: asyncio.Task[None] | None = None
        self.pid: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.early: list[ExecResponse] = []  # What has come before the pid.
        self.end_mark = b"\xfe" + self._nonce.encode() if marks_end else b""  # Until it has come.
        self.is_abandoned = False

    async def run(self, plain_exec: Exec) -> int | Exception:
        start, script = self._session.start, f"echo {self._nonce} $$; "
        if self._session.has_terminal:  # The size would otherwise come only after the command has started.
            size = f"rows {start.terminal.rows} cols {start.terminal.columns}"
            script = f'stty {size} 2>/dev/null; export TERM="$1"; {script}'
        run = f'(exec "$@"); set -- $?; printf "\\376{self._nonce}"; exit $1' if self.end_mark else 'exec "$@"'
        command = ["/bin/sh", "-c", f"{script}shift; {run}", "berth", start.term or "-", *start.command]
        try:
            code = await plain_exec(Session(self._session.running(command).start, self._requests(), self._take))
            await self._send(ExecResponse(stdout=self._take_tail()))
        except Exception as error:  # For the caller to raise, unless it has left.
            return error
        finally:
            if self._releasing:
                self._releasing.cancel()
        return code

    async def _requests(self) -> AsyncIterator[ExecRequest]:
        await asyncio.shield(self.pid)  # With no shell, they are for the second try.
        async for request in self._session.requests:
            yield request

    async def _take(self, response: ExecResponse) -> None:
        if self.pid.done():
            await self._pass_on(response)
            return
        self.early = [*self.early[-_MOST_HELD_PIECES:], response]
        stdout = b"".join(each.stdout for each in self.early)
        if found := re.search(self._nonce.encode() + rb" ([0-9]+)\r*\n", stdout):
            self.pid.set_result(found[1].decode())
            await self._pass_on(ExecResponse(stdout=stdout[: found.start()] + stdout[found.end() :]))
            for each in self.early:
                await self._pass_on(ExecResponse(stderr=each.stderr))
            self.early = []

    async def _pass_on(self, response: ExecResponse) -> None:
        if not (self.end_mark and response.stdout):
            await self._send(response)
            return
        if self._tail and self._releasing:
            self._releasing.cancel()
        data = self._take_tail() + response.stdout
        if self.end_mark in data:
            data, self.end_mark = data.replace(self.end_mark, b""), b""
        at = data.rfind(self.end_mark[:1]) if self.end_mark else -1
        held = data[at:] if at >= 0 and self.end_mark.startswith(data[at:]) else b""
        await self._send(ExecResponse(stdout=data[: len(data) - len(held)]))
        if held:
            self._tail, self._releasing = held, asyncio.create_task(self._release())

    async def _release(self) -> None:
        """The client may be waiting for these very bytes before it sends more."""
        await asyncio.sleep(_HOLD_SECONDS)
        with contextlib.suppress(Exception):  # The next piece meets the same fault.
            await self._send(ExecResponse(stdout=self._take_tail()))

    def _take_tail(self) -> bytes:
        tail, self._tail = self._tail, b""
        return tail

    async def _send(self, response: ExecResponse) -> None:
        async with self._sending:
            if (response.stdout or response.stderr) and not self.is_abandoned:
                await self._session.send(response)
