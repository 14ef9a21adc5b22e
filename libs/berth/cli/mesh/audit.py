"""`berth audit`."""

import dataclasses
import json
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.jobs.moments import parse_since, parse_until
from berth.cli.options import CsvOutput, StateDir, connect
from berth.cli.output import print_csv, print_json_array, print_table

if TYPE_CHECKING:
    from berth import AuditEntry


def audit(
    since: Annotated[
        datetime, typer.Option(parser=parse_since, metavar="WHEN", help="From a date, a time or an age such as 30d.")
    ],
    until: Annotated[
        datetime | None, typer.Option(parser=parse_until, metavar="WHEN", help="Until then. Default: now.")
    ] = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="Only the acts of this user or person.")] = "",
    action: Annotated[str, typer.Option(metavar="NAME", help="Only these, such as token.revoke, or token.")] = "",
    target: Annotated[str, typer.Option(metavar="NAME", help="Only the acts on this, such as vision/ci.")] = "",
    output: CsvOutput = "table",
    state_dir: StateDir = None,
) -> None:
    """List the administrative acts: when, who, what and why. Only for administrators."""
    from berth import AuditEntry

    with connect(state_dir) as client:
        entries = client.audit(since, until, user=user, action=action, target=target)
        if output == "json":
            print_json_array(entries)
        elif output == "csv":
            print_csv([field.name for field in dataclasses.fields(AuditEntry)], map(_csv_row, entries))
        else:
            print_table(("TIME", "WHO", "FOR", "ACTION", "TARGET", "CHANGE", "REASON"), map(_table_row, entries))


def _csv_row(entry: "AuditEntry") -> list[object]:
    return [json.dumps(each, ensure_ascii=False) if isinstance(each, dict) else each for each in vars(entry).values()]


def _table_row(entry: "AuditEntry") -> tuple[object, ...]:
    who = entry.person or f"{entry.user}/{entry.token}"
    return entry.time, who, entry.acting_for, entry.action, entry.target, ", ".join(_changes(entry)), entry.reason


def _changes(entry: "AuditEntry") -> Iterator[str]:
    for key in sorted({*entry.before, *entry.after}):
        old, new = entry.before.get(key, ""), entry.after.get(key, "")
        if old != new:
            yield f"{key}: {old} -> {new or 'none'}" if old else f"{key}: {new}"
