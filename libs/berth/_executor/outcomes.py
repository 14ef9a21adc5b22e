"""Reads what came of a job's calls: their values, their exception, or why there is neither."""

import json
import linecache
import pickle
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from berth._client import Client
from berth._errors import BerthError, ExecutorError, NotFoundError
from berth._executor import on_node
from berth._types import EndReason, Job, JobState

OUTCOME = f"{on_node.FOLDER}/{on_node.OUTCOME}"

_LOG_LINES = 20
_LOG_CHARACTERS = 4000
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .*$(?!\n    )', re.MULTILINE)
_ENDS = {
    EndReason.OUT_OF_MEMORY: "ran out of memory; ask for more in the JobSpec",
    EndReason.TIME_LIMIT: "passed its time limit; raise the JobSpec's time_limit_seconds",
    EndReason.RESULTS_NOT_STORED: "could not store its result",
    EndReason.START_FAILED: "could not start",
}


class RemoteTraceback(Exception):  # noqa: N818  It is shown as a cause, and never raised.
    pass


class _Unpickler(pickle.Unpickler):
    classes: Sequence[type]

    def persistent_load(self, number: Any) -> type:
        return self.classes[int(number)]


def outcome(client: Client, job_id: str, state: JobState, classes: Sequence[type]) -> list[Any] | BaseException:
    """Return the values, or the exception for the caller. Only a failure to ask the mesh is raised."""
    job = None if state is JobState.SUCCEEDED else client.get(job_id)
    if job and not (job.runs and job.runs[-1].end_reason is EndReason.FAILED and job.exit_code == on_node.FAILED):
        return _no_outcome(client, job)
    with tempfile.TemporaryDirectory(prefix="berth-") as folder:
        try:
            download = client.download(job_id, OUTCOME, to=folder)
        except NotFoundError as error:
            return _no_outcome(client, job or client.get(job_id), str(error))
        if download.warnings:  # It is an earlier run's.
            return _no_outcome(client, job or client.get(job_id), download.warnings[0])
        with open(download.paths[0], "rb") as file:
            return _read(file, job_id, classes)


def _read(file: IO[bytes], job_id: str, classes: Sequence[type]) -> list[Any] | BaseException:
    head = json.loads(file.readline())
    trace = _FRAME_WITHOUT_SOURCE.sub(_with_source, head["traceback"].rstrip())
    found: list[Any] | BaseException
    if head["problem"]:
        found = ExecutorError(f"job {job_id}: {head['problem']}", head["reason"], job_id)
    else:
        unpickler = _Unpickler(file)
        unpickler.classes = classes
        try:
            found = unpickler.load()
            if trace and not isinstance(found, BaseException):
                raise TypeError(f"it turns into a {type(found).__name__}")
        except Exception as error:
            what = f"exception ({trace.splitlines()[-1]})" if trace else "result"
            message = f"job {job_id}: the call's {what} cannot be unpickled here: {on_node.describe(error)}"
            found = ExecutorError(message, "UNPICKLABLE", job_id)
    if trace:
        # The class may be a frozen dataclass.
        object.__setattr__(found, "__cause__", RemoteTraceback(f"in job {job_id}\n{trace}"))
    return found


def _with_source(frame: re.Match[str]) -> str:
    """The node has no source for a notebook's cell, or for a script that was not uploaded."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}\n    {line}" if line else frame[0]


def _no_outcome(client: Client, job: Job, detail: str = "") -> ExecutorError:
    run = job.runs[-1] if job.runs else None
    end = run.end_reason if run else None
    if job.state is JobState.CANCELLED:
        reason, what = "CANCELLED", "was cancelled" + (f" by {job.cancellation.user}" if job.cancellation else "")
    elif end in _ENDS:
        reason, what = end.name, _ENDS[end]
    else:
        status = "" if job.exit_code is None else f" with status {job.exit_code}"
        if job.exit_code is not None and 128 < job.exit_code <= 192:
            status += f", as when it is killed by signal {job.exit_code - 128}"
        reason, what = "NO_RESULT", f"gave no result: it ended{status}"
    detail = job.message or (run.message if run else "") or detail
    message, log = f"job {job.id} {what}" + (f" ({detail})" if detail else ""), b""
    if run:
        with suppress(BerthError):  # The cause matters more than the log.
            chunks = client.logs(job.id, tail=_LOG_LINES, run=run.number, skip_unreadable=True)
            log = b"".join(chunk.data for chunk in chunks)
    if text := log.decode(errors="replace").rstrip()[-_LOG_CHARACTERS:]:
        message += f"\nThe end of its log:\n{text}"
    return ExecutorError(message, reason, job.id)
