"""Attends a job as a shell attends a command: shows its output, passes on Ctrl-C and returns its status."""

import math
import signal
import threading
import time
from collections.abc import Callable

from berth import BerthError, Client, EndReason, Job, JobState, UnavailableError
from berth.cli.exit_status import ExitStatus
from berth.cli.jobs.run_notices import RunNotices
from berth.cli.jobs.views.jobs import describe_end
from berth.cli.jobs.views.log_writer import LogWriter
from berth.cli.output import tell

# A wrapper such as timeout(1) signals its child and then the whole group. That is one request, not two.
_ECHO_SECONDS = 0.25


def run_in_foreground(
    client: Client, submit: Callable[[], str], has_upload: bool = False, *, stdin: bool = False, tty: bool = False
) -> int:
    """`submit` must return the same job each time it is called."""
    _interrupt_on_signals()
    if (stdin or tty) and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGINT))
    attendant = _Attendant(client, submit, has_upload)
    try:
        try:
            return _exit_status(attendant.attend(stdin, tty))
        except KeyboardInterrupt:
            attendant.interrupt()
            return ExitStatus.INTERRUPTED
        except BrokenPipeError:
            # In a pipeline such as `berth run -- yes | head`, the command is meant to end with its reader.
            client.cancel(attendant.job_id, reason="the reader of its output went away")
            raise
    except UnavailableError as error:
        if not attendant.job_id:
            raise
        advice = f'Job {attendant.job_id} may still be running; "berth logs --follow {attendant.job_id}" shows it.'
        raise BerthError(f"{error}\n{advice}", error.reason) from None


def _interrupt_on_signals() -> None:
    latest = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal latest
        if time.monotonic() - latest > _ECHO_SECONDS:
            latest = time.monotonic()
            threading.excepthook = lambda _: None  # gRPC's thread can trip over the read that this cuts short.
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)


class _Attendant:
    def __init__(self, client: Client, submit: Callable[[], str], has_upload: bool) -> None:
        self.job_id = ""
        self._has_upload = has_upload
        self._client = client
        self._submit = submit
        self._cursor = ""
        self._run = 0
        self._writer = LogWriter()

    def attend(self, stdin: bool, tty: bool) -> Job:
        self.job_id = self._submit()
        with RunNotices(self._client, self.job_id, self._has_upload) as notices:
            if stdin or tty:
                from berth.cli.jobs.exec import attach

                attach(self._client, self.job_id, notices, stdin=stdin, tty=tty)
            job = self._follow()
            notices.note_place((job.group and job.group.first_failure) or job)
        return job

    def interrupt(self) -> None:
        is_asked = False
        try:
            tell("berth: cancelling the job; press Ctrl-C again to leave without waiting")
            # A submit that was cut short may have stored the job, and repeating it is the way to learn its id.
            self.job_id = self.job_id or self._submit()
            self._client.cancel(self.job_id, reason="berth run was interrupted")
            is_asked = True
            tell(f"berth: {describe_end(self._follow())}")
        except KeyboardInterrupt:
            if is_asked:
                tell(f'berth: job {self.job_id} is still stopping; "berth wait {self.job_id}" tells when it has')
            else:
                tell('berth: the job may not have been cancelled; look for it with "berth list"')

    def _follow(self) -> Job:
        for chunk in self._client.logs(self.job_id, follow=True, cursor=self._cursor):
            if chunk.index is None and self._run not in (0, chunk.run):
                tell(f"berth: job {self.job_id} was started again, as run {chunk.run}")
            self._cursor, self._run = chunk.cursor, chunk.run
            self._writer.write(chunk)
        self._writer.finish()
        return self._client.wait(self.job_id)


def _exit_status(job: Job) -> int:
    if job.state is JobState.SUCCEEDED:
        return ExitStatus.OK
    # A command that fails by itself has said all there is to say.
    by_itself = job.state is JobState.FAILED and job.runs and job.runs[-1].end_reason is EndReason.FAILED
    if not by_itself or not 0 < (job.exit_code or 0) <= 128:
        tell(f"berth: {describe_end(job)}")
    if job.exit_code and 0 < job.exit_code < 256:
        return job.exit_code
    return ExitStatus.JOB_CANCELLED if job.state is JobState.CANCELLED else ExitStatus.JOB_FAILED
