"""`berth moves`."""

import typer

from berth.cli import moves_order

commands = typer.Typer(no_args_is_help=True, help="Plan moves between nodes, review them and carry them out.")


def register(app: typer.Typer) -> None:
    commands.command()(moves_order.order)
    app.add_typer(commands, name="moves")
