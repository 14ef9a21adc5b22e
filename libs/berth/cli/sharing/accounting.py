"""`berth accounting`."""

import contextlib
from datetime import date, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.jobs.moments import parse_since
from berth.cli.options import CsvOutput, StateDir, connect
from berth.cli.output import print_csv, print_json_array, print_table, tell

if TYPE_CHECKING:
    from berth import AccountingRow

_REQUESTED = ("cpu_hours", "gpu_hours", "memory_gib_hours")
_MEASURED = (
    *("measured_cpu_hours", "measured_cpu_request_hours"),
    *("measured_memory_gib_hours", "measured_memory_request_gib_hours"),
)
_KEYS = "day, user, person, pool, cluster or label:KEY. Give several with commas. Default: user."


def accounting(
    since: Annotated[str, typer.Option(metavar="WHEN", help="The first day, in UTC: a date, or an age such as 30d.")],
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="The last day. Default: today.")] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="KEY", help=_KEYS)] = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this user's jobs.", show_default=False)] = "",
    pool: Annotated[str, typer.Option(metavar="NAME", help="Only jobs in this pool.", show_default=False)] = "",
    output: CsvOutput = "table",
    state_dir: StateDir = None,
) -> None:
    """Sum the CPU, GPU and memory hours of runs, over whole days in UTC."""
    keys = [key.strip() for each in by or ["user"] for key in each.split(",")]
    first, last = _moment(since, "--since"), None if until is None else _moment(until, "--until")
    with connect(state_dir) as client:
        report = client.accounting(first, last, by=keys, user=user, pool=pool)
    header = [*keys, *_REQUESTED, *_MEASURED]
    fields = [name.partition(":")[0] for name in header]
    rows = ([_plain(getattr(row, field)) for field in fields] for row in report.rows)
    if output == "json":
        print_json_array(dict(zip(header, row, strict=True)) for row in rows)
    elif output == "csv":
        print_csv(header, rows)
    else:
        tell(f"From {report.first_day} to {report.last_day}, whole days in UTC")
        _print_table(keys, report.rows, report.total)


def _moment(text: str, option: str) -> date | datetime:
    with contextlib.suppress(ValueError):
        return date.fromisoformat(text)
    try:
        return parse_since(text)
    except typer.BadParameter as error:
        raise typer.BadParameter(error.message, param_hint=option) from None


def _plain(value: object) -> object:
    if isinstance(value, float):
        return float(f"{value:.12g}")  # Drops the noise of adding up.
    return value.isoformat() if isinstance(value, date) else value


def _print_table(keys: list[str], rows: "tuple[AccountingRow, ...]", total: "AccountingRow") -> None:
    measured = total.measured_cpu_hours is not None or total.measured_memory_gib_hours is not None

    def figures(row: "AccountingRow") -> list[str | None]:
        hours = [getattr(row, field) for field in (*_REQUESTED, *_MEASURED * measured)]
        pairs = zip(hours[3::2], hours[4::2], strict=True)
        beside = [None if used is None else f"{_hours(used)}/{_hours(of)}" for used, of in pairs]
        return [*map(_hours, hours[:3]), *beside]

    titles = ("CPU-HOURS", "GPU-HOURS", "MEMORY-GIB-HOURS", *("CPU-USED/OF", "MEMORY-PEAK/OF") * measured)
    table = [[*(getattr(row, key.partition(":")[0]) for key in keys), *figures(row)] for row in rows]
    if len(rows) > 1:
        table.append(["(total)", *[""] * (len(keys) - 1), *figures(total)])
    print_table([*(key if ":" in key else key.upper() for key in keys), *titles], table)


def _hours(hours: float) -> str:
    return f"{hours:.5f}" if 0 < hours < 0.1 else f"{hours:.2f}"
