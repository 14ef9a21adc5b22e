"""Joins this process's standard streams, and its terminal, to a command inside a job."""

import os
import select
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress

from berth import BerthError, Client
from berth._exec import PIECE_BYTES
from berth.cli.output import tell
from berth_api.v1.exec_pb2 import ExecRequest, ExecStart, TerminalSize

_RESIZED, _OVER = b"r", b"o"


def converse(client: Client, start: ExecStart, wants_terminal: bool) -> int:
    """Return the command's exit code."""
    if wants_terminal and start.stdin and not os.isatty(0):
        tell("berth: standard input is not a terminal, so the command gets none")
        wants_terminal = False
    # Never closed, since gRPC's thread may read it for as long as the process lives.
    news, notifier = os.pipe()
    with ExitStack() as stack:
        stack.callback(os.write, notifier, _OVER)
        if wants_terminal:
            signal.signal(signal.SIGWINCH, lambda *_: os.write(notifier, _RESIZED))
            stack.callback(signal.signal, signal.SIGWINCH, signal.SIG_DFL)
            start.terminal.CopyFrom(_size())
            start.term = os.environ.get("TERM", "").encode("ascii", "ignore").decode()
            if start.stdin:
                stack.callback(_restore, termios.tcgetattr(0))
                tty.setraw(0, termios.TCSADRAIN)  # Keeps what has been typed ahead.
        responses = client._transport.converse("Exec", ExecRequest(start=start), _requests(news, start.stdin))
        for response in stack.enter_context(closing(responses)):
            if response.HasField("exit_code"):
                return int(response.exit_code)
            _write(2 if response.stderr else 1, response.stderr or response.stdout)
    raise BerthError("the call ended before the command did", "EXEC_FAILED")


def _requests(news: int, has_input: bool) -> Iterator[ExecRequest]:
    while True:
        if news in select.select([news, *[0] * has_input], [], [])[0]:
            if _OVER in os.read(news, 4096):
                return
            yield ExecRequest(resize=_size())
            continue
        try:
            data = os.read(0, PIECE_BYTES)
        except BlockingIOError:
            continue
        except OSError:
            data = b""
        has_input = bool(data)
        yield ExecRequest(stdin=data) if data else ExecRequest(close_stdin=True)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another program has left it that way.
            select.select([], [descriptor], [])


def _size() -> TerminalSize:
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return TerminalSize(columns=size.columns, rows=size.lines)
    return TerminalSize(columns=80, rows=24)


def _restore(modes: list[object]) -> None:
    with suppress(termios.error):  # The terminal may be gone.
        termios.tcsetattr(0, termios.TCSADRAIN, modes)  # type: ignore[arg-type]
