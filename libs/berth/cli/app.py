"""The list of commands. Only the module of the chosen one is loaded."""

from importlib import import_module
from typing import Annotated

import typer

from berth.cli.acting import ActingGroup

# Each command's module and function, in the order of the help.
FUNCTIONS = {
    "up": "mesh.up_down.up",
    "reload": "mesh.up_down.reload",
    "down": "mesh.up_down.down",
    "serve": "mesh.up_down.serve",
    "health": "mesh.health.health",
    "worker": "fleet.worker.worker",
    "login": "mesh.sign_in.login",
    "whoami": "mesh.sign_in.whoami",
    "logout": "mesh.sign_in.logout",
    "console": "mesh.console.console",
    "run": "jobs.run.run",
    "submit": "jobs.submit.submit",
    "wait": "jobs.submit.wait",
    "list": "jobs.queries.list_jobs",
    "get": "jobs.queries.get",
    "logs": "jobs.queries.logs",
    "download": "files.download.download",
    "exec": "jobs.exec.exec_in_job",
    "watch": "jobs.queries.watch",
    "top": "jobs.top.top",
    "why": "jobs.queries.why",
    "hold": "jobs.changes.hold",
    "release": "jobs.changes.release",
    "update": "jobs.changes.update",
    "graph": "jobs.graph.graph",
    "cancel": "jobs.cancel_retry.cancel",
    "retry": "jobs.cancel_retry.retry",
    "apply": "sharing.apply.apply",
    "audit": "mesh.audit.audit",
    "drain": "fleet.drain.drain",
    "accounting": "sharing.accounting.accounting",
    "replay": "replay.replay",
}
# The modules with a `register` function, and the commands that it adds.
FAMILIES = {
    "files.commands": ("files",),
    "fleet.admin": ("clusters", "nodes", "services"),
    "fleet.hosts": ("hosts", "offers"),
    "fleet.autoscale": ("autoscale",),
    "sharing.pools": ("pools",),
    "sharing.limits": ("quota", "share", "usage"),
    "moves.plans": ("moves",),
    "mesh.tokens": ("token",),
    "mesh.certs": ("certs",),
    "mesh.ledger": ("migrate", "backup"),
    "mesh.doctor": ("doctor",),
}
# Options after the job's program belong to that program, even with no "--" before it.
_SETTINGS = {"run": {"allow_interspersed_args": False}}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"berth {version('berth-scheduler')}")
        raise typer.Exit


def berth(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One queue in front of many clusters. Start with "berth up --detach", then "berth run -- COMMAND"."""


def build_app(chosen: str = "") -> typer.Typer:
    """Return an app that has the chosen command. If there is none of that name it has them all, to list or suggest."""
    app = typer.Typer(
        cls=ActingGroup,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})(berth)
    names = [chosen] if chosen in FUNCTIONS else []
    families = [family for family, commands in FAMILIES.items() if chosen in commands]
    if not names and not families:
        names, families = list(FUNCTIONS), list(FAMILIES)
    for name in names:
        module, function = FUNCTIONS[name].rsplit(".", 1)
        app.command(name, context_settings=_SETTINGS.get(name))(getattr(import_module(f"berth.cli.{module}"), function))
    for family in families:
        import_module(f"berth.cli.{family}").register(app)
    return app
