"""Runs a command in a container of a pod, over the API server's WebSocket protocol."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from urllib.parse import quote, urlencode

import aiohttp
import msgspec

from berth_connectors.kubernetes.client.api import Api, DeniedError
from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.client.rights import EXEC_REMEDY, missing_exec_right
from berth_core.errors import UnavailableError

STDIN, STDOUT, STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_V5, _V4 = "v5.channel.k8s.io", "v4.channel.k8s.io"
_MESSAGE_BYTES = 2**16
_BROKEN = "the connection to the pod broke"


class NotRunError(UnavailableError):
    """The container's runtime could not run the command, and says why."""


class _Cause(msgspec.Struct):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class _Status(msgspec.Struct):
    status: str = ""
    message: str = ""
    details: _Details | None = None


class Exec:
    """One task may write while another reads. Output that nobody reads holds the command up."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self.can_close_stdin = socket.protocol == _V5  # From Kubernetes 1.30.
        self.exit_code: int | None = None  # Set once `output` has ended.

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), _MESSAGE_BYTES):
            await self._send(STDIN, data[start : start + _MESSAGE_BYTES])

    async def close_stdin(self) -> None:
        """Does nothing unless `can_close_stdin`."""
        if self.can_close_stdin:
            await self._send(_CLOSE, bytes([STDIN]))

    async def resize(self, columns: int, rows: int) -> None:
        await self._send(_RESIZE, msgspec.json.encode({"Width": columns, "Height": rows}))

    async def output(self) -> AsyncIterator[tuple[int, bytes]]:
        """Yield STDOUT or STDERR with each piece, until the command ends. The end of its output can be missing."""
        status = b""
        async for message in self._socket:
            if message.type is not aiohttp.WSMsgType.BINARY or len(message.data) < 2:
                continue
            if message.data[0] == _STATUS:
                status += message.data[1:]
            elif message.data[0] in (STDOUT, STDERR):
                yield message.data[0], message.data[1:]
        self.exit_code = _exit_code(status)

    async def _send(self, channel: int, data: bytes) -> None:
        try:
            await self._socket.send_bytes(bytes([channel]) + data)
        except (aiohttp.ClientError, OSError):
            raise UnavailableError(_BROKEN) from None


@contextlib.asynccontextmanager
async def exec_in(
    api: Api, pod: Pod, container: str, command: Sequence[str], *, stdin: bool = False, tty: bool = False
) -> AsyncIterator[Exec]:
    """Raises DeniedError, naming the right, if the agent lacks it. Leaving early does not end the command."""
    streams = {"stdin": stdin, "stdout": True, "stderr": not tty, "tty": tty}
    query = [("container", container), *(("command", word) for word in command)]
    query += [(name, "true") for name, wanted in streams.items() if wanted]
    path = f"{pod.path}/exec?{urlencode(query, quote_via=quote)}"
    async with contextlib.AsyncExitStack() as stack:
        try:
            socket = await stack.enter_async_context(api.websocket(path, (_V5, _V4)))
        except DeniedError:
            if problem := await missing_exec_right(api, pod.metadata.namespace):
                raise DeniedError(f"{problem}. {EXEC_REMEDY}") from None
            raise
        yield Exec(socket)


def _exit_code(final_status: bytes) -> int:
    try:
        status = msgspec.json.decode(final_status, type=_Status)
    except msgspec.DecodeError:
        raise UnavailableError(_BROKEN) from None
    if status.status == "Success":
        return 0
    for cause in status.details.causes if status.details else ():
        if cause.reason == "ExitCode" and cause.message.isdecimal():
            return int(cause.message)
    raise NotRunError(status.message)
