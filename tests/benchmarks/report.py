"""Turns a benchmark's runs into a table."""

import math
import statistics
from collections.abc import Sequence

from rich import box
from rich.table import Table

from tests.benchmarks.figures import Figure


def table(runs: Sequence[Sequence[Figure]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD)
    for heading in ("figure", "median", "", "range", "target", ""):
        result.add_column(heading, justify="right" if heading == "median" else "left")
    for same_figure in zip(*runs, strict=True):
        result.add_row(*row(same_figure))
    return result


def row(same_figure: Sequence[Figure]) -> tuple[str, ...]:
    figure, values = same_figure[0], [each.value for each in same_figure]
    if any(map(math.isnan, values)):
        return figure.name, "none", figure.unit, "", "", "[bold red]not reached[/]"
    median = statistics.median(values)
    low, middle, high = (f"{value:,.{figure.decimals}f}" for value in (min(values), median, max(values)))
    target = verdict = ""
    if figure.at_least is not None:
        target, verdict = f">= {figure.at_least:g}", _verdict(median >= figure.at_least)
    elif figure.under is not None:
        target, verdict = f"< {figure.under:g}", _verdict(median < figure.under)
    elif figure.at_most is not None:
        target, verdict = f"<= {figure.at_most:g}", _verdict(median <= figure.at_most)
    return figure.name, middle, figure.unit, "" if low == high else f"{low} to {high}", target, verdict


def _verdict(met: bool) -> str:
    return "[green]met[/]" if met else "[bold red]missed[/]"
