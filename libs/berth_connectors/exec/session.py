"""One command that a user runs inside a job, as each hop on its way sees it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from berth_api.v1.exec_pb2 import ExecRequest, ExecResponse, ExecStart
from berth_core.errors import RefusedError

NOT_RUNNING = "NOT_RUNNING"


async def _no_requests() -> AsyncIterator[ExecRequest]:
    return
    yield


async def _discard(response: ExecResponse) -> None:
    pass


class Session(NamedTuple):
    start: ExecStart
    requests: AsyncIterator[ExecRequest]  # Those after the start.
    send: Callable[[ExecResponse], Awaitable[None]]  # Takes one piece of output at a time, and waits for a slow client.

    @property
    def has_terminal(self) -> bool:
        return self.start.HasField("terminal")

    def running(self, command: Sequence[str]) -> "Session":
        start = ExecStart()
        start.CopyFrom(self.start)
        start.command[:] = command
        return self._replace(start=start)

    async def say(self, message: str) -> None:
        """Add a line of Berth's own to the output."""
        line = f"berth: {message}".encode()
        await self.send(ExecResponse(stdout=line + b"\r\n") if self.has_terminal else ExecResponse(stderr=line + b"\n"))


# Runs a session's command and returns its exit code, once all its output is sent. To cancel it is to hang up.
Exec = Callable[[Session], Coroutine[Any, Any, int]]


def unattended(script: str, *arguments: str) -> Session:
    """Return a session for a shell script of Berth's own."""
    return Session(ExecStart(command=["/bin/sh", "-c", script, "berth", *arguments]), _no_requests(), _discard)


def not_running() -> RefusedError:
    return RefusedError(NOT_RUNNING, 'its command is not running. "berth get" shows its state.')
