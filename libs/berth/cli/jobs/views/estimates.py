"""Estimated starts, in words."""

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berth import Explanation

_NOTABLE, _NOTABLE_PART = timedelta(minutes=1), 0.2


def describe_estimate(why: "Explanation") -> str:
    if (start := why.estimated_start_time) is None:
        return f"Estimated start: unknown. {why.estimate_note}"
    seconds = round((start - datetime.now(UTC)).total_seconds())
    return f"Estimated start: {start.astimezone():%Y-%m-%d %H:%M:%S} ({_wait(seconds)}). {why.estimate_note}"


def has_moved(before: datetime, after: datetime, now: datetime) -> bool:
    """Say whether a new estimate is worth telling: it differs by a minute, and by a fifth of the wait."""
    before, after = max(before, now), max(after, now)
    return abs(after - before) > max(_NOTABLE, (min(before, after) - now) * _NOTABLE_PART)


def _wait(seconds: int) -> str:
    if seconds < 120:
        return f"in {seconds}s" if seconds > 1 else "now"
    hours, minutes = divmod(round(seconds / 60), 60)
    days, hours = divmod(hours, 24)
    return f"in {days}d {hours}h" if days else f"in {hours}h {minutes}m" if hours else f"in {minutes}m"
