"""`berth files`."""

from typing import Annotated

import typer

from berth._files.common import describe_size
from berth.cli.fleet.listing import hands_over
from berth.cli.options import Output, Reason, StateDir, connect
from berth.cli.output import print_json, print_table, tell

commands = typer.Typer()


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="files")


@commands.callback(invoke_without_command=True)
def files(context: typer.Context, output: Output = "table", state_dir: StateDir = None) -> None:
    """Show how much of your quota in the store is used, and which jobs have the most files."""
    if hands_over(context):
        return
    with connect(state_dir) as client:
        usage = client.store_usage()
    if output == "json":
        print_json(usage)
        return
    if usage.jobs:
        rows = ((job.id, job.name, "yes" if job.ended else "no", describe_size(job.size)) for job in usage.jobs)
        print_table(("ID", "NAME", "ENDED", "SIZE"), rows)
    print(f"{describe_size(usage.used)} of {describe_size(usage.quota)} used")


@commands.command()
def delete(
    job_ids: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Jobs or groups that have ended.")] = None,
    unused: Annotated[
        bool, typer.Option("--unused", help="Also what you have sent and no job names, such as half an upload.")
    ] = False,
    reason: Reason = "",
    state_dir: StateDir = None,
) -> None:
    """Delete jobs' results, checkpoints and uploads for good. A job that has lost its upload cannot be retried."""
    if not job_ids and not unused:
        raise typer.BadParameter('name the jobs, or add --unused. "berth files" lists them')
    with connect(state_dir) as client:
        before = client.store_usage().used
        client.delete_files(job_ids or (), unused=unused, reason=reason)
        usage = client.store_usage()
    freed = max(before - usage.used, 0)
    print(f"freed {describe_size(freed)}; {describe_size(usage.used)} of {describe_size(usage.quota)} used", flush=True)
    if job_ids and not freed:
        tell("berth: these jobs had no files, or only files that other jobs have too")
