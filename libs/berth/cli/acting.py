"""Gives `--as USER` to every command that calls a mesh."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

_WITHOUT_A_CALLER = (
    *("up", "down", "serve", "reload", "replay", "certs", "backup", "migrate", "health", "worker"),
    *("login", "logout"),
)


def _act_for(user: str | None) -> None:
    if user is not None:
        from berth._retry import acting_for

        acting_for.set(user)


def _has_the_option(
    acting_for: Annotated[
        str | None,
        typer.Option(
            "--as", metavar="USER", callback=_act_for, expose_value=False, help="As an administrator, act for a user."
        ),
    ] = None,
) -> None:
    """Typer makes options from signatures only."""


class ActingGroup(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        donor = typer.Typer(add_completion=False)
        donor.command()(_has_the_option)
        (option,) = typer.main.get_command(donor).params
        self.params.append(option)
        commands = [command for name, command in self.commands.items() if name not in _WITHOUT_A_CALLER]
        while commands:
            command = commands.pop()
            command.params.append(option)
            commands += [each for name, each in getattr(command, "commands", {}).items() if name != "order"]
