"""Gives `--as USER`, and `--reason` for it, to every command that calls a mesh."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

_WITHOUT_A_CALLER = (
    *("up", "down", "serve", "reload", "replay", "certs", "backup", "migrate", "health", "worker"),
    *("login", "logout", "console"),
)


def _act_for(user: str | None) -> None:
    if user is not None:
        from berth._retry import acting_for

        acting_for.set(user)


def _act_because(reason: str | None) -> None:
    if reason:
        from berth._retry import acting_because

        acting_because.set(reason)


def _has_the_options(
    acting_for: Annotated[
        str | None,
        typer.Option(
            "--as", metavar="USER", callback=_act_for, expose_value=False, help="As an administrator, act for a user."
        ),
    ] = None,
    reason: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", callback=_act_because, expose_value=False, help="With --as: why, for the audit trail."
        ),
    ] = None,
) -> None:
    """Typer makes options from signatures only."""


class ActingGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        donor = typer.Typer(add_completion=False)
        donor.command()(_has_the_options)
        options = typer.main.get_command(donor).params
        self.params += options
        commands = [command for name, command in self.commands.items() if name not in _WITHOUT_A_CALLER]
        while commands:
            command = commands.pop()
            own = {name for each in command.params for name in each.opts}
            command.params += [each for each in options if own.isdisjoint(each.opts)]
            commands += [each for name, each in getattr(command, "commands", {}).items() if name != "order"]
