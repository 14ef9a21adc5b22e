"""`berth moves`."""

import typer

commands = typer.Typer(no_args_is_help=True, help="Plan moves between nodes, review them and carry them out.")


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="moves")
