"""The list of commands."""

from typing import Annotated

import typer

from berth.cli import (
    admin,
    autoscale,
    certs,
    changes,
    doctor,
    health,
    hosts,
    jobs,
    ledger,
    limits,
    mesh,
    moves,
    pools,
    replay,
    run,
    submit,
    tokens,
    worker,
)
from berth.cli.acting import ActingGroup

app = typer.Typer(
    cls=ActingGroup, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"berth {version('berth-scheduler')}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def berth(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One queue in front of many clusters. Start with "berth up --detach", then "berth run -- COMMAND"."""


app.command()(mesh.up)
app.command()(mesh.reload)
app.command()(mesh.down)
app.command()(mesh.serve)
app.command()(health.health)
app.command()(worker.worker)
# Options after the job's program belong to that program, even with no "--" before it.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(submit.submit)
app.command()(submit.wait)
app.command("list")(jobs.list_jobs)
app.command()(jobs.get)
app.command()(jobs.logs)
app.command()(jobs.watch)
app.command()(jobs.why)
app.command()(changes.cancel)
app.command()(changes.retry)
app.command()(replay.replay)
for commands in (admin, hosts, autoscale, pools, limits, moves, tokens, certs, ledger, doctor):
    commands.register(app)
