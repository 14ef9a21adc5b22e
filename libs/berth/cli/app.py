"""The list of commands."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from berth.cli import fleet, jobs, mesh, replay, run, submit

_COMMANDS: dict[str, Callable[..., None]] = {
    "up": mesh.up,
    "down": mesh.down,
    "serve": mesh.serve,
    "run": run.run,
    "submit": submit.submit,
    "wait": submit.wait,
    "list": jobs.list_jobs,
    "get": jobs.get,
    "logs": jobs.logs,
    "watch": jobs.watch,
    "why": jobs.why,
    "cancel": jobs.cancel,
    "clusters": fleet.clusters,
    "nodes": fleet.nodes,
    "replay": replay.replay,
}


def build_app(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})(_berth)
    # Typer builds a validator for every option of every command that it is given, and that takes time.
    for name in arguments[:1] if arguments and arguments[0] in _COMMANDS else _COMMANDS:
        # Options after a job's program belong to that program, even with no "--" before it.
        app.command(name, context_settings={"allow_interspersed_args": name != "run"})(_COMMANDS[name])
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"berth {version('berth-scheduler')}")
        raise typer.Exit


def _berth(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One queue in front of many clusters. Start with "berth up --detach", then "berth run -- COMMAND"."""
