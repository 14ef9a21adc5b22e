"""`berth exec`, and the part of `berth run -it` that waits for the job and takes over its command."""

import signal
import sys
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.options import JobId, Reason, StateDir, Stdin, Tty, connect

if TYPE_CHECKING:
    from berth import Client
    from berth.cli.jobs.run_notices import RunNotices


def exec_in_job(
    job_id: JobId,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="No shell reads it.")],
    stdin: Stdin = False,
    tty: Tty = False,
    reason: Reason = "",
    state_dir: StateDir = None,
) -> None:
    """Run a command inside a running job, and exit with its status. For a shell: berth exec ID -it -- bash"""
    from berth._messages import build
    from berth.cli.jobs.terminal import converse
    from berth_api.v1.exec_pb2 import ExecStart

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):  # So that the terminal is restored.
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    with connect(state_dir) as client:
        raise typer.Exit(
            converse(client, build(ExecStart, id=job_id, command=command, stdin=stdin, reason=reason), tty)
        )


def attach(client: "Client", job_id: str, notices: "RunNotices", *, stdin: bool, tty: bool) -> None:
    """Return when the job's command has ended, or will never begin. The job itself then says how."""
    from berth import BerthError, JobState, UnavailableError
    from berth.cli.jobs.terminal import converse
    from berth_api.v1.exec_pb2 import ExecStart

    with closing(client.watch(ids=[job_id])) as events:
        if next(each.state for each in events if each.state.is_final or each.state is JobState.RUNNING).is_final:
            return
    notices.note_place(client.get(job_id))
    try:
        converse(client, ExecStart(id=job_id, attach=True, stdin=stdin), tty)
    except UnavailableError as error:
        raise BerthError(f"{error}\nJob {job_id} is stopped, since it has no client.", error.reason) from None
    except BerthError as error:
        if error.reason != "NOT_RUNNING":
            with suppress(BerthError):
                client.cancel(job_id, reason=f"its client could not reach it ({error.reason})")
            raise
