"""What an operator does to clusters and nodes, and `berth services`."""

import typer

from berth.cli import fleet


def register(app: typer.Typer) -> None:
    app.command()(fleet.clusters)
    app.command()(fleet.nodes)
