"""Grids on the command line: the options that make one, and a member's values in few words."""

from collections.abc import Mapping
from typing import Annotated

import typer

from berth.cli.jobs.views.details import shell_words

_BRIEF_END = 15

Axes = Annotated[
    list[str] | None,
    typer.Option("--grid", metavar="KEY=A,B,C", help="Run it for each value, in place of {KEY}. Several multiply."),
]
Each = Annotated[
    list[str] | None,
    typer.Option("--each", metavar="FILE", help="Run it for each row of a CSV file, with its cells for {COLUMN}."),
]


def read_options(grid: list[str], each: list[str]) -> tuple[dict[str, list[str]], str | None]:
    """Return a GroupSpec's `grid` and `each`."""
    from berth_core.errors import InputError
    from berth_core.jobspec.grids.values import read_axes
    from berth_core.jobspec.grids.written import parse_axis

    if len(each) > 1:
        raise typer.BadParameter("it takes one file; join them, or add keys with --grid", param_hint="--each")
    try:
        tables = [parse_axis(text) for text in grid]
        read_axes(tables)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--grid") from None
    return {table.keys[0]: list(table.values) for table in tables}, each[0] if each else None


def describe_values(values: Mapping[str, str], *, brief: bool = False) -> str:
    """Return KEY=VALUE words that cannot steer a terminal. If `brief`, a long value loses its middle."""

    def shown(value: str) -> str:
        if not brief or len(value) <= 2 * _BRIEF_END + 3:
            return shell_words([value])
        return shell_words([f"{value[:_BRIEF_END]}...{value[-_BRIEF_END:]}"])

    return " ".join(f"{shell_words([key])}={shown(value)}" for key, value in values.items())
