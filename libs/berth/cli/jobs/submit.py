"""`berth submit` and `wait`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from berth._errors import SubmitUnknownError, UnavailableError, WaitTimeoutError
from berth.cli.exit_status import ExitStatus
from berth.cli.jobs.views.jobs import describe_end, print_jobs
from berth.cli.options import JobIds, Output, RequestId, StateDir, Timeout, connect
from berth.cli.output import print_json, print_json_array, tell

if TYPE_CHECKING:
    from berth import Client, Job

_MAX_FAILURES_NAMED = 10


def submit(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help='Job files, or "-" for standard input.')],
    request_id: RequestId = None,
    wait: Annotated[bool, typer.Option("--wait", help='Then wait, and exit as "berth wait" does.')] = False,
    timeout: Timeout = None,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Submit job files, all or none, and print the ids."""
    from berth import Manifest
    from berth._requests import Uploads, new_request_id, submit_files

    if timeout is not None and not wait:
        raise typer.BadParameter("it limits --wait, which is not given", param_hint="--timeout")
    sources = [Manifest(sys.stdin.buffer.read(), "standard input") if file == "-" else file for file in files]
    request_id = request_id or new_request_id()
    uploads = Uploads()
    request = submit_files(sources, request_id, uploads)
    with connect(state_dir) as client:
        if uploads:
            from berth.cli.files.transfers import upload

            uploads.fill(lambda folder: upload(client, folder).digest)
        try:
            with advice_on_repeating():
                submission = client._submit(request, Uploads(), None)
        except KeyboardInterrupt:
            tell(f"The jobs may or may not have been submitted. To be sure, repeat with --request-id {request_id}")
            raise
        for warning in submission.warnings:
            tell(f"warning: {warning}")
        if output == "json":
            print_json(submission)
        else:
            print("\n".join(submission.ids), flush=True)
        if wait:
            _exit_by_outcome(_wait_for(client, submission.ids, timeout))


def wait(ids: JobIds, timeout: Timeout = None, output: Output = "table", state_dir: StateDir = None) -> None:
    """Wait until jobs or groups have ended.

    Exits with 0 if all succeeded, 3 if any failed, 4 if none failed but some were cancelled, 124 after --timeout,
    and 1 if Berth could not find out.
    """
    with connect(state_dir) as client:
        jobs = _wait_for(client, list(dict.fromkeys(ids)), timeout)
    if output == "json":
        print_json_array(jobs)
    else:
        print_jobs(jobs)
    _exit_by_outcome(jobs)


@contextmanager
def advice_on_repeating() -> Iterator[None]:
    try:
        yield
    except SubmitUnknownError as error:
        raise UnavailableError(f"{error}\nAdd --request-id {error.request_id} to the same command.") from None


def _wait_for(client: "Client", ids: Sequence[str], timeout: float | None) -> Sequence["Job"]:
    from berth.cli.jobs.views.progress import progress_bar

    try:
        with progress_bar(client, ids) as note_end:
            return client.wait_many(ids, timeout=timeout, on_end=note_end)
    except WaitTimeoutError as error:
        tell(f"error: {error}. Nothing was cancelled.")
        raise typer.Exit(ExitStatus.TIMED_OUT) from None


def _exit_by_outcome(jobs: Sequence["Job"]) -> None:
    failed = [job for job in jobs if job.state == "failed"]
    unsuccessful = failed + [job for job in jobs if job.state == "cancelled"]
    for job in unsuccessful[:_MAX_FAILURES_NAMED]:
        tell(describe_end(job))
    if len(unsuccessful) > _MAX_FAILURES_NAMED:
        tell(f"and {len(unsuccessful) - _MAX_FAILURES_NAMED:,} more did not succeed")
    if unsuccessful:
        raise typer.Exit(ExitStatus.JOB_FAILED if failed else ExitStatus.JOB_CANCELLED)
