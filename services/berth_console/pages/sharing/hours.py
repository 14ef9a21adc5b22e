"""Sums the accounts into a plot of hours by day."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from berth_api.v1.accounting_pb2 import GetAccountingRequest
from berth_console.api import Api

FIELDS = {"cpu": "cpu_hours", "gpu": "gpu_hours", "memory": "memory_gib_hours"}
_MOST_SERIES = 6


@dataclass(frozen=True)
class Plot:
    days: list[str]
    series: list[tuple[str, list[float]]]  # Largest first, with a figure for each day.
    totals: list[float]
    ticks: list[float]


async def read_hours(apis: list[Api], period: int, resource: str, by: str, pool: str) -> Plot:
    today = datetime.now(UTC).date()
    days = [(today - timedelta(back)).isoformat() for back in reversed(range(period))]
    places = {day: place for place, day in enumerate(days)}
    hours = defaultdict[str, list[float]](lambda: [0.0] * period)
    for api in apis:
        request = GetAccountingRequest(first_day=days[0], last_day=days[-1], by=["day", by], pool=pool)
        async for page in api.pages(request):
            for row in page.rows:
                if amount := getattr(row, FIELDS[resource]):
                    hours[getattr(row, by)][places[row.day]] += amount
    return plot(days, hours)


def plot(days: list[str], hours: dict[str, list[float]]) -> Plot:
    series = sorted(hours.items(), key=lambda each: (-sum(each[1]), each[0]))
    if len(series) > _MOST_SERIES:
        rest = series[_MOST_SERIES - 1 :]
        series[_MOST_SERIES - 1 :] = [(f"{len(rest):,} others", _by_day(rest))]
    totals = _by_day(series)
    return Plot(days, series, totals, _ticks(max(totals, default=0) or 1))


def _by_day(series: list[tuple[str, list[float]]]) -> list[float]:
    return [sum(day) for day in zip(*(figures for _, figures in series), strict=True)]


def _ticks(most: float) -> list[float]:
    """Return round numbers from 0 that reach `most` in at most five steps."""
    unit = 10.0 ** math.floor(math.log10(most / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * 5 >= most)
    return [step * count for count in range(math.ceil(most / step) + 1)]


def format_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" if hours >= 0.0001 else "<0.0001" if hours else "0"
