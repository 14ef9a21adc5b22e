"""Carries a session's input and output through the pipes or the terminal of a process on this machine."""

import asyncio
import contextlib
import os
import termios
import time
import tty

from berth_api.v1.exec_pb2 import ExecResponse, TerminalSize
from berth_connectors.exec.session import Session
from berth_runtime.tasks import wait_for_event

_PIECE_BYTES = 2**16
_END_OF_FILE = b"\x04"
# What the command has left running may keep its output open, and write on for ever.
_LINGER_SECONDS = 0.1
_LARGEST_PIPE_BYTES = 2**20


class Streams:
    """`raw` is for an engine's client, whose command has a terminal of its own."""

    def __init__(self, session: Session, *, raw: bool) -> None:
        self._session = session
        self._open: set[int] = set()
        try:
            if session.has_terminal:
                self._input, far_end = self._own(os.openpty())
                self._outputs, self.far_ends = {self._input: "stdout"}, (far_end, far_end, far_end)
                self._resize(session.start.terminal)
                if raw:
                    tty.setraw(far_end)
            else:
                (stdin, self._input), (output, stdout), (errors, stderr) = (self._own(os.pipe()) for _ in range(3))
                self._outputs, self.far_ends = {output: "stdout", errors: "stderr"}, (stdin, stdout, stderr)
        except OSError:
            self.close()
            raise
        for descriptor in (self._input, *self._outputs):
            os.set_blocking(descriptor, False)

    def close(self) -> None:
        self._close(*self._open)

    async def carry(self, exited: asyncio.Future[int]) -> None:
        """For once a process has the far ends. Return when it has exited and all that it wrote is sent."""
        self._close(*self.far_ends)
        feeding = asyncio.create_task(self._feed())
        try:
            await self._send_output(exited)
        finally:
            feeding.cancel()
            await asyncio.gather(feeding, return_exceptions=True)

    async def _feed(self) -> None:
        has_terminal = self._session.has_terminal
        if not (has_terminal or self._session.start.stdin):
            self._close(self._input)
        async for request in self._session.requests:
            if request.HasField("resize") and has_terminal:
                self._resize(request.resize)
            elif request.close_stdin and not has_terminal:
                self._close(self._input)
            elif self._input in self._open:
                with contextlib.suppress(OSError):  # The command need not read it all.
                    await self._write(_END_OF_FILE if request.close_stdin else request.stdin)

    async def _write(self, data: bytes) -> None:
        loop, writable = asyncio.get_running_loop(), asyncio.Event()
        while data:
            try:
                data = data[os.write(self._input, data) :]
            except BlockingIOError:
                loop.add_writer(self._input, writable.set)
                try:
                    await writable.wait()
                finally:
                    loop.remove_writer(self._input)
                    writable.clear()

    async def _send_output(self, exited: asyncio.Future[int]) -> None:
        news, deadline = asyncio.Event(), None
        exited.add_done_callback(lambda _: news.set())
        allowances = dict.fromkeys(self._outputs, _LARGEST_PIPE_BYTES)  # From the exit on.
        while allowances:
            if deadline is None and exited.done():
                deadline = time.monotonic() + _LINGER_SECONDS
            is_quiet = True
            for descriptor in list(allowances):
                if (piece := _read(descriptor)) is None:
                    continue
                is_quiet = False
                allowances[descriptor] -= len(piece) if deadline else 0
                if not piece or allowances[descriptor] <= 0:
                    del allowances[descriptor]
                if piece:
                    is_error = self._outputs[descriptor] == "stderr"
                    await self._session.send(ExecResponse(stderr=piece) if is_error else ExecResponse(stdout=piece))
            if not is_quiet:
                await asyncio.sleep(0)
            elif deadline and time.monotonic() >= deadline:
                return
            else:
                await _until_readable(list(allowances), news, deadline and deadline - time.monotonic())
        await asyncio.shield(exited)

    def _resize(self, size: TerminalSize) -> None:
        termios.tcsetwinsize(self._input, (size.rows, size.columns))

    def _own(self, ends: tuple[int, int]) -> tuple[int, int]:
        self._open.update(ends)
        return ends

    def _close(self, *descriptors: int) -> None:
        for descriptor in self._open.intersection(descriptors):
            self._open.remove(descriptor)
            os.close(descriptor)


def _read(descriptor: int) -> bytes | None:
    try:
        return os.read(descriptor, _PIECE_BYTES)
    except BlockingIOError:
        return None
    except OSError:  # That is how a terminal ends.
        return b""


async def _until_readable(descriptors: list[int], news: asyncio.Event, seconds: float | None) -> None:
    loop = asyncio.get_running_loop()
    for descriptor in descriptors:
        loop.add_reader(descriptor, news.set)
    try:
        await wait_for_event(news, seconds)
    finally:
        for descriptor in descriptors:
            loop.remove_reader(descriptor)
