"""`--since` and `--until`."""

import contextlib
from datetime import date, datetime, time, timedelta
from typing import Annotated

import typer

from berth.cli.options import parse_duration


def parse_since(text: str) -> datetime:
    return _parse(text, days_later=0)


def parse_until(text: str) -> datetime:
    """A date takes in its whole day."""
    return _parse(text, days_later=1)


def _parse(text: str, days_later: int) -> datetime:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.combine(date.fromisoformat(text) + timedelta(days_later), time()).astimezone()
    with contextlib.suppress(ValueError, OverflowError, typer.BadParameter):
        if text.endswith(("s", "m", "h", "d")):  # A bare number might be meant as a year.
            return datetime.now().astimezone() - timedelta(seconds=parse_duration(text))
        if ":" in text[:3]:
            clock = time.fromisoformat(text if text[2:3] == ":" else f"0{text}")
            return datetime.combine(datetime.now(clock.tzinfo), clock).astimezone()
        return datetime.fromisoformat(text).astimezone()
    raise typer.BadParameter(
        f'"{text}" is not a date, a time or an age; write a form such as 2026-03-01, 2026-03-01T14:30, 14:30 or 30d'
    )


Since = Annotated[
    datetime | None,
    typer.Option(parser=parse_since, metavar="WHEN", help="Only jobs submitted since a date, a time or an age (30d)."),
]
Until = Annotated[
    datetime | None, typer.Option(parser=parse_until, metavar="WHEN", help="Only jobs submitted until then.")
]
