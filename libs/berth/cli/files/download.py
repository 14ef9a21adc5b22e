"""`berth download`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from berth._errors import InvalidRequestError
from berth.cli.exit_status import ExitStatus
from berth.cli.jobs.views.groups import describe_indexes
from berth.cli.options import JobId, Output, StateDir, connect
from berth.cli.output import harmless, print_json, tell
from berth_core.error_text import counted

_MOST_NAMED = 20


def download(
    job_id: JobId,
    globs: Annotated[
        list[str] | None, typer.Argument(metavar="GLOB", help="Only the files that match. Default: all.")
    ] = None,
    to: Annotated[Path, typer.Option(metavar="DIR", help="Where to put them.")] = Path(),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that have other content.")] = False,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Fetch the files that a job kept, with their relative paths. A group's go into DIR/INDEX/."""
    from berth._files.common import describe_size
    from berth.cli.files.transfers import transfer_bar

    try:
        with connect(state_dir) as client, transfer_bar("Downloading") as progress:
            done = client.download(job_id, *(globs or ()), to=to, overwrite=overwrite, progress=progress)
    except InvalidRequestError as error:
        if error.reason == "WOULD_OVERWRITE":
            error.args = (f"{error} (--to DIR, --overwrite)",)
        raise
    except KeyboardInterrupt:
        tell("berth: the download is not complete; the same command goes on with it")
        raise
    if output == "json":
        print_json({**vars(done), "paths": list(map(str, done.paths))})
    else:
        for path in done.paths[:_MOST_NAMED]:
            print(harmless(str(path)))
        if len(done.paths) > _MOST_NAMED:
            print(f"and {len(done.paths) - _MOST_NAMED:,} more")
        files = counted(len(done.paths), "file")
        print(
            harmless(f"{files}, {describe_size(done.size)}, in {os.path.abspath(os.path.expanduser(to))}"), flush=True
        )
    for warning in done.warnings[:_MOST_NAMED]:
        tell(f"warning: {warning}")
    if len(done.warnings) > _MOST_NAMED:
        tell(f"and {len(done.warnings) - _MOST_NAMED:,} more warnings")
    if done.missing:
        _tell_missing(done.missing)
        raise typer.Exit(ExitStatus.ERROR)


def _tell_missing(missing: Mapping[int, str]) -> None:
    by_cause: dict[str, list[int]] = {}
    for index, cause in sorted(missing.items()):
        by_cause.setdefault(cause, []).append(index)
    causes = list(by_cause.items())
    if rest := sorted(index for _, indexes in causes[_MOST_NAMED:] for index in indexes):
        causes[_MOST_NAMED:] = [("other causes, which a download of each member's own id gives", rest)]
    for cause, indexes in causes:
        members = "member" if len(indexes) == 1 else "members"
        tell(f"error: no results from {members} {describe_indexes(indexes, len(indexes))}: {cause}")
