"""What the exec of a container engine or of a kubelet lacks, made up for by the image's shell.

Neither hangs a command up when its client leaves, so the shell first prints its pid, for a second exec to signal.
Both can drop output that is still on its way when a process exits, and report success. So without a terminal, the
shell marks the end of each stream with the exit code, and stays until those marks have come.
"""

import asyncio
import contextlib
import logging
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from berth_api.v1.exec_pb2 import ExecRequest, ExecResponse
from berth_connectors.exec.exec_shim import HANG_UP_SECONDS
from berth_connectors.exec.session import Exec, Session, unattended
from berth_core.errors import RefusedError, UnavailableError
from berth_runtime.tasks import Background

log = logging.getLogger(__name__)

_HANG_UP = f'kill -HUP "-$1" || kill -HUP "$1"; sleep {HANG_UP_SECONDS}; kill -KILL "-$1"'
_DISMISS = 'kill -KILL "$1"'
_NO_SHELL = re.compile(rb"/bin/sh.*(no such file|not found)", re.IGNORECASE)
_STAY_SECONDS = 3600
_PATIENCE_SECONDS = 30
_HOLD_SECONDS = 0.25
_MOST_EARLY_PIECES = 64
_CODE_DIGITS = 3
_KILLED = 128
_background = Background()


async def exec_in_container(plain_exec: Exec, session: Session) -> int:
    shell = _Shell(session)
    running = _background.start(shell.run(plain_exec))
    try:
        await asyncio.wait([running, shell.exit_code], return_when=asyncio.FIRST_COMPLETED)
        if shell.exit_code.done():
            return _as_code(shell.exit_code.result())
        code = _as_code(running.result())
    finally:
        shell.is_abandoned = True
        if not running.done() or isinstance(running.result(), Exception):
            _background.start(_see_off(plain_exec, shell, running))
    if not shell.pid.done():
        said = b"".join(each.stdout + each.stderr for each in shell.early)
        if _NO_SHELL.search(said):
            return await plain_exec(session)
        words = " ".join(said.decode(errors="replace").split())[-500:]
        raise RefusedError("EXEC_FAILED", f"its container did not run the command: {words or 'it has ended'}")
    if not session.has_terminal and code <= _KILLED:  # A signal may have killed the shell too.
        raise UnavailableError("the container's runtime lost the end of its output")
    return code


def _as_code(outcome: int | Exception) -> int:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


async def _see_off(plain_exec: Exec, shell: "_Shell", running: asyncio.Task[int | Exception]) -> None:
    signs: list[asyncio.Future[Any]] = [shell.pid, running]
    await asyncio.wait(signs, timeout=_PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    running.cancel()
    if shell.pid.done():
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await plain_exec(unattended(_DISMISS if shell.exit_code.done() else _HANG_UP, shell.pid.result()))
        except (RefusedError, UnavailableError, TimeoutError) as error:
            log.debug("could not signal a command in a container, which may have ended: %s", error)


class _Output:
    """Passes one stream on, less the mark at its end."""

    def __init__(self, mark: bytes, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._mark = mark
        self._send = send
        self._tail = b""  # It may be the start of the mark.
        self._released = 0  # How much of the tail has been sent all the same.
        self._releasing: asyncio.Task[None] | None = None
        self.outcome: int | Exception | None = None

    async def take(self, piece: bytes) -> None:
        if not piece or self.outcome is not None:
            return
        if self._releasing and self._released < len(self._tail):
            self._releasing.cancel()
        data, sent = self._tail + piece, self._released
        if found := re.search(re.escape(self._mark) + rb"([0-9]{%d})" % _CODE_DIGITS, data):
            await self._send(data[sent : found.start()])
            spoilt = UnavailableError("the connection to its container stalled, and stray bytes follow its output")
            self.outcome = spoilt if sent > found.start() else int(found[1])
            return
        at = data.rfind(self._mark[:1], -len(self._mark) - _CODE_DIGITS)
        if at < 0 or not self._mark.startswith(data[at : at + len(self._mark)]):
            at = len(data)
        self._tail, self._released = data[at:], max(sent - at, 0)
        await self._send(data[sent:at])
        self._releasing = asyncio.create_task(self._release()) if self._tail else None

    async def _release(self) -> None:
        """The client may be waiting for these very bytes before it sends more."""
        await asyncio.sleep(_HOLD_SECONDS)
        sent, self._released = self._released, len(self._tail)
        with contextlib.suppress(Exception):  # The next piece meets the same fault.
            await self._send(self._tail[sent:])


class _Shell:
    """Takes the shell's own words out of the output."""

    def __init__(self, session: Session) -> None:
        loop = asyncio.get_running_loop()
        self._session = session
        self._nonce = secrets.token_hex(8)
        self._sending = asyncio.Lock()
        mark = b"\xfe" + self._nonce.encode()
        self._stdout = _Output(mark, lambda data: self._send(ExecResponse(stdout=data)))
        self._stderr = _Output(mark, lambda data: self._send(ExecResponse(stderr=data)))
        self.pid: asyncio.Future[str] = loop.create_future()
        self.exit_code: asyncio.Future[int | Exception] = loop.create_future()  # From the marks.
        self.early: list[ExecResponse] = []  # What has come before the pid.
        self.is_abandoned = False

    async def run(self, plain_exec: Exec) -> int | Exception:
        start, greeting = self._session.start, f"echo {self._nonce} $$"
        if self._session.has_terminal:  # The size would otherwise come only after the command has started.
            size = f"rows {start.terminal.rows} cols {start.terminal.columns}"
            script = f'stty {size} 2>/dev/null; export TERM="$1"; shift; {greeting}; exec "$@"'
        else:
            mark = f'printf "\\376{self._nonce}%0{_CODE_DIGITS}d" $1'
            script = f'{greeting}; (exec "$@"); set -- $?; {mark}; {mark} >&2; exec sleep {_STAY_SECONDS}'
        term = [start.term] * self._session.has_terminal
        wrapped = self._session.running(["/bin/sh", "-c", script, "berth", *term, *start.command])
        try:
            return await plain_exec(Session(wrapped.start, self._requests(), self._take))
        except Exception as error:  # For the caller to raise, unless it has left.
            return error

    async def _requests(self) -> AsyncIterator[ExecRequest]:
        await asyncio.shield(self.pid)  # With no shell, they are for the second try.
        async for request in self._session.requests:
            yield request

    async def _take(self, response: ExecResponse) -> None:
        if self.pid.done():
            await self._pass_on(response)
            return
        self.early.append(response)
        if len(self.early) > _MOST_EARLY_PIECES:  # The streams travel apart, so its errors can be far ahead.
            oldest = next((each for each in self.early if each.stderr), self.early[0])
            self.early.remove(oldest)
            await self._pass_on(oldest)
        stdout = b"".join(each.stdout for each in self.early)
        if found := re.search(self._nonce.encode() + rb" ([0-9]+)\r*\n", stdout):
            self.pid.set_result(found[1].decode())
            await self._pass_on(ExecResponse(stdout=stdout[: found.start()] + stdout[found.end() :]))
            for each in self.early:
                await self._pass_on(ExecResponse(stderr=each.stderr))
            self.early = []

    async def _pass_on(self, response: ExecResponse) -> None:
        if self._session.has_terminal:
            await self._send(response)
            return
        await self._stdout.take(response.stdout)
        await self._stderr.take(response.stderr)
        out, errors = self._stdout.outcome, self._stderr.outcome
        if out is not None and errors is not None and not self.exit_code.done():
            self.exit_code.set_result(errors if isinstance(errors, Exception) else out)

    async def _send(self, response: ExecResponse) -> None:
        async with self._sending:
            if (response.stdout or response.stderr) and not self.is_abandoned:
                await self._session.send(response)
