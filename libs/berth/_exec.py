"""What both clients do to run a command inside a job."""

import io
import os
import time
from collections.abc import Iterator, Sequence
from typing import IO

from berth._errors import BerthError, WaitTimeoutError
from berth._messages import build, wrong_type
from berth._types import ExecResult, Id, Text
from berth_api.v1.exec_pb2 import ExecRequest, ExecResponse, ExecStart

PIECE_BYTES = 2**16


class Execution:
    def __init__(
        self,
        job_id: Id,
        command: Sequence[Text],
        input: bytes | None,
        stdout: IO[bytes] | None,
        stderr: IO[bytes] | None,
        timeout: float | None,
        reason: str,
    ) -> None:
        if isinstance(command, str | bytes | os.PathLike):
            raise TypeError('command is a list of words, as no shell reads it: try ["sh", "-c", COMMAND]')
        if not isinstance(input, bytes | None):
            raise wrong_type("input", "bytes", input)
        start = build(ExecStart, id=job_id, command=list(command), stdin=input is not None, reason=reason)
        self.first = ExecRequest(start=start)
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self._input = input
        self._captured = io.BytesIO(), io.BytesIO()
        self._stdout, self._stderr = stdout or self._captured[0], stderr or self._captured[1]
        self._exit_code: int | None = None

    def rest(self) -> Iterator[ExecRequest]:
        if self._input is not None:
            for start in range(0, len(self._input), PIECE_BYTES):
                yield ExecRequest(stdin=self._input[start : start + PIECE_BYTES])
            yield ExecRequest(close_stdin=True)

    def take(self, response: ExecResponse) -> None:
        if response.HasField("exit_code"):
            self._exit_code = response.exit_code
        for stream, data in ((self._stdout, response.stdout), (self._stderr, response.stderr)):
            if data:
                stream.write(data)
                stream.flush()

    def result(self) -> ExecResult:
        if self._exit_code is None:
            raise BerthError("the call ended before the command did", "EXEC_FAILED")
        return ExecResult(self._exit_code, *(each.getvalue() for each in self._captured))

    def explain(self, error: BerthError) -> BerthError:
        if error.reason != "DEADLINE_EXCEEDED":
            return error
        return WaitTimeoutError("the command had not ended in time, and was hung up", "TIMED_OUT")
